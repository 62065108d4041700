package sandbox

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A sandbox is one that this node has a record of. Its locks, in the order in which they may
// be taken, are storing for its uploads, operating for every change of its record, and mu.
// Calls to a running guest need only mu.
type sandbox struct {
	id string
	// life ends when the sandbox is deleted or taken, which interrupts any operation.
	life     context.Context
	end      context.CancelFunc
	owner    *owner.Handle
	recorder *recorder

	storing, operating keylock.Mutex
	moving             atomic.Pointer[chan struct{}] // see awaitMove
	unsaved            atomic.Pointer[state.Sandbox] // see orFailed

	mu      sync.Mutex
	record  *state.Sandbox // replaced, never changed
	vm      *microvm.VM    // non-nil exactly while the record says running
	pausing bool           // new calls to the guest must wait for the outcome
	halted  *microvm.VM    // vm, while its CPUs are stopped behind its fence
	mustRun bool           // the node is to keep trying to end a pause of its own
	calls   int            // to the guest, under way
	lastUse time.Time
	upload  upload
	chores  chores

	restraint restraint
	comeback  comeback
	rest      rest
}

func (sb *sandbox) current() (*state.Sandbox, *microvm.VM) {
	sb.mu.Lock()
	defer sb.mu.Unlock()
	return sb.record, sb.vm
}

func (sb *sandbox) get() *state.Sandbox {
	record, _ := sb.current()
	return record
}

// orFailed returns record, or the one that says that its VM has died if the disk cannot take that.
func (sb *sandbox) orFailed(record *state.Sandbox) *state.Sandbox {
	if failed := sb.unsaved.Load(); failed != nil && record.State == api.StateRunning && record.Disks == failed.Disks {
		return failed
	}
	return record
}

// locked makes a change under sb.mu.
func (sb *sandbox) locked(change func()) {
	sb.mu.Lock()
	defer sb.mu.Unlock()
	change()
}

// guest is the sandbox as a VM that starts with record is to see it.
func (sb *sandbox) guest(record *state.Sandbox) access.Guest {
	g := access.Guest{Record: record, Current: sb.get}
	if record.Recover {
		g.Fence = func() error { return explainFence(sb.owner.Fence()) }
	}
	return g
}

// Copy implements owner.Thing, as SaveStatus and Stop do.
func (sb *sandbox) Copy() owner.Copy {
	record := sb.get()
	return owner.Copy{Status: record.Store.Status, Deleted: record.State == state.Deleted, Encode: func(s owner.State) ([]byte, error) { return encode(record, s) }}
}

// SaveStatus needs sb.operating.
func (sb *sandbox) SaveStatus(status owner.Status) error {
	next := sb.get().Clone()
	if next.Pause != nil && status.Version != next.Store.Version {
		next.Pause.Stored = false // until that version is on offer
	}
	next.Store.Status = status
	return sb.recorder.save(sb, next)
}

// Stop leaves it to whoever next holds sb.operating to forget the sandbox.
func (sb *sandbox) Stop() { sb.end() }

// verifyOffer makes sure that a sandbox on offer has not been taken.
func (sb *sandbox) verifyOffer(ctx context.Context) error {
	if !sb.get().Store.Offered {
		return nil
	}
	return sb.owner.Verify(ctx)
}

// errNotHere means that the node has no record of a sandbox, though the store may.
var errNotHere = errors.New("the sandbox is not on this node")

func notFound(id string) error {
	return api.Errorf(api.CodeSandboxNotFound, "there is no sandbox %.80q; it may have been deleted or have timed out, and `kiln ls` lists the rest", id)
}

// unlessGone returns err, unless it says that the sandbox has left or been deleted.
func unlessGone(err error) error {
	if errors.Is(err, errNotHere) || errors.Is(err, owner.ErrTaken) || api.CodeOf(err) == api.CodeSandboxNotFound {
		return nil
	}
	return err
}

// notRunning explains why a sandbox's guest cannot be used.
func notRunning(record *state.Sandbox) error {
	switch record.State {
	case api.StatePaused:
		if pausedForMemory(record) {
			return api.Errorf(api.CodeSandboxPaused, "the sandbox was paused, with nothing lost, since the host is short of memory; it goes on when there is room, or at the next call")
		}
		return api.Errorf(api.CodeSandboxPaused, "the sandbox is paused; resume it with `kiln resume %s`", record.ID)
	case api.StateFailed:
		if record.LostOn != "" {
			return comingBack(record.LostOn)
		}
		if record.Disks == "" {
			return api.Errorf(api.CodeSandboxFailed, "the sandbox has failed: %s; roll it back to a checkpoint, or delete it", record.Failure.Reason)
		}
		return api.Errorf(api.CodeSandboxFailed, "the sandbox has failed: %s; boot it from its disk (`kiln resume --boot %s`), roll it back to a checkpoint, or delete it",
			record.Failure.Reason, record.ID)
	default:
		return notFound(record.ID)
	}
}

var (
	errNoLease = api.Errorf(api.CodeSandboxUnavailable,
		"the sandbox is one that recovers, and stands still while its node cannot renew its lease in the store; it goes on by itself, here or on another node")
	errNoFleet = api.Errorf(api.CodeNotInFleet, "a sandbox that recovers runs only in a fleet; start the node with --gossip, or leave recover out")
)

// explainFence puts a shut fence in the API's terms, and passes any other error.
func explainFence(err error) error {
	switch {
	case errors.Is(err, owner.ErrNoLease):
		return errNoLease
	case errors.Is(err, owner.ErrAlone):
		return errNoFleet
	}
	return err
}
