// Package microvm runs one guest from start to end, on either VMM: it joins a
// slot, a machine and the guest agent, and holds the one path by which guests
// are started and the one by which they are captured.
package microvm

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"sync/atomic"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/cpu"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/internal/uptime"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
	"github.com/kilnvm/kiln/internal/vmm/qemu"
)

// Auto asks for Firecracker where it can run, and QEMU elsewhere.
const Auto = "auto"

// ErrFirecracker means that Firecracker was asked for by name, and cannot run here.
var ErrFirecracker = errors.New("cannot use Firecracker")

var errEarlier = errors.New("cannot use one of earlier_firecrackers")

// HostConfig chooses and places the VMM.
type HostConfig struct {
	VMM         string   // Auto, firecracker.Name or qemu.Name
	Firecracker string   // its path; empty means to look for it
	Earlier     []string // the paths of earlier releases of it, for their snapshots
	CPUTemplate string   // for Firecracker: a static template's name, or a custom one's file
	Dir         string   // gets the folders slots, pager and vmm
	FirstUID    int      // of the jailed VMMs
}

// A Host starts guests.
type Host struct {
	// Driver boots guests, and restores the snapshots that fit it.
	Driver vmm.Driver
	// Releases is nil unless that is Firecracker.
	Releases *firecracker.Releases
	Slots    *vmm.Slots
	// Pager is nil on a host that can start guests only from whole files.
	Pager Pager
	// Acceleration is "kvm", "nested-kvm" or "emulator".
	Acceleration string
	// BootID changes whenever the host starts.
	BootID string
	// Warnings say what this host lacks, and what that costs.
	Warnings []string
	// Reflink says that a copy of a disk takes no room until one of the two is written.
	Reflink bool
	// DiskLimit is that of a guest that boots. A snapshot passes its own on, so a
	// template that was baked with the usual limit restores with no more to do.
	DiskLimit vmm.DiskLimit

	// Traffic tells work that is done ahead of need when to go on.
	Traffic *Traffic

	spares  *spares
	builds  builds
	noPager atomic.Pointer[error]
	// restorable has only the CPU, which does not change.
	restorable api.Restorable
	kernels    atomic.Pointer[[]string]
}

// NewHost returns a host that lacks its Driver and Slots.
func NewHost(cpus int) *Host {
	return &Host{Traffic: newTraffic(cpus), builds: builds{vms: map[*VM]string{}}, spares: newSpares(cpus)}
}

// OpenHost finds out what the host can do.
func OpenHost(config HostConfig) (*Host, error) {
	h := NewHost(runtime.NumCPU())
	h.Traffic.Saturated = hostinfo.Saturated
	h.BootID = uptime.BootID()
	noNamespaces := network.Probe()
	slots := vmm.SlotsConfig{Dir: filepath.Join(config.Dir, "slots"), Namespaces: noNamespaces == nil}

	var err error
	switch config.VMM {
	case firecracker.Name, Auto:
		if err = h.openFirecracker(config, noNamespaces); err == nil {
			slots.FirstUID = config.FirstUID
			if h.Acceleration = "kvm"; hostinfo.Virtual() {
				h.Acceleration = "nested-kvm"
			}
			break
		}
		if errors.Is(err, firecracker.ErrCPUTemplate) || errors.Is(err, errEarlier) {
			return nil, err
		}
		if config.VMM == firecracker.Name {
			return nil, fmt.Errorf("%w: %w", ErrFirecracker, err)
		}
		h.Warnings = append(h.Warnings, fmt.Sprintf("Firecracker cannot be used: %v", err))
		fallthrough
	case qemu.Name:
		if h.Driver, err = qemu.New(slots.Namespaces); err != nil {
			return nil, err
		}
		h.Acceleration = "emulator"
		h.Warnings = append(h.Warnings, "guests run in QEMU's emulator, which is slow and no security boundary")
	default:
		return nil, fmt.Errorf("there is no VMM %q; choose auto, firecracker or qemu", config.VMM)
	}

	if h.Slots, err = vmm.OpenSlots(slots); err != nil {
		return nil, err
	}
	h.Reflink = clone.Probe(slots.Dir) == nil
	if noNamespaces != nil {
		h.Warnings = append(h.Warnings, fmt.Sprintf("guests are on QEMU's user networking, which allows no egress (%v)", noNamespaces))
	}
	h.openPager(config)
	if h.Slots.NoCgroup != nil {
		h.Warnings = append(h.Warnings, fmt.Sprintf("VMMs have no CPU or memory limits of their own (%v)", h.Slots.NoCgroup))
	}
	return h, nil
}

func (h *Host) openFirecracker(config HostConfig, noNamespaces error) error {
	if err := hostinfo.UsableKVM(); err != nil {
		return err
	}
	if os.Geteuid() != 0 {
		return errors.New("its jailer needs root")
	}
	if noNamespaces != nil {
		return noNamespaces
	}
	binary, err := hostinfo.FindFirecracker(config.Firecracker)
	if err != nil {
		return err
	}
	if err := firecracker.ForgoHugePages(); err != nil {
		return err
	}
	host, err := cpu.ThisHost()
	if err != nil {
		return err
	}
	if h.Releases, err = firecracker.Open(filepath.Join(config.Dir, "vmm"), binary, host, config.CPUTemplate); err != nil {
		return err
	}
	for _, path := range config.Earlier {
		if binary, err = hostinfo.FindFirecracker(path); err == nil {
			err = h.Releases.Add(binary)
		}
		if err != nil {
			return fmt.Errorf("%w: %w", errEarlier, err)
		}
	}
	h.Driver = h.Releases.Current
	h.restorable = api.Restorable{CPU: hostinfo.CPUModel(), CPUFeatures: host.String()}
	return nil
}

// ErrNotNow marks a healthy guest that this host cannot take charge of, for a reason of its own.
var ErrNotNow = errors.New("the guest is whole, and waits for the node's next start")

// Adopt takes charge of a guest that an earlier node started on a platform and
// left in a slot. That node may have died in mid-capture, so Resume must follow.
func (h *Host) Adopt(ctx context.Context, slot *vmm.Slot, platform vmm.Platform, shape vmm.Shape, identity Identity) (*VM, error) {
	if ours := h.Driver.Platform(); platform.VMM != ours.VMM || platform.Network != ours.Network {
		return nil, fmt.Errorf("%w: it runs on %s with %s networking, and this node on %s with %s networking; start the node as it was, and pause or delete its sandboxes first",
			ErrNotNow, platform.VMM, platform.Network, ours.VMM, ours.Network)
	}
	if m, asleep := h.readMark(slot); asleep {
		return h.adoptSleeper(slot, m, platform, shape, identity)
	}
	slot.FollowPager()
	adopt := h.adoptMachine
	if slot.Fetching() {
		adopt = h.adoptLater
	}
	machine, err := adopt(ctx, slot)
	if err != nil {
		return nil, err
	}
	// An earlier release allowed less, and a node that died in a capture more. Either is better
	// than the loss of the VM.
	_ = slot.Limit(shape, h.Driver.Overhead())
	slot.CountPlace(shape)
	return h.newVM(slot, newControls(machine), platform, shape, identity), nil
}
