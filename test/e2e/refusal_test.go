package e2e

import (
	"fmt"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestANodeThatRefusesItsConfigKeepsItsSandboxes(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	running, paused := n.create(t, api.CreateRequest{}), n.create(t, api.CreateRequest{})
	running.startKeeper("running")
	paused.startKeeper("paused")
	paused.pause(api.PauseRequest{})
	n.stop(syscall.SIGTERM)

	// The node refuses before it listens, so this address is never opened.
	sound := n.config
	n.args = []string{"--ingress-listen", "192.0.2.1:7071", "--vmm", "auto", "--firecracker", "/absent"}
	wantText(t, fmt.Sprint(n.tryStart(t)), "ingress.listen (192.0.2.1:7071)", "plain_http = true")
	n.config += "[tls]\nplain_http = true\n"
	wantText(t, fmt.Sprint(n.tryStart(t)), "cannot use Firecracker", `vmm = "qemu"`)

	n.args, n.config = nil, sound
	n.start(t)
	running.expect(askKeeper, "running")
	paused.resume()
	paused.expect(askKeeper, "paused")
}
