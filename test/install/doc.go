// Package install tests each way in which Kiln reaches an existing host: the Debian
// package, the tarball, `go install` and Packer's image. `make test-install` runs it.
package install
