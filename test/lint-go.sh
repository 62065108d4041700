#!/usr/bin/env bash
# Checks the Go code in a copy of the checkout, which it keeps in a folder with the linter's
# cache. That cache, like Go's, remembers each file's path: with one path for all
# checkouts, a new one is warm, and no finding names a checkout that has gone.
#
# Usage: lint-go.sh FOLDER
set -euo pipefail

mkdir -p "$1"
exec 9>"$1/lock"
flock 9
rm -rf "$1/checkout"
mkdir "$1/checkout"
git ls-files -z --cached --others --exclude-standard |
	tar --create --null --ignore-failed-read --files-from - | tar --extract --directory "$1/checkout"

export GOLANGCI_LINT_CACHE=$1/findings
cd "$1/checkout"
go mod tidy -diff
GOARCH=arm64 go build -buildvcs=false ./...
golangci-lint run ./... # which includes go vet
for module in test/collector cluster/kubernetes; do
	(cd "$module" && go mod tidy -diff && golangci-lint run ./...)
done
