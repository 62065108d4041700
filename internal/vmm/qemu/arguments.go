package qemu

import (
	"fmt"
	"slices"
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
func (d *Driver) arguments(spec vmm.Spec, loaded []vmm.Drive, taps bool, path func(name string) string) []string {
	memory, memoryArgs := memoryArguments(spec, path(vmm.MemoryFile))
	args := append(memory,
		"-accel", "tcg,tb-size=128",
		"-cpu", "max,la57=off", // five-level paging only slows the emulator
		"-smp", strconv.Itoa(spec.AllCPUs()),
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot", "-S",
		"-sandbox", "on,obsolete=deny,elevateprivileges=deny,spawn=deny",
		"-chardev", "socket,id=monitor,fd=3,server=on,wait=off",
		"-mon", "chardev=monitor,mode=control",
		// A socket with nobody connected drops output; a full pipe would stall the guest.
		"-chardev", "socket,id=serial,fd=4,server=on,wait=off",
		"-serial", "chardev:serial",
		"-kernel", vmm.KernelFile,
		"-initrd", vmm.InitramfsFile,
		// Calibrating the TSC against an emulated timer hangs on a busy host, and takes seconds for each CPU that is added.
		"-append", fmt.Sprintf("%s%s reboot=t tsc=reliable tsc_early_khz=%d lpj=%d no_timer_check mitigations=off", spec.BootArgs(), memoryArgs, d.tscKHz, d.tscKHz*10),
		"-global", "virtio-mmio.force-legacy=false",
	)
	for _, drive := range spec.Drives() {
		file := ""
		if slices.Contains(loaded, drive) {
			file = path(drive.File)
		}
		args = append(args, driveArguments(drive, file, spec.DiskLimit)...)
	}
	args = append(args, "-device", "virtio-rng-device")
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
