package install

import (
	"context"
	"crypto/sha256"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testimage"
)

// patience bounds each wait. An emulated host on a busy machine is slow.
const patience = 15 * time.Minute

const checkout = "../.."

// operatorKey is the key of the nodes that are configured with its hash.
var operatorKey, operatorHash = func() (string, string) {
	key := "e2b_" + strings.Repeat("7e57", 10)
	return key, fmt.Sprintf("%x", sha256.Sum256([]byte(key)))
}()

func wanted(t *testing.T) {
	t.Helper()
	if os.Getenv("KILN_TEST_INSTALL") == "" {
		t.Skip("packs Kiln and installs it on emulated hosts: run `make test-install`")
	}
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// output runs a command, which must succeed, and returns all that it printed.
func output(t *testing.T, cmd *exec.Cmd) string {
	t.Helper()
	out, err := cmd.CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", cmd, err, out)
	}
	return strings.TrimSpace(string(out))
}

func inCheckout(t *testing.T, argv ...string) *exec.Cmd {
	cmd := exec.CommandContext(t.Context(), argv[0], argv[1:]...)
	cmd.Dir, cmd.Env = checkout, append(os.Environ(), "CGO_ENABLED=0")
	return cmd
}

// pack does what `make deb` does, and returns the package.
func pack(t *testing.T, dir, version string, flags ...string) string {
	t.Helper()
	bin := filepath.Dir(vmmtest.Binary(t, "kiln"))
	output(t, inCheckout(t, append([]string{"go", "run", "./packaging", "-bin", bin, "-out", dir, "-version", version}, flags...)...))
	return filepath.Join(dir, "kiln_"+version+"_amd64.deb")
}

func eventually(t *testing.T, what string, lacking func(context.Context) error) {
	t.Helper()
	for start := time.Now(); ; time.Sleep(500 * time.Millisecond) {
		ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
		err := lacking(ctx)
		if cancel(); err == nil {
			t.Logf("%s: after %.0f s", what, time.Since(start).Seconds())
			return
		}
		if time.Since(start) > patience {
			t.Fatalf("waiting for %s: %v", what, err)
		}
	}
}

// A witness is a sandbox with a process, and a file that is only in its memory.
type witness struct {
	c         *api.Client
	id, state string
}

const testimony = `cat /dev/note; cut -d ' ' -f 1,2,22 /proc/$(pidof sleep)/stat`

// newWitness bakes a template and starts a sandbox of it, which vmm must run.
func newWitness(t *testing.T, c *api.Client, vmm string) *witness {
	t.Helper()
	archive, err := os.Open(strings.TrimPrefix(testimage.New(vmmtest.BusyboxLayer(t)).Archive(t), "oci-archive:"))
	check(t, err)
	defer archive.Close()
	_, err = c.BuildTemplate(t.Context(), api.BuildRequest{Name: "small", Size: api.Size{MemoryBytes: 128 << 20, DiskBytes: 64 << 20}}, archive, nil)
	check(t, err)
	s, err := c.CreateSandbox(t.Context(), api.CreateRequest{Template: "small"})
	check(t, err)
	if s.Platform.VMM != vmm {
		t.Errorf("the sandbox runs on %s, not %s", s.Platform.VMM, vmm)
	}
	w := &witness{c: c, id: s.ID}
	_, err = c.StartProcess(t.Context(), s.ID, api.ExecRequest{Command: []string{"sleep", "86400"}})
	check(t, err)
	if w.state = w.sh(t, "cat /proc/sys/kernel/random/uuid >/dev/note; "+testimony); !strings.Contains(w.state, "(sleep)") {
		t.Fatalf("the sandbox says %q", w.state)
	}
	return w
}

func (w *witness) sh(t *testing.T, script string) string {
	t.Helper()
	result, err := w.c.Exec(t.Context(), w.id, api.ExecRequest{Shell: script})
	check(t, err)
	return result.Stdout + result.Stderr
}

// survives waits for the sandbox to run unasked, with its process and its memory.
func (w *witness) survives(t *testing.T, what string) {
	t.Helper()
	eventually(t, "the sandbox to run after "+what, func(ctx context.Context) error {
		s, err := w.c.GetSandbox(ctx, w.id)
		if err != nil || s.State == api.StateRunning {
			return err
		}
		if s.State == api.StateFailed {
			t.Fatalf("after %s: %s", what, s.Failure.Reason)
		}
		return fmt.Errorf("it is %s", s.State)
	})
	if got := w.sh(t, testimony); got != w.state {
		t.Fatalf("after %s the sandbox has %q, and had %q", what, got, w.state)
	}
}
