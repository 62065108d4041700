package sandbox

import (
	"context"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A sandbox that recovers can be taken while it runs, so all its traffic passes a fence.
// The fence is open only during the term of the node's lease that the sandbox's ownership
// record names, and a taker first ends that term. In a new term the node must rewrite the
// record, on condition that it is unchanged, and so either it or a taker wins.

var (
	errNoLease = api.Errorf(api.CodeSandboxUnavailable,
		"the sandbox is one that recovers, and stands still while its node cannot renew its lease in the store; it goes on by itself, here or on another node")
	errNoFleet = api.Errorf(api.CodeNotInFleet, "a sandbox that recovers runs only in a fleet; start the node with --gossip, or leave recover out")
)

// defaultRecoverySeconds is the checkpoint interval of a sandbox that recovers and names none.
const defaultRecoverySeconds = 60

// fence returns nil for a sandbox that needs none.
func (m *Manager) fence(record *state.Sandbox) func() error {
	if !record.Recover {
		return nil
	}
	id := record.ID
	return func() error { return m.fenced(id) }
}

func (m *Manager) fenced(id string) error {
	if !m.inFleet() {
		return errNoFleet
	}
	// The clock is read last, to leave the least time between it and the traffic.
	own, _ := m.fleet.terms.Load(id)
	if term, held := m.Lease.Held(); !held || own != term {
		return errNoLease
	}
	return nil
}

func (m *Manager) isFenced(record *state.Sandbox) bool {
	return record.Recover && m.fenced(record.ID) != nil
}

// firstTermPatience is how long a call waits for a node that has only just started to
// reach the store.
const firstTermPatience = 5 * time.Second

// needLease returns the present term, or why no sandbox that recovers may run.
func (m *Manager) needLease(ctx context.Context) (uint64, error) {
	if !m.inFleet() {
		return 0, errNoFleet
	}
	term, held := m.Lease.Held()
	if term == 0 {
		ctx, cancel := context.WithTimeout(ctx, firstTermPatience)
		defer cancel()
		term, held = m.Lease.Await(ctx)
	}
	if !held {
		return 0, errNoLease
	}
	return term, nil
}

// openFence lets a new sandbox act. It needs no write: there is nothing to take until the
// first, and that will name this term or a later one.
func (m *Manager) openFence(ctx context.Context, u *undo.Stack, record *state.Sandbox) error {
	if !record.Recover {
		return nil
	}
	term, err := m.needLease(ctx)
	if api.CodeOf(err) == api.CodeSandboxUnavailable {
		return api.Errorf(api.CodeStoreUnavailable, "a sandbox that recovers cannot run while this node is out of touch with the store; try again, or leave recover out")
	} else if err != nil {
		return err
	}
	m.fleet.terms.Store(record.ID, term)
	u.Push(func() { m.fleet.terms.Delete(record.ID) })
	return nil
}

// affirm opens the fence of a sandbox that is not on offer, if the store agrees. The
// caller holds sb.operating.
func (m *Manager) affirm(ctx context.Context, sb *sandbox) error {
	if !m.isFenced(sb.get()) {
		return nil
	}
	if _, err := m.needLease(ctx); err != nil {
		return err
	}
	if !sb.get().Store.Begun {
		if err := m.note(sb, begin); err != nil {
			return err
		}
	}
	if err := sb.owning.acquire(ctx); err != nil {
		return err
	}
	defer sb.owning.release()
	if err := m.writeOwner(ctx, sb.get(), ownedRunning); err != nil {
		return m.forgetIfMoved(sb, err)
	}
	return m.fenced(sb.id)
}

// outOfStep reports that followFence has something to do. The caller holds sb.mu.
func (m *Manager) outOfStep(sb *sandbox) bool {
	if sb.vm == nil || !sb.record.Recover {
		return false
	}
	if halted := sb.halted == sb.vm; !halted || m.fenced(sb.id) == nil {
		return halted || m.fenced(sb.id) != nil
	}
	if !m.inFleet() {
		return false
	}
	_, held := m.Lease.Held()
	return held
}

// followFence opens a running sandbox's fence if it can, and has the guest's CPUs run
// only if it is open. That is for the workload's sake, which would else take the fence for
// a broken network. The caller holds sb.operating.
func (m *Manager) followFence(ctx context.Context, sb *sandbox) error {
	if record, vm := sb.current(); vm == nil || !record.Recover {
		return nil
	}
	shut := m.affirm(ctx, sb)
	sb.mu.Lock()
	vm, halted := sb.vm, sb.halted == sb.vm
	sb.mu.Unlock()
	switch {
	case vm == nil:
	case shut == nil && halted:
		m.Log.Info("the sandbox goes on", "sandbox", sb.id)
		m.thaw(sb, vm)
	case shut != nil && !halted:
		m.Log.Warn("the sandbox stands still until it is known to be this node's", "sandbox", sb.id)
		if err := vm.Halt(ctx); err != nil {
			return err
		}
		sb.mu.Lock()
		sb.halted = vm
		sb.mu.Unlock()
	}
	return shut
}
