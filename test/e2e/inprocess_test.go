package e2e

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/testenv"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/node"
)

// startInProcess runs a node inside the test, where the race detector sees it and
// its clock can be moved ahead.
func startInProcess(t *testing.T) (n *testNode, advance func(time.Duration)) {
	n = newNode(t, "")
	var ahead atomic.Int64
	n.startHere(t, func() time.Time { return time.Now().Add(time.Duration(ahead.Load())) })
	t.Cleanup(func() {
		if !t.Failed() {
			n.wantNothingLeft(t)
		}
	})
	n.bakeBusybox(t)
	return n, func(d time.Duration) { ahead.Add(int64(d)) }
}

func (n *testNode) startHere(t *testing.T, now func() time.Time) {
	path := filepath.Join(n.dir, "node.toml")
	check(t, os.WriteFile(path, []byte(n.settings()), 0o600))
	config := must(node.LoadConfig(path))(t)
	config.DataDir, config.Listen, config.VMM, config.Now = n.dataDir, "127.0.0.1:0", vmmtest.VMM(), now
	config.Guest, config.Kernel = vmmtest.Binary(t, "kiln-guest"), os.Getenv("KILN_TEST_KERNEL")

	log := must(os.Create(filepath.Join(n.dir, "node.log")))(t)
	running := must(node.Start(t.Context(), config, slog.New(slog.NewTextHandler(log, nil))))(t)
	t.Cleanup(func() { check(t, errors.Join(running.Close(), log.Close())) })
	var err error
	n.url, n.key, _, err = node.Locate(n.dataDir)
	check(t, err)
	n.Client = must(api.NewClient(n.url, n.key))(t)
}

func TestRetention(t *testing.T) {
	testenv.Slow(t)
	const day = 24 * time.Hour
	n, advance := startInProcess(t)
	b := n.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{CheckpointIntervalSeconds: 3600}})
	b.startKeeper("named")
	b.checkpoint(api.CheckpointRequest{Name: "named"})
	awaitCheckpoints := func(count int) (list []api.Checkpoint) {
		eventually(t, func() error {
			if list = must(n.ListCheckpoints(t.Context(), b.ID))(t); len(list) != count {
				return fmt.Errorf("the checkpoints are %+v, want %d", list, count)
			}
			return nil
		})
		return list
	}
	b.sh(tellKeeper("rolling"))
	advance(time.Hour)
	rolling := awaitCheckpoints(2)[1]
	b.sh(tellKeeper("paused"))
	paused := b.pause(api.PauseRequest{})
	equal(t, "how long it is kept", paused.ExpiresAt.Sub(paused.PausedAt).Round(time.Hour), 30*day)

	advance(7*day - time.Hour)
	n.create(t, api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: b.ID, Checkpoint: rolling.ID}}).expect(askKeeper, "rolling")
	advance(time.Hour + time.Minute)
	equal(t, "the checkpoint that outlives a week", awaitCheckpoints(1)[0].Name, "named")
	b.resume()
	b.expect(askKeeper, "paused")

	// The thirty days start again with each pause.
	b.pause(api.PauseRequest{})
	advance(29 * day)
	witness := n.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{TimeoutSeconds: 1}})
	witness.awaitGone() // so deadlines have been looked at since the clock moved
	equal(t, "the state on the 29th day", b.get().State, api.StatePaused)
	advance(day)
	b.awaitGone()
}
