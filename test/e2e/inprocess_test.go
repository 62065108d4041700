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
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/testenv"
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

// awaitChores returns once deadlines have been looked at since the clock last moved.
func (n *testNode) awaitChores(t *testing.T) {
	n.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{TimeoutSeconds: 1}}).awaitGone()
}

func TestRetention(t *testing.T) {
	testenv.Slow(t)
	const day = 24 * time.Hour
	n, advance := startInProcess(t)
	b := n.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{CheckpointIntervalSeconds: 3600}})
	b.startKeeper("rolling")
	advance(time.Hour)
	eventually(t, func() error {
		if list := must(n.ListCheckpoints(t.Context(), b.ID))(t); len(list) != 1 {
			return fmt.Errorf("the checkpoints are %+v, want one", list)
		}
		return nil
	})
	b.sh(tellKeeper("paused"))
	equal(t, "that it has a date", b.pause(api.PauseRequest{}).ExpiresAt.IsZero(), true)
	exempt, brief := n.own(t, api.Sandbox{ID: n.cliCreate(t, "create", busybox, "--retention", "forever")[0]}), n.create(t, api.CreateRequest{})
	exempt.pause(api.PauseRequest{})
	brief.pause(api.PauseRequest{})

	// By default nothing goes, not even a rolling checkpoint that is among the newest.
	advance(400 * day)
	n.awaitChores(t)
	n.create(t, api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: b.ID, Checkpoint: api.LatestCheckpoint}}).expect(askKeeper, "rolling")
	b.resume()
	b.expect(askKeeper, "paused")
	paused := b.pause(api.PauseRequest{})

	// A setting holds for what is already paused, and the most specific one wins.
	n.cli(t, "update", brief.ID, "--retention", "2d")
	n.cli(t, "tenant", "update", api.DefaultTenant, "--retention", "10d")
	equal(t, "how long it is kept", b.get().ExpiresAt.Sub(paused.PausedAt), 10*day)
	n.cli(t, "tenant", "update", api.DefaultTenant, "--retention", "30d")
	equal(t, "how long it is listed as kept", must(n.ListSandboxes(t.Context(), api.ListOptions{IDPrefix: b.ID}))(t).Sandboxes[0].ExpiresAt.Sub(paused.PausedAt), 30*day)
	advance(day)
	n.awaitChores(t)
	equal(t, "the state a day after it got two", brief.get().State, api.StatePaused)
	advance(28 * day)
	brief.awaitGone()
	equal(t, "the state on the 29th day", b.get().State, api.StatePaused)
	advance(day)
	b.awaitGone()
	equal(t, "the state of one that is kept for ever", exempt.get().State, api.StatePaused)
}
