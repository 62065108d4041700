// Package oneshot lends out a sandbox that is deleted afterwards, whatever happens.
package oneshot

import (
	"context"
	"fmt"
	"os"
	"os/signal"
	"sync"
	"syscall"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
)

const (
	// lease is the sandbox's timeout, renewed while it is in use, so that the node
	// deletes it even if this process is killed.
	lease = time.Hour
	// patience bounds the steps that a signal does not cut short.
	patience = 30 * time.Second
)

// With creates a sandbox, calls use, and deletes the sandbox. It returns the error
// of use, unless the sandbox is left behind.
func With(ctx context.Context, c *api.Client, r api.CreateRequest, use func(*api.Sandbox) error) error {
	// An impatient second Ctrl-C, or a closed pipe, must not end the process early.
	held := make(chan os.Signal, 1)
	signal.Notify(held, syscall.SIGINT, syscall.SIGTERM, syscall.SIGHUP, syscall.SIGPIPE)
	defer signal.Stop(held)

	// A create that is abandoned may still succeed, with nobody to learn the id.
	creating, cancel := context.WithCancel(context.WithoutCancel(ctx))
	defer cancel()
	grace := patience
	if r.WaitForRoomSeconds > 0 {
		grace = time.Second // it is far more likely to stand in the queue
	}
	defer context.AfterFunc(ctx, func() { time.AfterFunc(grace, cancel) })()
	r.TimeoutSeconds, r.OnTimeout = int64(lease.Seconds()), api.OnTimeoutDelete
	sandbox, err := c.CreateSandbox(creating, r)
	if err != nil {
		return err
	}

	if err = ctx.Err(); err == nil {
		inUse, done := context.WithCancel(ctx)
		var renewer sync.WaitGroup
		renewer.Go(func() { renew(inUse, c, sandbox.ID) })
		err = use(sandbox)
		done()
		renewer.Wait()
	}
	if failure := remove(context.WithoutCancel(ctx), c, sandbox.ID); failure != nil {
		return fmt.Errorf("sandbox %s is left until its timeout, or `kiln rm`: %w", sandbox.ID, failure)
	}
	return err
}

func renew(ctx context.Context, c *api.Client, id string) {
	for retry.Sleep(ctx, lease/6) == nil {
		// After a failure there are several more chances.
		_, _ = c.UpdateSandbox(ctx, id, api.UpdateRequest{TimeoutSeconds: new(int64(lease.Seconds()))})
	}
}

// remove deletes a sandbox, waiting for a node that is restarting.
func remove(ctx context.Context, c *api.Client, id string) error {
	ctx, cancel := context.WithTimeout(ctx, patience)
	defer cancel()
	for {
		err := c.DeleteSandbox(ctx, id)
		code := api.CodeOf(err)
		if err == nil || code == api.CodeSandboxNotFound {
			return nil
		}
		if code != "" && code != api.CodeInterrupted {
			return err
		}
		if retry.Sleep(ctx, 250*time.Millisecond) != nil {
			return err
		}
	}
}
