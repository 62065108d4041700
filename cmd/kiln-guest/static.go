// A guest has no C library to load, but `go install` uses cgo wherever it finds a C
// compiler. This file keeps such a build static. It also replaces the C library's
// lookups of names, which would load the image's own libraries; the agent makes none.

//go:debug netdns=go

package main

/*
#cgo LDFLAGS: -static -Wl,--wrap=getaddrinfo -Wl,--wrap=getgrouplist
#cgo LDFLAGS: -Wl,--wrap=getpwnam_r -Wl,--wrap=getpwuid_r -Wl,--wrap=getgrnam_r -Wl,--wrap=getgrgid_r
#define FAILS(name) int __wrap_##name(void) { return -1; }
FAILS(getaddrinfo) FAILS(getgrouplist) FAILS(getpwnam_r) FAILS(getpwuid_r) FAILS(getgrnam_r) FAILS(getgrgid_r)
*/
import "C"
