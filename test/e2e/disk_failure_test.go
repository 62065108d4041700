package e2e

import (
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestAFailedDisk(t *testing.T) {
	testenv.Guests(t)
	testenv.Slow(t)
	dir, remount := smallDisk(t)
	n := newNode(t, "")
	n.dataDir = filepath.Join(dir, "data")
	n.start(t)
	n.bakeBusybox(t)
	b := n.create(t, api.CreateRequest{})
	b.sh("echo synced >/old; sync")

	cutPower(t, dir) // after which each read and write fails
	wantError(t, failure(b.exec(api.ExecRequest{Shell: "echo lost >/new; sync; sleep 600"})), api.CodeSandboxFailed, "disk failed", "--boot")
	wantText(t, b.await(api.StateFailed).Failure.Reason, "disk failed")
	wantText(t, strings.Join(must(n.Node(t.Context()))(t).Warnings, "\n"), "disk has failed")
	if ready := n.ask(t, "", http.MethodGet, "/readyz", ""); ready.status != http.StatusServiceUnavailable {
		t.Errorf("/readyz gave %d", ready.status)
	}

	n.destroy()
	remount()
	n.start(t)
	must(n.Resume(t.Context(), b.ID, api.ResumeRequest{Boot: true}))(t)
	b.expect("cat /old", "synced")
}
