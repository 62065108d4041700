// Package qemu runs guests on QEMU's emulated microvm, for machines without
// usable KVM. The guests and snapshots are real, but the emulator is slow and
// no security boundary.
package qemu

import (
	"context"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strings"

	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/spawn"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Name is this VMM's name in platforms and in the API.
const Name = "qemu"

const (
	monitorSocket = "monitor.sock"
	serialSocket  = "serial.sock"
)

// Driver implements vmm.Driver.
type Driver struct {
	path     string
	tscKHz   int64
	platform vmm.Platform
}

// New finds QEMU. With taps false, guests get its restricted user networking,
// which needs no privilege.
func New(taps bool) (*Driver, error) {
	path, version, err := hostinfo.FindQEMU()
	if err != nil {
		return nil, err
	}
	rate, err := tscKHz()
	if err != nil {
		return nil, err
	}
	// The microvm machine has no versions, so a snapshot fits one release series.
	// The guest has also learnt the rate of this CPU's time-stamp counter.
	numbers := strings.SplitN(version, ".", 3)
	platform := vmm.Platform{
		VMM: Name, Version: version, Format: strings.Join(numbers[:min(2, len(numbers))], "."),
		CPU: hostinfo.CPUModel(), Network: "user",
	}
	if taps {
		platform.Network = "tap"
	}
	return &Driver{path: path, tscKHz: rate, platform: platform}, nil
}

// Platform implements vmm.Driver.
func (d *Driver) Platform() vmm.Platform { return d.platform }

// Overhead implements vmm.Driver. Most of it is for translated code.
func (*Driver) Overhead() int64 { return 320 << 20 }

// Prepare implements vmm.Driver. QEMU is told its whole machine on its command line,
// so none can be started ahead.
func (d *Driver) Prepare(_ context.Context, slot *vmm.Slot) (vmm.Start, error) {
	return func(ctx context.Context, spec vmm.Spec) (vmm.Machine, error) { return d.start(ctx, slot, spec) }, nil
}

func (d *Driver) start(ctx context.Context, slot *vmm.Slot, spec vmm.Spec) (vmm.Machine, error) {
	err := slot.Stage(slot.Dir, spec, vmm.KernelFile, vmm.InitramfsFile)
	if err == nil {
		err = stageAdded(slot.Dir, spec)
	}
	if err != nil {
		return nil, err
	}
	cmd := spawn.Command{Path: d.path, Dir: slot.Dir}
	// Sockets that already listen can be dialled without waiting for QEMU.
	closeSockets := func() {
		for _, socket := range cmd.Files {
			_ = socket.Close()
		}
	}
	for _, name := range []string{monitorSocket, serialSocket} {
		socket, err := listen(slot.Dir, name)
		if err != nil {
			closeSockets()
			return nil, err
		}
		cmd.Files = append(cmd.Files, socket)
	}
	// QEMU inherits the pager's mounts after those, and opens each through its descriptor.
	withMounts := cmd
	withMounts.Args = d.arguments(spec, slot.Drives(), slot.Net != nil, func(name string) string {
		if spec.Paged[name] == nil {
			return name
		}
		withMounts.Files = append(withMounts.Files, spec.Paged[name])
		return fmt.Sprint("/proc/self/fd/", 2+len(withMounts.Files))
	})
	err = slot.Spawn(withMounts)
	closeSockets()
	if err != nil {
		return nil, fmt.Errorf("start QEMU: %w", err)
	}

	m, err := attach(ctx, slot)
	if err == nil && spec.Snapshot != "" {
		err = m.load(ctx, d.moveClocks(spec.Asleep))
	}
	if err == nil && !spec.Halted {
		err = m.monitor.call(ctx, "cont", nil, nil)
	}
	if err != nil {
		return nil, slot.Process.Explain(err)
	}
	return m, nil
}

// Adopt implements vmm.Driver.
func (d *Driver) Adopt(ctx context.Context, slot *vmm.Slot) (vmm.Machine, error) {
	m, err := attach(ctx, slot)
	if err == nil {
		err = m.findPastErrors(ctx)
	}
	if err != nil {
		return nil, slot.Process.Explain(err)
	}
	return m, nil
}

func listen(dir, name string) (*os.File, error) {
	// The detour through a descriptor keeps the address short.
	folder, err := os.Open(dir)
	if err != nil {
		return nil, err
	}
	defer folder.Close()
	address := filepath.Join(fmt.Sprintf("/proc/self/fd/%d", folder.Fd()), name)
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: address, Net: "unix"})
	if err != nil {
		return nil, err
	}
	listener.SetUnlinkOnClose(false)
	defer listener.Close()
	return listener.File()
}
