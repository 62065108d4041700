package microvm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
)

// rehearsalTimeout bounds a command that does nothing, in an image whose shell could
// be anything.
const rehearsalTimeout = 30 * time.Second

// warmUp runs a first command, which brings in the pages and code that any other
// will need. How it ends does not matter: an image may have no shell.
func (vm *VM) warmUp(ctx context.Context) {
	ctx, cancel := context.WithTimeout(ctx, 2*rehearsalTimeout)
	defer cancel()
	stream, err := vm.Exec.Start(ctx, connect.NewRequest(&guestv1.StartRequest{
		Id: "rehearsal", Attach: true,
		Command: &guestv1.Command{Argv: []string{"/bin/sh", "-c", "echo"}, TimeoutMillis: rehearsalTimeout.Milliseconds()},
	}))
	if err != nil {
		return
	}
	defer stream.Close()
	for stream.Receive() {
	}
}

// Park has a new guest run a command, forget it, and stop its CPUs until Assume.
func (vm *VM) Park(ctx context.Context) error {
	ctx, cancel := vm.callContext(ctx)
	defer cancel()
	vm.warmUp(ctx)
	if _, err := vm.quiesce(ctx, CaptureOptions{Template: true}); err != nil {
		return err
	}
	return vm.Halt(ctx)
}

// CutOff ends all connections of a halted guest, and vm with them. It returns the guest as if it had
// just been restored with Spec.Halted.
func (vm *VM) CutOff() *VM {
	vm.Slot.Disconnect()
	next := vm.host.newVM(vm.Slot, vm.controls.handOver(), vm.Platform, vm.Shape(), vm.identity)
	next.cutOff = true
	return next
}

// Assume lets a halted guest go on as somebody else. Nothing else may be using it.
func (vm *VM) Assume(ctx context.Context, identity Identity) error {
	former := vm.identity.Token
	vm.identity, vm.token = identity, identity.Token
	return vm.resume(ctx, former)
}

// RecordWorkingSet restores a snapshot that nobody uses yet, runs a command, and notes
// in the snapshot which of its memory and disks that touched. It works in a new folder of scratch.
func (h *Host) RecordWorkingSet(ctx context.Context, s *snapshot.Snapshot, identity Identity, scratch string) (err error) {
	dir, err := os.MkdirTemp(scratch, "rehearsal-")
	if err != nil {
		return err
	}
	defer func() { err = errors.Join(err, os.RemoveAll(dir)) }()
	if err := snapshot.CopyDisks(dir, s.Dir); err != nil {
		return err
	}
	touched, err := snapshot.WatchDisks(dir)
	if err != nil {
		return err
	}
	vm, err := h.Start(ctx, Spec{Shape: s.Shape, Dir: dir, Snapshot: s, Identity: identity.Renamed("rehearsal"), Background: true})
	if err != nil {
		return fmt.Errorf("restore the new snapshot: %w", err)
	}
	defer func() { err = errors.Join(err, vm.Stop()) }()
	vm.warmUp(ctx)
	first := touched()
	// A host that hides page tables only starts more slowly.
	if pages, err := vm.Slot.Process.Pages(filepath.Join(s.Dir, vmm.MemoryFile)); err == nil {
		first[vmm.MemoryFile] = snapshot.WorkingSet{}.After(pages, s.Sizes[vmm.MemoryFile])
	}
	return s.SetFirst(first)
}
