package microvm

import (
	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
)

// MismatchError names the ways in which a snapshot does not fit this host.
type MismatchError string

func (e MismatchError) Error() string { return "the snapshot's memory needs " + string(e) }

// Restorable says what the host restores beside the snapshots of its own platform.
func (h *Host) Restorable() (also api.Restorable) {
	if h.Releases == nil {
		return also
	}
	also = h.restorable
	if kernels := h.kernels.Load(); kernels != nil {
		also.HostKernels = *kernels
	}
	for _, driver := range h.Releases.Others() {
		also.Formats = append(also.Formats, driver.Platform().Format)
	}
	return also
}

// AcceptKernels names the earlier series of host kernel whose snapshots are known to restore here.
func (h *Host) AcceptKernels(series []string) { h.kernels.Store(&series) }

// DriverFor returns the driver that can restore a snapshot made on a platform.
func (h *Host) DriverFor(platform vmm.Platform) (vmm.Driver, error) {
	own := h.Driver.Platform()
	if platform == own {
		return h.Driver, nil
	}
	if mismatch := platform.Unrestorable(own, h.Restorable()); mismatch != "" {
		return nil, MismatchError(mismatch)
	}
	if platform.Format == own.Format {
		return h.Driver, nil
	}
	return h.Releases.For(platform.Format), nil
}

// restoredPlatform is that of a guest which a driver has restored. It keeps the CPU that it booted with.
func restoredPlatform(driver vmm.Driver, saved vmm.Platform) vmm.Platform {
	now := driver.Platform()
	saved.Version, saved.HostKernel = now.Version, now.HostKernel
	return saved
}
