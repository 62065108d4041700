package test

import (
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/kilnvm/kiln/internal/testenv"
)

func TestCheckoutsShareNoCacheOfFindings(t *testing.T) {
	testenv.Program(t, "make")
	makefile, err := filepath.Abs("../Makefile")
	if err != nil {
		t.Fatal(err)
	}
	cacheOf := func(checkout string) string {
		said, err := exec.Command("make", "--no-print-directory", "-C", checkout, "-f", makefile, "--eval", "show: ; @printenv GOLANGCI_LINT_CACHE", "show").Output()
		if err != nil {
			t.Fatal(err)
		}
		return string(said)
	}
	one, other := t.TempDir(), t.TempDir()
	if first := cacheOf(one); first != cacheOf(one) || first == cacheOf(other) {
		t.Errorf("a checkout has %q and then %q, and another has %q", first, cacheOf(one), cacheOf(other))
	}
}
