package e2e

import (
	"fmt"
	"net"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

// unusedAddresses are on loopback, and differ.
func unusedAddresses(t testing.TB, count int) (addresses []string) {
	for range count {
		listener := must(net.Listen("tcp", "127.0.0.1:0"))(t)
		defer listener.Close()
		addresses = append(addresses, listener.Addr().String())
	}
	return addresses
}

// On QEMU this node has no privileges, and so its guests have no taps.
func TestSeparateListenersAndARestart(t *testing.T) {
	testenv.Guests(t)
	testenv.Slow(t)
	addresses := unusedAddresses(t, 3)
	forTenants, forOperators, forPorts := "http://"+addresses[0], "http://"+addresses[1], "http://"+addresses[2]
	n := newNode(t, fmt.Sprintf("operator_listen = %q\n[ingress]\nlisten = %q\ndomain = \"*.Sbx.Test.\"\n", addresses[1], addresses[2]))
	if os.Geteuid() == 0 && vmmtest.VMM() != "firecracker" {
		const lost = "-sys_admin,-net_admin"
		n.wrapper = []string{testenv.Program(t, "setpriv"), "--bounding-set=" + lost, "--inh-caps=" + lost}
	}
	n.url = forTenants // which start listens on
	n.start(t)
	equal(t, "the address that Locate finds", n.url, forOperators)
	n.bakeBusybox(t)
	s := n.create(t, api.CreateRequest{}).serveInGuest()
	wantText(t, s.URL, "http://{port}-"+s.ID+".sbx.test:")
	s.wantName(onLoopback)

	key := "Authorization: Bearer " + n.key
	wantError(t, failure(visit(t, forTenants+"/v1/node", key)), api.CodeForbidden, "operator_listen")
	wantError(t, failure(visit(t, forPorts+"/v1/node", key)), api.CodeNotFound, "only sandboxes' ports")
	routing := []string{api.SandboxHeader + ": " + s.ID, api.PortHeader + ": 8001", api.TokenHeader + ": " + s.Token, key}
	equal(t, "the name by headers", must(visit(t, forPorts+namePath, routing...))(t), s.ID)
	for _, url := range []string{forTenants, forOperators} {
		wantError(t, failure(visit(t, url+"/v1/node", routing...)), api.CodeNotFound, "no sandbox's ports")
	}

	ws, tunnel := s.webSocket(), s.dial(echoesBytes)
	n.stop(syscall.SIGTERM)
	wantEnded(t, ws, tunnel)
	equal(t, "the node's exit status", n.process.ProcessState.ExitCode(), 0)

	// A lower ceiling holds for the sandbox that is adopted.
	n.url, n.config = forTenants, n.config+"[limits]\nconnections = 1\ndisk_ops_per_second = 20\n"
	n.start(t)
	n.url = forOperators
	tunnel = s.dial(echoesBytes)
	wantError(t, failure(s.visit(onLoopback, namePath)), api.CodeRateLimited)
	wantEcho(t, tunnel, 100_000)
	eventually(t, func() error { return failure(s.visit(onLoopback, namePath)) })
	s.wantFewDiskOps()
	if strings.Contains(n.log(), "panic") {
		t.Error("the node's log tells of a panic")
	}
}
