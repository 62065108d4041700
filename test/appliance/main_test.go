package appliance

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/cache"
)

// patience bounds each wait. An emulated boot on a busy machine is slow.
const patience = 20 * time.Minute

// relayVerb is the first argument when QEMU runs this program as a relay.
const relayVerb = "relay-to-loopback"

var (
	// home is this suite's folder in the cache, and scratch that of this run.
	home, scratch string
	binDir        = os.Getenv("KILN_TEST_BIN")
)

func TestMain(m *testing.M) {
	run := func() error { return suite(m) }
	if len(os.Args) == 3 && os.Args[1] == relayVerb {
		run = func() error { return relay(os.Args[2]) }
	}
	if err := run(); err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

func suite(m *testing.M) error {
	if os.Getenv("KILN_TEST_APPLIANCE") != "" {
		dir, err := cache.Dir()
		if err != nil {
			return err
		}
		home = filepath.Join(dir, "appliance-test")
		if err := os.MkdirAll(filepath.Join(home, "logs"), 0o755); err != nil {
			return err
		}
		// Not in /tmp, which is often in memory.
		if scratch, err = os.MkdirTemp(home, "run-"); err != nil {
			return err
		}
		defer os.RemoveAll(scratch)
	}
	if status := m.Run(); status != 0 {
		return fmt.Errorf("the consoles are in %s", filepath.Join(home, "logs"))
	}
	return nil
}

// relay joins a machine's connection, which QEMU passes as standard input, to a
// port on this machine's loopback.
func relay(port string) error {
	server, err := net.Dial("tcp", net.JoinHostPort("127.0.0.1", port))
	if err != nil {
		return err
	}
	defer server.Close()
	go func() {
		_, _ = io.Copy(server, os.Stdin)
		_ = server.(*net.TCPConn).CloseWrite()
	}()
	_, err = io.Copy(os.Stdout, server)
	return err
}

// wanted skips the test unless this suite was asked for.
func wanted(t *testing.T) {
	t.Helper()
	if home == "" {
		t.Skip("builds and boots the appliance: run `make test-appliance`")
	}
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func contains(t *testing.T, what, text string, parts ...string) {
	t.Helper()
	for _, part := range parts {
		if !strings.Contains(text, part) {
			t.Errorf("%s lacks %q:\n%s", what, part, text)
		}
	}
}

// tempDir is t.TempDir for large files.
func tempDir(t *testing.T) string {
	dir, err := os.MkdirTemp(scratch, "")
	must(t, err)
	t.Cleanup(func() { _ = os.RemoveAll(dir) })
	return dir
}

// output runs a program, which must succeed, and returns its standard output.
func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		t.Fatalf("%s: %v\n%s%s", cmd, err, out, &stderr)
	}
	return strings.TrimSpace(string(out))
}
