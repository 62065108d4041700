package e2e

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	img "github.com/kilnvm/kiln/test/testimage"
)

// race runs attempt several times at once, and counts those that no quota refused.
func race(t *testing.T, times int, attempt func(i int) error) int {
	var won atomic.Int32
	var racing sync.WaitGroup
	for i := range times {
		racing.Go(func() {
			if err := attempt(i); err == nil {
				won.Add(1)
			} else if api.CodeOf(err) != api.CodeQuotaExceeded {
				t.Errorf("attempt %d: %v", i, err)
			}
		})
	}
	racing.Wait()
	return int(won.Load())
}

func quotasHold(t *testing.T, n *testNode) {
	ctx := t.Context()
	c := n.customer(t, "bounded", api.Quota{Holdings: api.Holdings{Running: 2}})
	paused := c.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{AutoResume: true}})
	paused.pause(api.PauseRequest{})
	onePause := c.used(t).StoredBytes
	wantError(t, failure(c.Fork(ctx, paused.ID, api.ForkRequest{Count: 3})), api.CodeQuotaExceeded, "running sandboxes is 2")
	equal(t, "the winners", race(t, 8, func(i int) error {
		if i%2 == 0 {
			return failure(c.Fork(ctx, paused.ID, api.ForkRequest{}))
		}
		return failure(c.CreateSandbox(ctx, api.CreateRequest{Template: busybox}))
	}), 2)
	equal(t, "what is in use", c.used(t), api.Holdings{Running: 2, CPUs: 2, MemoryBytes: 256 << 20, StoredBytes: onePause})
	for name, quota := range map[string]api.Holdings{"running": {Running: 2}, "vCPUs": {CPUs: 2}, "memory": {MemoryBytes: 300 << 20}} {
		c.limit(t, quota)
		wantError(t, failure(c.Resume(ctx, paused.ID, api.ResumeRequest{})), api.CodeQuotaExceeded, name)
		wantError(t, failure(paused.exec(api.ExecRequest{Shell: "true"})), api.CodeQuotaExceeded, name)
	}

	c.limit(t, api.Holdings{StoredBytes: 2*onePause + 4096})
	equal(t, "the checkpoints that fit", race(t, 3, func(int) error { return failure(c.CreateCheckpoint(ctx, paused.ID, api.CheckpointRequest{})) }), 1)
	running := c.own(t, must(c.ListSandboxes(ctx, api.ListOptions{State: api.StateRunning}))(t).Sandboxes[0])
	wantError(t, failure(c.Pause(ctx, running.ID, api.PauseRequest{})), api.CodeQuotaExceeded, "stored bytes")
	running.expect("echo thawed", "thawed")
	fromCheckpoint := api.BuildRequest{Name: "kept", Checkpoint: &api.CheckpointRef{Sandbox: paused.ID, Checkpoint: api.LatestCheckpoint}}
	wantError(t, failure(c.BuildTemplate(ctx, fromCheckpoint, nil, nil)), api.CodeQuotaExceeded, "stored bytes")
	// The node's own pause goes through, and then nothing new does.
	must(c.UpdateSandbox(ctx, running.ID, api.UpdateRequest{TimeoutSeconds: new(int64(1)), OnTimeout: new(api.OnTimeoutPause)}))(t)
	running.await(api.StatePaused)
	wantError(t, failure(c.CreateSandbox(ctx, api.CreateRequest{Template: busybox})), api.CodeQuotaExceeded, "stored bytes")
	for _, s := range must(c.ListSandboxes(ctx, api.ListOptions{}))(t).Sandboxes {
		check(t, c.DeleteSandbox(ctx, s.ID))
	}

	// A build holds its place while it works.
	c.limit(t, api.Holdings{Builds: 1})
	working, cancel := context.WithCancel(ctx)
	defer cancel()
	image := must(os.Open(strings.TrimPrefix(img.New(vmmtest.BusyboxLayer(t)).Archive(t), "oci-archive:")))(t)
	defer image.Close()
	first := make(chan error)
	go func() {
		first <- failure(c.BuildTemplate(working, api.BuildRequest{Name: "first", Ready: "false"}, image, nil))
	}()
	awaitUsed := func(want api.Holdings) {
		eventually(t, func() error {
			if used := c.used(t); used != want {
				return fmt.Errorf("%+v is in use, want %+v", used, want)
			}
			return nil
		})
	}
	awaitUsed(api.Holdings{Builds: 1, CPUs: 1, MemoryBytes: 128 << 20})
	wantError(t, failure(c.bake(t, api.BuildRequest{Name: "second"}, vmmtest.Busybox(t))), api.CodeQuotaExceeded, "builds")
	cancel()
	<-first
	awaitUsed(api.Holdings{})
}

func theRequestRateIsBounded(t *testing.T, n *testNode) {
	c := n.customer(t, "hasty", api.Quota{RequestsPerMinute: 1})
	var refused reply
	eventually(t, func() error {
		if refused = n.ask(t, c.key, http.MethodGet, "/v1/node", ""); refused.status != http.StatusTooManyRequests {
			return fmt.Errorf("the answer is %+v", refused)
		}
		return nil
	})
	wantText(t, refused.body, string(api.CodeRateLimited), `"retry_after_seconds":`+refused.retryAfter+"}")
	must(n.AsTenant(c.name).Node(t.Context()))(t)
}
