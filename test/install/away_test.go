package install

import (
	"context"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestTarball(t *testing.T) {
	wanted(t)
	dir := t.TempDir()
	pack(t, dir, "1.0")
	output(t, exec.Command("tar", "-C", dir, "-xf", filepath.Join(dir, "kiln-1.0-linux-amd64.tar.gz")))
	usr := filepath.Join(dir, "kiln-1.0/usr")
	output(t, exec.Command(usr+"/lib/kiln/jailer", "--version"))
	servesAwayFromTheCheckout(t, usr+"/bin/kiln", "--kernel", usr+"/lib/kiln/vmlinux")
}

func TestGoInstall(t *testing.T) {
	wanted(t)
	bin := t.TempDir()
	install := inCheckout(t, "go", "install", "./cmd/...")
	// As a user would run it, with cgo if there is a C compiler.
	install.Env = append(install.Env, "GOBIN="+bin, "CGO_ENABLED=")
	if said := output(t, install); strings.Contains(said, "warning") {
		t.Error(said)
	}
	servesAwayFromTheCheckout(t, filepath.Join(bin, "kiln"))
}

// servesAwayFromTheCheckout runs a node on QEMU, through a link and in an empty folder.
func servesAwayFromTheCheckout(t *testing.T, kiln string, flags ...string) {
	testenv.Guests(t)
	dir := t.TempDir()
	link, data := filepath.Join(dir, "kiln"), filepath.Join(dir, "data")
	check(t, os.Symlink(kiln, link))
	check(t, os.WriteFile(filepath.Join(dir, "node.toml"), []byte("[sandbox]\nstart_timeout = '10m'\n"), 0o600))
	var log strings.Builder
	cmd := exec.Command(link, append([]string{"node", "--config", "node.toml", "--data-dir", data, "--listen", "127.0.0.1:0", "--vmm", "qemu"}, flags...)...)
	cmd.Dir, cmd.Stderr, cmd.SysProcAttr = dir, &log, &syscall.SysProcAttr{Pdeathsig: syscall.SIGTERM}
	check(t, cmd.Start())
	var c *api.Client
	defer func() {
		if c != nil {
			for s, err := range c.Sandboxes(t.Context(), api.ListOptions{}) {
				if err == nil {
					_ = c.DeleteSandbox(t.Context(), s.ID)
				}
			}
		}
		_ = cmd.Process.Signal(syscall.SIGTERM)
		if err := cmd.Wait(); err != nil || t.Failed() {
			t.Errorf("the node ended with %v:\n%s", err, &log)
		}
	}()
	eventually(t, "the node", func(context.Context) error {
		url, key, _, err := node.Locate(data)
		if err == nil {
			c, err = api.NewClient(url, key)
		}
		return err
	})
	newWitness(t, c, "qemu")
}
