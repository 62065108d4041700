package fleet

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/node/internal/sandbox"
)

// intake is whether the node takes sandboxes, and those that it is taking.
type intake struct {
	mu       sync.Mutex
	cordoned bool
	arriving map[chan struct{}]bool  // each is closed when its sandbox is here, or is not to be
	endDrain context.CancelCauseFunc // nil unless a drain is under way
}

// State is what this node tells the fleet of itself.
func (f *Fleet) State() cluster.State {
	f.intake.mu.Lock()
	defer f.intake.mu.Unlock()
	switch {
	case !f.intake.cordoned:
		return cluster.Ready
	case f.intake.endDrain != nil:
		return cluster.Draining
	default:
		return cluster.Cordoned
	}
}

// expectArrival refuses a new sandbox if the node is cordoned. Otherwise a drain waits until
// arrived is called.
func (f *Fleet) expectArrival() (arrived func(), err error) {
	in, done := &f.intake, make(chan struct{})
	in.mu.Lock()
	defer in.mu.Unlock()
	if in.cordoned {
		return nil, api.Errorf(api.CodeNodeCordoned, "node %s is cordoned; use another, or run `kiln cluster uncordon %[1]s`", f.self)
	}
	if in.arriving == nil {
		in.arriving = map[chan struct{}]bool{}
	}
	in.arriving[done] = true
	return func() {
		in.mu.Lock()
		defer in.mu.Unlock()
		delete(in.arriving, done)
		close(done)
	}, nil
}

// Cordon has the node take no new sandboxes, even after a restart.
func (f *Fleet) Cordon() error {
	defer f.Cluster.Refresh()
	f.intake.mu.Lock()
	defer f.intake.mu.Unlock()
	return f.cordon()
}

// cordon needs f.intake.mu.
func (f *Fleet) cordon() error {
	if f.intake.cordoned {
		return nil
	}
	if err := durable.WriteFile(f.CordonFile, nil, 0o600); err != nil {
		return err
	}
	f.intake.cordoned = true
	return nil
}

// Uncordon undoes Cordon, and ends a drain.
func (f *Fleet) Uncordon() error {
	defer f.Cluster.Refresh()
	f.intake.mu.Lock()
	defer f.intake.mu.Unlock()
	if err := os.Remove(f.CordonFile); err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	if f.intake.cordoned = false; f.intake.endDrain != nil {
		uncordoned := api.Errorf(api.CodeInterrupted, "the node was uncordoned during its drain")
		uncordoned.Retry = api.RetryNever
		f.intake.endDrain(uncordoned)
	}
	return durable.Sync(filepath.Dir(f.CordonFile))
}

// Drain cordons the node and moves its sandboxes off, telling report of each. It fails if
// any could not leave.
func (f *Fleet) Drain(ctx context.Context, report func(api.DrainEvent)) error {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	arriving, err := f.beginDrain(cancel)
	if err != nil {
		return err
	}
	defer f.endDrain()
	for _, done := range arriving {
		select {
		case <-done:
		case <-ctx.Done():
			return context.Cause(ctx)
		}
	}
	var stayed []*api.Error
	err = f.MoveAll(ctx, f.Move, func(d sandbox.Drained) {
		e := api.DrainEvent{Sandbox: d.Sandbox.ID, Node: cmp.Or(d.To, f.self), State: d.Sandbox.State, Error: coded(d.Err)}
		if d.To != "" {
			e.State = api.StateRunning
		}
		if report(e); e.Error != nil {
			stayed = append(stayed, e.Error)
		}
	})
	if err != nil {
		return cmp.Or(context.Cause(ctx), err)
	}
	if stayed == nil {
		return nil
	}
	unfinished := *stayed[0]
	unfinished.Detail = fmt.Sprintf("node %s is cordoned, but %d of its sandboxes could not leave it; mend the cause and drain it again", f.self, len(stayed))
	if unfinished.Retry == api.RetryElsewhere {
		unfinished.Retry = api.RetryHere // only this node can drain itself
	}
	return &unfinished
}

// beginDrain returns the arrivals that began before the cordon.
func (f *Fleet) beginDrain(end context.CancelCauseFunc) (arriving []chan struct{}, err error) {
	defer f.Cluster.Refresh()
	f.intake.mu.Lock()
	defer f.intake.mu.Unlock()
	if f.intake.endDrain != nil {
		busy := api.Errorf(api.CodeHostBusy, "node %s is being drained already; wait until `kiln cluster ls` shows it as cordoned", f.self)
		busy.Retry = api.RetryHere
		return nil, busy
	}
	if err := f.cordon(); err != nil {
		return nil, err
	}
	f.intake.endDrain = end
	for done := range f.intake.arriving {
		arriving = append(arriving, done)
	}
	return arriving, nil
}

func (f *Fleet) endDrain() {
	defer f.Cluster.Refresh()
	f.intake.mu.Lock()
	defer f.intake.mu.Unlock()
	f.intake.endDrain = nil
}
