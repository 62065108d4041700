package microvm

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"time"

	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A Want is why a sleeping guest should run, and since when.
type Want struct {
	Cause WakeCause
	At    time.Time
}

func (w Want) Error() string { return "the guest is wanted for: " + string(w.Cause) }

// A WakeCause is what ends a sleep.
type WakeCause string

// The causes that a VM knows of.
const (
	WakeByPacket WakeCause = "packet"
	WakeByCall   WakeCause = "call"
	WakeByTimer  WakeCause = "timer"
)

// A nap is one sleep, from the attempt at it until the guest has its packets. All that is sent to the
// guest meanwhile waits, and makes it wanted.
type nap struct {
	mark
	driver vmm.Driver
	saved  *snapshot.Snapshot
	start  vmm.Start     // of the VMM that is to come, or nil
	hold   *network.Hold // nil with no namespace
	alarm  *time.Timer

	wanted context.Context
	cancel context.CancelCauseFunc
	over   chan struct{}
	disown func() bool
}

func (vm *VM) beginNap(driver vmm.Driver) (n *nap, err error) {
	n = &nap{mark: mark{HostBoot: vm.host.BootID}, driver: driver, over: make(chan struct{})}
	n.wanted, n.cancel = context.WithCancelCause(context.Background())
	vm.nap.Store(n)
	// Their timeouts would wake it.
	vm.transport.CloseIdleConnections()
	vm.Ports.transport.CloseIdleConnections()
	if vm.Slot.Net != nil {
		if n.hold, err = vm.Slot.Net.Hold(func() { n.want(WakeByPacket) }); err != nil {
			return nil, errors.Join(err, vm.endNap(n))
		}
		n.disown = context.AfterFunc(vm.life, func() { _ = n.hold.Close() })
	}
	return n, nil
}

// endNap may be repeated.
func (vm *VM) endNap(n *nap) (err error) {
	if !vm.nap.CompareAndSwap(n, nil) {
		return nil
	}
	if n.hold != nil && n.disown() {
		err = n.hold.Release()
	}
	if n.alarm != nil {
		n.alarm.Stop()
	}
	n.cancel(nil)
	close(n.over)
	return err
}

func (n *nap) want(cause WakeCause) { n.cancel(Want{cause, time.Now()}) }

func (n *nap) isWanted() bool { return n.wanted.Err() != nil }

func (n *nap) setAlarm(early time.Duration) {
	if !n.Due.IsZero() {
		n.alarm = time.AfterFunc(time.Until(n.Due.Add(-early)), func() { n.want(WakeByTimer) })
	}
}

// prepare swaps any VMM of the slot's for one that waits to load the guest.
func (n *nap) prepare(ctx context.Context, slot *vmm.Slot) (err error) {
	if n.start, err = nil, slot.DropVMM(); err == nil {
		n.start, err = n.driver.Prepare(ctx, slot)
	}
	if err != nil {
		n.start = nil
	}
	return err
}

func (vm *VM) dialAwake(ctx context.Context) (net.Conn, error) {
	if err := vm.AwaitWake(ctx); err != nil {
		return nil, err
	}
	return vm.controls.dial(ctx)
}

// A mark is in a slot for as long as its guest is in the saved memory, and in no VMM. It is not flushed,
// nor is anything else of a sleep, which therefore does not outlast the host's boot.
type mark struct {
	HostBoot  string    `json:"host_boot"`
	Since     time.Time `json:"since"`
	Due       time.Time `json:"due,omitzero"`
	Connected bool      `json:"connected,omitempty"`
}

const markFile = ".asleep-v1.json"

func sleepDir(slot *vmm.Slot) string { return filepath.Join(slot.Dir, vmm.SleepFolder) }

func (m mark) writeMark(dir string) error {
	content, _ := json.Marshal(m) // nothing in it can fail
	draft := filepath.Join(dir, ".draft")
	if err := os.WriteFile(draft, content, 0o600); err != nil {
		return err
	}
	return os.Rename(draft, filepath.Join(dir, markFile))
}

// readMark reports false for a slot whose guest does not sleep, or did so before the host's boot.
func (h *Host) readMark(slot *vmm.Slot) (m mark, found bool) {
	content, err := os.ReadFile(filepath.Join(sleepDir(slot), markFile))
	return m, err == nil && json.Unmarshal(content, &m) == nil && m.HostBoot == h.BootID
}

// HasGuest reports that a slot which an earlier node has left is one for Adopt.
func (h *Host) HasGuest(slot *vmm.Slot) bool {
	_, asleep := h.readMark(slot)
	return asleep || slot.Process != nil
}

// adoptSleeper leaves the guest asleep. One that had connections is wanted at once, so that its
// programs learn of their end.
func (h *Host) adoptSleeper(slot *vmm.Slot, m mark, platform vmm.Platform, shape vmm.Shape, identity Identity) (*VM, error) {
	driver, err := h.DriverFor(platform)
	if err != nil {
		return nil, fmt.Errorf("%w: it is asleep, and %w; start the node with the VMM that it had, and pause or delete its sandboxes first", ErrNotNow, err)
	}
	saved, err := snapshot.Open(sleepDir(slot))
	if err == nil {
		err = saved.Check(true)
	}
	if err != nil {
		return nil, err
	}
	if err := slot.DropVMM(); err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotNow, err)
	}
	vm := h.newVM(slot, newControls(nil), platform, shape, identity)
	vm.cutOff = true
	vm.controls.setHalted(true)
	n, err := vm.beginNap(driver)
	if err != nil {
		return nil, fmt.Errorf("%w: %w", ErrNotNow, err)
	}
	n.mark, n.saved = m, saved
	if n.setAlarm(h.Traffic.restoreTime() + earlyBy); m.Connected {
		n.want(WakeByPacket)
	}
	return vm, nil
}
