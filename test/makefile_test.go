package test

import (
	"errors"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/test/testenv"
)

// plan returns the commands that make would run.
func plan(t *testing.T, args ...string) string {
	t.Helper()
	cmd := exec.Command(testenv.Program(t, "make"), append([]string{"--dry-run", "-C", ".."}, args...)...)
	cmd.Env = append(os.Environ(), "MAKEFLAGS=", "RUN=")
	commands, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("make %s: %v\n%s", args, err, commands)
	}
	return string(commands)
}

// One target's tools stay in the cache for the next, so a target that leaves one out
// fails only on a new machine.
func TestATargetFetchesTheToolsOfItsSuite(t *testing.T) {
	suites := map[string]string{"test-slow": "..", "test-appliance": "appliance", "test-install": "install", "bench": "bench"}
	uses := map[string]string{"weed": `storetest\.S3\(`, "vault": `storetest\.Vault\(`, "promtool": `Program\(t, "promtool"\)`}
	for target, folder := range suites {
		commands := plan(t, target)
		for tool, use := range uses {
			users, err := exec.Command("grep", "-rlE", "--include=*_test.go", use, folder).Output()
			if exit, ok := errors.AsType[*exec.ExitError](err); ok && exit.ExitCode() == 1 && folder != ".." {
				continue
			} else if err != nil {
				t.Fatalf("looking for %s in %s: %v", use, folder, err)
			}
			if !regexp.MustCompile(`(?m)^test/tools\.sh .* ` + tool + `\b`).MatchString(commands) {
				t.Errorf("make %s does not fetch %s, which these need:\n%s", target, tool, users)
			}
		}
	}
}

func TestEveryTargetGivesRunToARunnerThatChecksIt(t *testing.T) {
	makefile, err := os.ReadFile("../Makefile")
	if err != nil {
		t.Fatal(err)
	}
	checks := regexp.MustCompile(`test/(matched\.sh|fuzz\.sh|(slow|onfirecracker) -run) `)
	targets := regexp.MustCompile(`(?m)^([a-z-]+):.*\n(\t.*\n)*\t.*\$\(RUN\)`).FindAllStringSubmatch(string(makefile), -1)
	if len(targets) == 0 {
		t.Fatal("found no target that takes RUN")
	}
	for _, target := range targets {
		for line := range strings.Lines(plan(t, target[1], "RUN=NoSuchName")) {
			if strings.Contains(line, "NoSuchName") && !checks.MatchString(line) && !strings.Contains(line, " test-lab RUN=") {
				t.Errorf("make %s would pass with a RUN that matches nothing; use test/matched.sh in %s", target[1], line)
			}
		}
	}
}

func TestAPatternThatMatchesNothingFails(t *testing.T) {
	dir := t.TempDir()
	if err := os.WriteFile(filepath.Join(dir, "a_test.go"), []byte(`package a
		import "testing"
		func TestA(t *testing.T) { t.Run("part", func(*testing.T) {}) }
		func TestFails(t *testing.T) { t.Fail() }
		func BenchmarkA(b *testing.B) { b.Run("part", func(*testing.B) {}) }`), 0o644); err != nil {
		t.Fatal(err)
	}
	const nothing = "picks no"
	goTest := "test/matched.sh go test -vet=off " + dir + "/a_test.go "
	for command, want := range map[string]string{
		goTest + "-v -run A/part":                      "",
		goTest + "-v -run Fails":                       "FAIL",
		goTest + "-v -run NoSuchName":                  nothing,
		goTest + "-run A/NoSuchName":                   nothing,
		goTest + "-run ^$ -benchtime 1x -bench A/part": "",
		goTest + "-run ^$ -bench NoSuchName":           nothing,
		goTest + "-run ^$ -bench A/NoSuchName":         nothing,
		"test/fuzz.sh NoSuchName 1x":                   nothing,
		"go run ./test/slow -run NoSuchName":           nothing,
		"go run ./test/onfirecracker -run NoSuchName":  nothing,
	} {
		cmd := exec.Command("sh", "-c", command)
		cmd.Dir = ".."
		if output, err := cmd.CombinedOutput(); (err == nil) != (want == "") || !strings.Contains(string(output), want) {
			t.Errorf("%s: got %v, want %q, in:\n%s", command, err, want, output)
		}
	}
}
