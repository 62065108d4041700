package e2e

import (
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestWithoutPrivileges(t *testing.T) {
	testenv.Guests(t)
	testenv.Slow(t)
	if os.Geteuid() != 0 || vmmtest.VMM() == "firecracker" {
		t.Skip("needs root, to give privileges up, and QEMU, to run without them")
	}
	const lost = "-sys_admin,-net_admin,-mknod,-sys_resource,-sys_ptrace"
	vmmtest.Kernel(t)
	for name, options := range map[string][]string{
		"user":      {"--reuid=65534", "--regid=65534", "--clear-groups"},
		"container": {"--bounding-set=" + lost, "--inh-caps=" + lost},
	} {
		t.Run(name, func(t *testing.T) {
			n := newNode(t, "")
			// The node's folder gets its own copy of all that it reads.
			for _, args := range [][]string{
				{"cp", "-a", n.bin, vmmtest.Binary(t, "kiln-guest"), filepath.Join(must(cache.Dir())(t), "kernel"), n.dir},
				{"chmod", "-R", "a+rwX", filepath.Dir(n.dir)},
			} {
				if output, err := exec.Command(args[0], args[1:]...).CombinedOutput(); err != nil {
					t.Fatalf("%v: %v\n%s", args, err, output)
				}
			}
			n.bin, n.env = filepath.Join(n.dir, "kiln"), []string{"KILN_CACHE_DIR=" + n.dir, "HOME=" + n.dir}
			n.wrapper = append([]string{testenv.Program(t, "setpriv")}, options...)
			n.start(t)
			n.bakeBusybox(t)
			status := must(n.Node(t.Context()))(t)
			equal(t, "the network", status.Platform.Network, "user")
			wantText(t, n.log(), "no egress")

			b := n.create(t, api.CreateRequest{})
			b.startKeeper("kept")
			b.cycle()
			child := b.fork(1)[0]
			n.stop(syscall.SIGKILL)
			n.start(t)
			b.expect(askKeeper+"; hostname", "kept\n"+b.ID)
			child.expect(askKeeper+"; hostname", "kept\n"+child.ID)
		})
	}
}
