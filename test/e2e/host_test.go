package e2e

import (
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/testenv"
)

// test/install does this under a real systemd.
func TestSandboxesPauseAndResumeWithTheHost(t *testing.T) {
	testenv.Slow(t)
	n := newNode(t, "")
	socket := filepath.Join(t.TempDir(), "s")
	systemd := must(net.ListenPacket("unixgram", socket))(t)
	defer systemd.Close()
	n.start(t, append(asIfTheHostStops(t), "NOTIFY_SOCKET="+socket)...)
	n.bakeBusybox(t)
	running, paused := n.create(t, api.CreateRequest{}), n.create(t, api.CreateRequest{})
	running.startKeeper("running")
	paused.pause(api.PauseRequest{})

	n.stop(syscall.SIGTERM)
	equal(t, "the VMMs that the shutdown would end", len(n.vmPIDs()), 0)
	check(t, systemd.SetDeadline(time.Now().Add(patience)))
	for _, want := range []string{"READY=1", "STOPPING=1", "Paused 0 of 1 sandboxes\nEXTEND_TIMEOUT_USEC=6", "Paused 1 of 1 sandboxes\nEXTEND_TIMEOUT_USEC=6"} {
		message := make([]byte, 256)
		length, _, err := systemd.ReadFrom(message)
		check(t, err)
		wantText(t, string(message[:length]), want)
	}
	n.start(t)
	running.expect(askKeeper, "running")
	equal(t, "the state of what its owner had paused", paused.get().State, api.StatePaused)

	// The mark does not outlast that one pause.
	running.pause(api.PauseRequest{})
	wantError(t, failure(n.Exec(t.Context(), running.ID, api.ExecRequest{Shell: ":"})), api.CodeSandboxPaused)
}

func TestTheConfiguredOperatorKey(t *testing.T) {
	first, firstHash := node.NewKey()
	second, secondHash := node.NewKey()
	setting := func(hash string) string { return fmt.Sprintf("operator_key_sha256 = %q\n%s", hash, smallSandboxes) }
	n := newNode(t, setting(firstHash))
	n.start(t)
	status := func(key string) int { return n.ask(t, key, http.MethodGet, "/v1/tenants", "").status }
	equal(t, "the answer to the key", status(first), http.StatusOK)
	wantError(t, n.RevokeKey(t.Context(), firstHash[:16]), api.CodeForbidden, "operator_key_sha256")

	n.restartWith(t, setting(strings.ToUpper(secondHash)))
	equal(t, "the answers to the old, the new and the node's own key", [3]int{status(first), status(second), status(n.key)}, [3]int{401, 200, 200})
	n.restartWith(t, smallSandboxes)
	equal(t, "the answer once the setting has gone", status(second), http.StatusUnauthorized)
}

func TestOnlyAnApplianceIsManaged(t *testing.T) {
	n, routes := shared(t), 0
	for _, op := range n.operations(t) {
		if strings.HasPrefix(op.path, "/v1/host") {
			routes++
			wantText(t, n.ask(t, n.key, op.method, op.path, "").body, string(api.CodeNotAppliance))
		}
	}
	if routes == 0 {
		t.Error("there are no routes for the host")
	}
}

// asIfTheHostStops is the environment of a node that will take SIGTERM for its host's shutdown.
func asIfTheHostStops(t testing.TB) []string {
	bin := t.TempDir()
	check(t, os.WriteFile(filepath.Join(bin, "systemctl"), []byte("#!/bin/sh\necho 7 kiln-vms.service stop waiting\n"), 0o755))
	return []string{"NOTIFY_SOCKET=" + bin + "/absent", "PATH=" + bin + ":" + os.Getenv("PATH")}
}
