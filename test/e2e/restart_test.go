package e2e

import (
	"fmt"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestSandboxesOutliveTheNode(t *testing.T) {
	n := startNode(t, "")
	running, paused := n.create(t, api.CreateRequest{}), n.create(t, api.CreateRequest{})
	running.startKeeper("running")
	paused.startKeeper("paused")
	for _, signal := range []syscall.Signal{syscall.SIGTERM, syscall.SIGKILL} {
		paused.pause(api.PauseRequest{})
		// The client's stream spans the restart, and the command prints all through it.
		var got strings.Builder
		const count = 60
		restarted := false
		for event, err := range n.ExecStream(t.Context(), running.ID, api.ExecRequest{Shell: fmt.Sprintf("for i in $(seq %d); do echo $i; usleep 20000; done", count)}) {
			check(t, err)
			if got.Write(event.Data); got.Len() > 0 && !restarted {
				n.stop(signal)
				equal(t, "the VMMs with no node", len(n.vmPIDs()), 1)
				n.start(t)
				restarted = true
			}
		}
		equal(t, "the output", got.String(), numbered(count))
		running.expect(askKeeper, "running")
		paused.resume()
		paused.expect(askKeeper, "paused")
		n.wantNoStrays(t)
	}
	running.cycle()
	running.expect(askKeeper, "running")
}

func TestADeadVMMIsReported(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	b := n.create(t, api.CreateRequest{})
	b.sh("echo synced >/file; sync; echo last words >/dev/console")
	eventually(t, func() error {
		if console := must(n.Console(t.Context(), b.ID))(t); !strings.Contains(console, "last words") {
			return fmt.Errorf("the console has only %q", console)
		}
		return nil
	})
	var last error
	for event, err := range n.ExecStream(t.Context(), b.ID, api.ExecRequest{Shell: "sleep 6000"}) {
		if last = err; event.Type == api.EventProcess {
			n.killVMs()
		}
	}
	wantError(t, last, api.CodeSandboxFailed, "killed", "--boot")
	failed := b.await(api.StateFailed)
	wantText(t, failed.Failure.Reason+failed.Failure.Console, "killed", "last words")
	wantError(t, failure(n.Resume(t.Context(), b.ID, api.ResumeRequest{})), api.CodeSandboxFailed)
	n.wantNoStrays(t)
	must(n.Resume(t.Context(), b.ID, api.ResumeRequest{Boot: true}))(t)
	b.expect("cat /file", "synced")
}

func TestAfterTheHostRestarts(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	paused := n.create(t, api.CreateRequest{})
	paused.startKeeper("kept")
	children := paused.fork(3)
	booted, rolledBack, deleted := children[0], children[1], children[2]
	paused.pause(api.PauseRequest{})
	booted.sh("echo synced >/file; sync")
	rolledBack.checkpoint(api.CheckpointRequest{})
	rolledBack.sh(tellKeeper("lost"))

	n.destroy() // the node, its VMs and their cgroups: all that a reboot takes
	n.start(t)
	wantText(t, booted.get().Failure.Reason, "host restarts")
	paused.resume()
	paused.expect(askKeeper, "kept")
	must(n.Resume(t.Context(), booted.ID, api.ResumeRequest{Boot: true}))(t)
	booted.expect("cat /file", "synced")
	must(n.Rollback(t.Context(), rolledBack.ID, api.RollbackRequest{Checkpoint: api.LatestCheckpoint}))(t)
	rolledBack.expect(askKeeper, "kept")
	deleted.delete()
}
