package qemu

import (
	"fmt"
	"strconv"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/internal/vmm"
)

// arguments describes the machine. A restore must describe the very machine that
// was saved, so a change here is a change of snapshot format.
//
// There is no balloon: with a private mapping, QEMU punches the pages that a
// guest reports free out of the file that all clones share.
func (d *Driver) arguments(spec vmm.Spec, taps bool, path func(name string) string) []string {
	// A booted guest writes through to its memory file, which a capture then
	// copies. A restored one maps its snapshot's file privately.
	share := "on"
	if spec.Snapshot != "" {
		share = "off"
	}
	// A throttle is no part of the saved state, so a restore is told of it anew.
	throttle := fmt.Sprintf(",throttling.bps-total=%d,throttling.iops-total=%d", spec.DiskLimit.BytesPerSecond, spec.DiskLimit.OpsPerSecond)
	args := []string{
		"-machine", "microvm,acpi=on,rtc=on,memory-backend=ram",
		"-accel", "tcg,tb-size=128",
		"-cpu", "max,la57=off", // five-level paging only slows the emulator
		"-smp", strconv.Itoa(spec.CPUs),
		"-m", fmt.Sprintf("%dM", spec.Memory>>20),
		"-object", fmt.Sprintf("memory-backend-file,id=ram,size=%d,mem-path=%s,share=%s", spec.Memory, path(vmm.MemoryFile), share),
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-S",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny",
		"-chardev", "socket,id=monitor,fd=3,server=on,wait=off",
		"-mon", "chardev=monitor,mode=control",
		// A socket with nobody connected drops output; a full pipe would stall the guest.
		"-chardev", "socket,id=serial,fd=4,server=on,wait=off",
		"-serial", "chardev:serial",
		"-kernel", vmm.KernelFile,
		"-initrd", vmm.InitramfsFile,
		// Calibrating the TSC against an emulated timer hangs on a busy host.
		"-append", fmt.Sprintf("%s reboot=t tsc=reliable tsc_early_khz=%d no_timer_check mitigations=off", vmm.BootArgs, d.tscKHz),
		"-global", "virtio-mmio.force-legacy=false",
		"-drive", "id=base,if=none,format=raw,file.locking=off,readonly=on,werror=report,file=" + path(vmm.BaseFile) + throttle,
		"-device", "virtio-blk-device,drive=base",
		"-drive", "id=disk,if=none,format=raw,file.locking=off,werror=enospc,file=" + path(vmm.DiskFile) + throttle,
		"-device", "virtio-blk-device,drive=disk",
		"-device", "virtio-rng-device",
	}
	forward := fmt.Sprintf(",hostfwd=tcp:127.0.0.1:0-%s:%d", protocol.ControlLink.GuestIP, protocol.Port)
	args = append(args, nic(network.ControlTap, protocol.ControlLink, taps, forward)...)
	args = append(args, nic(network.WorkloadTap, protocol.WorkloadLink, taps, "")...)
	if spec.Snapshot != "" {
		args = append(args, "-incoming", "defer")
	}
	return args
}

func nic(name string, link protocol.Link, tap bool, userOptions string) []string {
	backend := fmt.Sprintf("tap,id=%s,ifname=%[1]s,script=no,downscript=no", name)
	if !tap {
		backend = fmt.Sprintf("user,id=%s,restrict=on,ipv6=off,net=%s/%d,host=%[2]s%[4]s", name, link.HostIP, protocol.PrefixLength, userOptions)
	}
	return []string{"-netdev", backend, "-device", fmt.Sprintf("virtio-net-device,netdev=%s,mac=%s", name, link.GuestMAC)}
}
