// Package testenv sorts tests into tiers. With no variable set, `go test ./...`
// is quick and needs nothing but Go; the Makefile switches the rest on.
package testenv

import (
	"os"
	"os/exec"
	"testing"
)

// Guests skips the test unless tests that boot guests were asked for.
func Guests(t testing.TB) {
	t.Helper()
	if os.Getenv("KILN_TEST_GUESTS") == "" {
		t.Skip("boots guests: run `make test`, or set KILN_TEST_GUESTS=1")
	}
}

// Slow skips the test unless the slow suites were asked for. It is for whole tests, not
// subtests: `make test-slow` finds its tests by this call.
func Slow(t testing.TB) {
	t.Helper()
	if os.Getenv("KILN_TEST_SLOW") == "" {
		t.Skip("is slow or needs outside programs: run `make test-slow`, or set KILN_TEST_SLOW=1")
	}
}

// Program returns the path of a program that the test cannot do without. Its
// absence is a failure, so that a tier never passes by running nothing.
func Program(t testing.TB, name string) string {
	t.Helper()
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	t.Fatalf("%s is not installed; the Makefile's test targets install what they need", name)
	return ""
}
