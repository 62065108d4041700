#!/usr/bin/env bash
# Runs each fuzz test whose name matches $1 for the time $2. Go fuzzes one at a time.
# An input that fails is left in its package's testdata, where `go test` runs it.
set -euo pipefail
cd "$(dirname "$0")/.."

status=0 matched=
while IFS=: read -r file declaration; do
	name=${declaration#func }
	if [[ $name =~ $1 ]]; then
		matched=yes
		echo "=== $name in ${file%/*}"
		go test -run '^$' -fuzz "^$name\$" -fuzztime "$2" "./${file%/*}" </dev/null | tail -n 20 || status=1
	fi
done < <(git grep -oE '^func Fuzz[A-Za-z0-9]*' -- '*_test.go')
if [ -z "$matched" ]; then
	echo "kiln: '$1' picks no fuzz test; give RUN a regular expression that matches a name" >&2
	exit 1
fi
exit $status
