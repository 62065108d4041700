package baseline

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/spawn"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
)

// Bare is the least that a restore can cost: the VMM is spawned and loads the snapshot. Its
// namespace and disks are there beforehand, and it has no jail.
type Bare struct {
	Slots *vmm.Slots
	// Firecracker is its path. With none, the VMM is Driver's.
	Firecracker string
	Driver      vmm.Driver
	// Copied gives each VM a copy of Firecracker, as the jailer does. The copying is not timed.
	Copied bool
}

// Floor is b as a baseline for `kiln bench`.
func (b Bare) Floor(s *snapshot.Snapshot) bench.Baseline {
	return bench.Baseline{Name: "floor", Bursts: true, Prepare: func(context.Context) (func(context.Context) error, func(), error) {
		vm, err := b.Prepare(s)
		return func(ctx context.Context) error { return vm.Run(ctx, false) }, func() { vm.End() }, err
	}}
}

// A BareVM is one restore of a snapshot.
type BareVM struct {
	Bare
	slot  *vmm.Slot
	spec  vmm.Spec
	token string
}

// Prepare does what is not to be timed. End must follow.
func (b Bare) Prepare(s *snapshot.Snapshot) (*BareVM, error) {
	slot, err := b.Slots.Take()
	if err != nil {
		return nil, err
	}
	vm := &BareVM{b, slot, vmm.Spec{Shape: s.Shape, Dir: filepath.Join(slot.Dir, "disks"), Snapshot: s.Dir}, s.Token}
	err = errors.Join(os.Mkdir(vm.spec.Dir, 0o700), addDisks(vm.spec.Dir, s))
	if b.Copied {
		vm.Firecracker = filepath.Join(slot.Dir, "firecracker")
		err = errors.Join(err, clone.Path(vm.Firecracker, b.Firecracker), os.Chmod(vm.Firecracker, 0o755))
		_, _ = os.ReadFile(vm.Firecracker) // into the page cache
	}
	if err != nil {
		return nil, errors.Join(err, slot.Release())
	}
	return vm, nil
}

// addDisks gives a folder the file of each of a snapshot's drives.
func addDisks(dir string, s *snapshot.Snapshot) error {
	return errors.Join(snapshot.CopyDisks(dir, s.Dir), os.WriteFile(filepath.Join(dir, firecracker.EmptyFile), nil, 0o600))
}

// End kills the VM.
func (vm *BareVM) End() { _ = vm.slot.Release() }

// Run restores the guest and runs the command. Only a guest that is pausable has its pages tracked.
func (vm *BareVM) Run(ctx context.Context, pausable bool) error {
	if vm.Firecracker == "" {
		return vm.runOnDriver(ctx)
	}
	err := vm.slot.Spawn(spawn.Command{Path: vm.Firecracker, Args: []string{"--api-sock", "api.sock", "--level", "Warning"}, Dir: vm.spec.Dir})
	if err == nil {
		err = vm.call(ctx, http.MethodPut, "/snapshot/load", fmt.Sprintf(
			`{"snapshot_path": %q, "mem_backend": {"backend_type": "File", "backend_path": %q}, "resume_vm": true, "track_dirty_pages": %t}`,
			filepath.Join(vm.spec.Snapshot, vmm.StateFile), filepath.Join(vm.spec.Snapshot, vmm.MemoryFile), pausable))
	}
	if err != nil {
		return err
	}
	return Connect(vm.slot.Net.DialAgent, vm.token).firstCommand(ctx)
}

func (vm *BareVM) runOnDriver(ctx context.Context) error {
	start, err := vm.Driver.Prepare(ctx, vm.slot)
	if err != nil {
		return err
	}
	machine, err := start(ctx, vm.spec)
	if err != nil {
		return err
	}
	return Connect(machine.Dial, vm.token).firstCommand(ctx)
}

// Pause has Firecracker write the dirty pages to an empty file, and flushes its folder.
func (vm *BareVM) Pause(ctx context.Context) error {
	return errors.Join(
		vm.call(ctx, http.MethodPatch, "/vm", `{"state": "Paused"}`),
		vm.call(ctx, http.MethodPut, "/snapshot/create", `{"snapshot_type": "Diff", "snapshot_path": "state", "mem_file_path": "memory"}`),
		durable.Sync(vm.spec.Dir))
}

func (vm *BareVM) call(ctx context.Context, method, path, body string) error {
	process := vm.slot.Process
	transport := &http.Transport{DisableKeepAlives: true, DialContext: func(ctx context.Context, _, _ string) (net.Conn, error) {
		for start := time.Now(); ; time.Sleep(max(200*time.Microsecond, time.Since(start)/8)) {
			conn, err := vmm.DialSocket(ctx, filepath.Join(vm.spec.Dir, "api.sock"))
			if err == nil || !process.Alive() {
				return conn, err
			}
		}
	}}
	request, err := http.NewRequestWithContext(ctx, method, "http://firecracker"+path, strings.NewReader(body))
	if err != nil {
		return err
	}
	response, err := transport.RoundTrip(request)
	if err != nil {
		return process.Explain(err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusNoContent {
		return process.Explain(fmt.Errorf("%s: %s", path, response.Status))
	}
	return nil
}
