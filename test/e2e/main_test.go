package e2e

import (
	"cmp"
	"errors"
	"flag"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/probe"
	"github.com/kilnvm/kiln/test/suite"
)

// scratch outlives single tests: it holds the programs and the shared node.
var scratch string

// TestMain also makes this program the containment suite's probe, or under the name
// kiln-containment that suite alone.
func TestMain(m *testing.M) {
	if os.Args[0] == probe.Path {
		probe.Main()
	}
	if filepath.Base(os.Args[0]) == "kiln-containment" {
		if err := standAlone(); err != nil {
			fmt.Fprintln(os.Stderr, err)
			os.Exit(2)
		}
	}
	if err := run(m); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// standAlone aims the suite at the Kiln that this host has installed.
func standAlone() error {
	kiln, err := exec.LookPath("kiln")
	if err != nil {
		return errors.New("kiln is not on PATH; install Kiln, or add its folder")
	}
	installed, err := node.LoadConfig("/etc/kiln/node.toml")
	if err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	for name, value := range map[string]string{
		"KILN_TEST_BIN": filepath.Dir(kiln), "KILN_TEST_GUESTS": "1", "KILN_TEST_CONTAINMENT": "1",
		"KILN_FIRECRACKER": installed.Firecracker, "KILN_TEST_KERNEL": installed.Kernel,
		"TMPDIR": "/var/tmp", // the jailer makes device nodes, which a /tmp mounted nodev would not open
	} {
		if err := os.Setenv(name, cmp.Or(os.Getenv(name), value)); err != nil {
			return err
		}
	}
	return flag.Set("test.run", "^TestContainment$")
}

func run(m *testing.M) (err error) {
	if scratch, err = os.MkdirTemp("", "kiln-e2e-"); err != nil {
		return err
	}
	defer os.RemoveAll(scratch)
	if os.Getenv("KILN_TEST_GUESTS") != "" && os.Getenv("KILN_TEST_BIN") == "" {
		build := exec.Command("go", "build", "-ldflags=-s -w", "-o", scratch+"/", "github.com/kilnvm/kiln/cmd/...")
		build.Env = append(os.Environ(), "CGO_ENABLED=0")
		if output, err := build.CombinedOutput(); err != nil {
			return fmt.Errorf("build the programs: %w\n%s", err, output)
		}
		if err := os.Setenv("KILN_TEST_BIN", scratch); err != nil {
			return err
		}
	}
	defer stopShared()
	code, err := suite.Run(m)
	if err == nil && code != 0 {
		return fmt.Errorf("the tests ended with status %d", code)
	}
	return err
}

// notInLab skips a test that needs something which the lab lacks.
func notInLab(t testing.TB, lacked string) {
	if os.Getenv("KILN_TEST_LAB") != "" {
		t.Skip("the lab lacks " + lacked)
	}
}

func soaking() bool { return os.Getenv("KILN_TEST_SOAK") != "" }

// rounds is usual, or full in a soak run.
func rounds[T any](usual, full T) T {
	if soaking() {
		return full
	}
	return usual
}

// patience is how long any one condition is waited for.
const patience = 5 * time.Minute

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// must(f())(t) is f's result, or the end of the test.
func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		check(t, err)
		return value
	}
}

// failure drops the result of a call that is expected to fail.
func failure[T any](_ T, err error) error { return err }

// wantError checks an error's code, and that its text has all of the phrases.
func wantError(t testing.TB, err error, code api.Code, phrases ...string) {
	t.Helper()
	if api.CodeOf(err) != code {
		t.Fatalf("got the error %v with the code %q, want %q", err, api.CodeOf(err), code)
	}
	wantText(t, err.Error(), phrases...)
}

func wantText(t testing.TB, text string, phrases ...string) {
	t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			t.Errorf("%q is not in:\n%s", phrase, text)
		}
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s is %.300q, want %.300q", what, fmt.Sprint(got), fmt.Sprint(want))
	}
}

// eventually waits until lacking returns no error.
func eventually(t testing.TB, lacking func() error) {
	t.Helper()
	deadline := time.Now().Add(patience)
	for err := lacking(); err != nil; err = lacking() {
		if time.Now().After(deadline) {
			t.Fatalf("after %v: %v", patience, err)
		}
		time.Sleep(100 * time.Millisecond)
	}
}
