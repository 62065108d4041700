package sandbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A capture is a request for a snapshot of a running sandbox.
type capture struct {
	diskOnly bool
	// last leaves the guest frozen, so that it does nothing that the snapshot lacks.
	last     bool
	captured crashpoint.Point
}

// capture takes a snapshot into the cache. u removes it again, and thaws the guest.
func (m *Manager) capture(ctx context.Context, u *undo.Stack, sb *sandbox, c capture) (*snapshot.Snapshot, state.Snapshot, error) {
	if m.Gate.DiskIsLow() {
		m.evict()
	}
	if err := m.Gate.AdmitWrite(); err != nil {
		return nil, state.Snapshot{}, err
	}
	id, err := m.Snapshots.Add()
	if err != nil {
		return nil, state.Snapshot{}, err
	}
	defer m.Host.Traffic.Begin()()
	sb.mu.Lock()
	vm, halted := sb.vm, sb.halted == sb.vm
	sb.mu.Unlock()
	if halted {
		m.thaw(sb, vm)
	}
	seal, err := vm.Capture(ctx, m.Snapshots.Dir(id), microvm.CaptureOptions{DiskOnly: c.diskOnly})
	if err == nil {
		crashpoint.Reach(c.captured)
	}
	if c.last {
		u.Push(func() { m.thaw(sb, vm) })
	} else {
		m.thaw(sb, vm)
	}
	u.Push(func() { m.Snapshots.Remove(id) })
	var s *snapshot.Snapshot
	if err == nil {
		s, err = seal()
	}
	if err != nil {
		// A VMM reports a full disk only in words.
		return nil, state.Snapshot{}, errors.Join(fmt.Errorf("capture the sandbox: %w", err), m.Gate.AdmitWrite())
	}
	bytes := m.Snapshots.Size(id, vmm.BaseFile, vmm.KernelFile, vmm.InitramfsFile)
	return s, state.Snapshot{ID: id, Taken: m.now(), DiskOnly: c.diskOnly, Platform: api.Platform(s.Platform), Bytes: bytes}, nil
}

// thaw lets a guest go on. One that does not answer is not given up, since its
// memory may be all that there is of somebody's work. The caller holds sb.operating.
func (m *Manager) thaw(sb *sandbox, vm *microvm.VM) {
	err := vm.Resume(sb.life)
	sb.mu.Lock()
	sb.halted = nil
	sb.mu.Unlock()
	if err == nil || sb.life.Err() != nil || vm.Slot.Process.Err() != nil {
		return
	}
	m.Log.Warn("the guest does not answer; trying again", "sandbox", sb.id, "error", err)
	m.thawLater(sb, vm, 10*time.Second)
}

func (m *Manager) thawLater(sb *sandbox, vm *microvm.VM, delay time.Duration) {
	m.work.Go(func() {
		select {
		case <-time.After(delay):
		case <-sb.life.Done():
			return
		}
		_ = m.exclusively(sb.life, sb, func(context.Context, *sandbox) error {
			if _, current := sb.current(); current == vm {
				m.thaw(sb, vm)
			}
			return nil
		})
	})
}
