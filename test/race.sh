#!/bin/sh
# `go test` under the race detector. That needs cgo, but the programs that tests build
# must do without. With -trimpath, checkouts share what has been compiled. By default the
# detector would sleep for a second after each package.
exec env CGO_ENABLED=1 go test -race -trimpath -vet=off -exec 'env CGO_ENABLED=0 GORACE=atexit_sleep_ms=0' "$@"
