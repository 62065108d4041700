#!/usr/bin/env bash
# Runs tests or benchmarks, and fails if their pattern matched nothing, which Go passes.
#
# Usage: matched.sh COMMAND...
set -euo pipefail

output=$(mktemp)
trap 'rm -f "$output"' EXIT
"$@" 2>&1 | tee "$output"

if [[ " $* " == *' -bench '* ]]; then
	! grep -q '^Benchmark' "$output" || exit 0
else
	grep -qE '^testing: warning: no tests to run|\[no tests to run\]$' "$output" || exit 0
fi
echo 'kiln: the pattern picks nothing; give RUN a regular expression that matches a name' >&2
exit 1
