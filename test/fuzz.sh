#!/usr/bin/env bash
# Runs each fuzz test whose name matches $1 for the time $2. Go fuzzes one at a time.
# An input that fails is left in its package's testdata, where `go test` runs it.
set -euo pipefail
cd "$(dirname "$0")/.."

status=0
while IFS=: read -r file declaration; do
	name=${declaration#func }
	if [[ $name =~ $1 ]]; then
		echo "=== $name in ${file%/*}"
		go test -run '^$' -fuzz "^$name\$" -fuzztime "$2" "./${file%/*}" </dev/null | tail -n 20 || status=1
	fi
done < <(git grep -oE '^func Fuzz[A-Za-z0-9]*' -- '*_test.go')
exit $status
