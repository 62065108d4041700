package test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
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

// One target's tools stay in the cache for the next, so a target that leaves one out
// fails only on a new machine.
func TestATargetFetchesTheToolsOfItsSuite(t *testing.T) {
	testenv.Program(t, "make")
	suites := map[string]string{"test-all": "..", "test-appliance": "appliance", "test-install": "install", "bench": "bench"}
	uses := map[string]string{"weed": `storetest\.S3\(`, "vault": `storetest\.Vault\(`, "promtool": `Program\(t, "promtool"\)`}
	for target, folder := range suites {
		plan, err := exec.Command("make", "--dry-run", "-C", "..", target).Output()
		if err != nil {
			t.Fatalf("make %s: %v", target, err)
		}
		for tool, use := range uses {
			users, err := exec.Command("grep", "-rlE", "--include=*_test.go", use, folder).Output()
			if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == 1 && folder != ".." {
				continue
			} else if err != nil {
				t.Fatalf("looking for %s in %s: %v", use, folder, err)
			}
			if !regexp.MustCompile(`(?m)^test/tools\.sh .* ` + tool + `\b`).Match(plan) {
				t.Errorf("make %s does not fetch %s, which these need:\n%s", target, tool, users)
			}
		}
	}
}

// Go's cache does not see every use of bin/kiln, and would repeat an older build's pass.
func TestNoSuiteWithGuestsIsAnsweredFromTheCache(t *testing.T) {
	makefile, err := os.ReadFile("../Makefile")
	if err != nil {
		t.Fatal(err)
	}
	suites := regexp.MustCompile(`\$\(with_guests\).* go test .*`).FindAllString(string(makefile), -1)
	if len(suites) == 0 {
		t.Fatal("found no suite with guests")
	}
	for _, suite := range suites {
		if !strings.Contains(suite, " -count 1 ") && !strings.Contains(suite, " -bench ") {
			t.Errorf("add -count 1 to %s", suite)
		}
	}
}
