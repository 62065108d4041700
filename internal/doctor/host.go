package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/network"
)

// A host holds the facts that decide which VMM can run. A nil error means usable.
type host struct {
	root       bool
	kvm        error
	namespaces error
}

// probeHost is a variable so that tests can stand on another host.
var probeHost = func() host {
	return host{root: os.Geteuid() == 0, kvm: hostinfo.UsableKVM(), namespaces: probeNamespaces()}
}

func (h host) suitsFirecracker() bool { return h.root && h.kvm == nil && h.namespaces == nil }

func probeNamespaces() error {
	cmd := exec.Command("/bin/sh", "-c", ":")
	cmd.SysProcAttr = &syscall.SysProcAttr{Cloneflags: unix.CLONE_NEWNET | unix.CLONE_NEWNS}
	if err := cmd.Run(); errors.Is(err, fs.ErrPermission) {
		return errors.New("this process may not make namespaces")
	} else if err != nil {
		return fmt.Errorf("cannot make namespaces: %w", err)
	}
	return network.Probe()
}

const emulated = "guests run in QEMU's emulator, which is slow and is no security boundary"

func checkArchitecture(arch string) Finding {
	if arch != "amd64" {
		return fail(arch, "no guest can run; the client commands work", "use an x86-64 host")
	}
	return ok("x86-64")
}

func (h host) checkKVM() Finding {
	if h.kvm != nil {
		return warn(h.kvm.Error(), emulated, "use a bare-metal server with virtualization on, and let the node open /dev/kvm")
	}
	return ok("usable")
}

func (h host) checkRoot() Finding {
	if !h.root {
		return warn("not root", "the jailer cannot run, so "+emulated, "run the node as root")
	}
	return ok("root")
}

func (h host) checkNamespaces() Finding {
	if h.namespaces != nil {
		return warn(h.namespaces.Error(), "sandboxes get no network of their own, hence no egress, and Firecracker cannot run",
			"run as root; in a container, grant CAP_SYS_ADMIN, CAP_NET_ADMIN and /dev/net/tun; use a kernel with nf_tables and nft_tproxy")
	}
	return ok("network namespaces, taps and tproxy are available")
}

// setting returns a file of /proc or /sys, or "" if this kernel has none.
func setting(sys fs.FS, name string) string {
	data, _ := fs.ReadFile(sys, name)
	return strings.TrimSpace(string(data))
}

// cgroupOptions returns the mount options of /sys/fs/cgroup, if it is version 2.
func cgroupOptions(sys fs.FS) (options []string, v2 bool) {
	for line := range strings.Lines(setting(sys, "proc/self/mounts")) {
		if f := strings.Fields(line); len(f) > 3 && f[1] == "/sys/fs/cgroup" {
			options, v2 = strings.Split(f[3], ","), f[2] == "cgroup2"
		}
	}
	return options, v2
}

func checkCgroup(sys fs.FS) Finding {
	const cost = "the host cannot cap each VM's memory, CPU and processes"
	options, v2 := cgroupOptions(sys)
	if !v2 {
		return warn("/sys/fs/cgroup is not cgroup v2", cost, "boot with systemd.unified_cgroup_hierarchy=1")
	}
	if slices.Contains(options, "ro") {
		return warn("/sys/fs/cgroup is read-only", cost, "run the node outside a container, or give it a writable cgroup")
	}
	controllers := strings.Fields(setting(sys, "sys/fs/cgroup/cgroup.controllers"))
	for _, name := range []string{"cpu", "memory", "pids"} {
		if !slices.Contains(controllers, name) {
			return warn("cgroup v2 lacks the "+name+" controller", cost, "remove cgroup_disable from the kernel's command line, or delegate the controller")
		}
	}
	return ok("v2, with cpu, memory and pids")
}

func checkFavorDynMods(sys fs.FS) Finding {
	options, v2 := cgroupOptions(sys)
	switch {
	case !v2:
		return ok("does not apply without cgroup v2")
	case slices.Contains(options, "favordynmods"):
		return ok("on")
	}
	// A remount resets the options that it does not name.
	return warn("off", "each VM's start can wait on a kernel lock as it joins its cgroup",
		"mount -o remount,"+strings.Join(options, ",")+",favordynmods /sys/fs/cgroup")
}

func checkSwap(sys fs.FS) Finding {
	if _, areas, _ := strings.Cut(setting(sys, "proc/swaps"), "\n"); areas != "" {
		return warn("on", "guests' memory can be written to disk and stay there", "swapoff -a, and remove swap from /etc/fstab")
	}
	return ok("off")
}

func checkKSM(sys fs.FS) Finding {
	if setting(sys, "sys/kernel/mm/ksm/run") == "1" {
		return warn("on", "merged pages let one tenant probe what another has in memory", "echo 2 > /sys/kernel/mm/ksm/run")
	}
	return ok("off")
}

func checkSMT(sys fs.FS) Finding {
	if setting(sys, "sys/devices/system/cpu/smt/active") == "1" {
		return warn("on", "tenants that share a core are open to each other's side channels",
			"if tenants distrust each other, boot with nosmt")
	}
	return ok("off")
}
