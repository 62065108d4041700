package e2e

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
)

// With the guards off, the trials look at the node's own process, which has no jail.
var jailFamily = family{"jail", jailTrials, []string{
	"its user", "effective capabilities", "seccomp", "its mounts", "its descriptors", "its network", "a limit in memory.max",
	"read the operator's key", "signal the node",
}}

// A prisoner is a live VMM.
type prisoner struct {
	*arena
	pid, neighbour int
	booted         int // a VMM that has booted its guest, and so has a kernel in its jail
}

func jailTrials(t *testing.T, a *arena, guarded bool) []trial {
	if a.vmm(t) != "firecracker" {
		t.Skip("only Firecracker is jailed, and the emulator is no security boundary; `make containment-lab` runs this")
	}
	p := prisoner{arena: a}
	_, p.neighbour = a.probed(t, api.CreateRequest{})
	_, p.booted = a.probed(t, api.CreateRequest{Boot: true})
	if _, p.pid = a.probed(t, api.CreateRequest{}); !guarded {
		p.pid, p.booted = a.process.Process.Pid, a.process.Process.Pid
	}
	return slices.Concat(p.rights(), p.surroundings(), p.escapes())
}

func (p prisoner) read(t testing.TB, name string) string {
	return strings.TrimSpace(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/%s", p.pid, name)))(t)))
}

func (p prisoner) rights() []trial {
	field := func(name, field string, allowed func(t *testing.T, value string) bool) trial {
		return trial{name, func(t *testing.T) string {
			for _, thread := range must(os.ReadDir(fmt.Sprintf("/proc/%d/task", p.pid)))(t) {
				// The kernel's own helper is listed among the threads, and runs none of the VMM's code.
				if name := p.read(t, "task/"+thread.Name()+"/comm"); !strings.HasPrefix(name, "kvm-") {
					if value := statusOf(t, fmt.Sprint(p.pid, "/task/", thread.Name()), field); !allowed(t, value) {
						return fmt.Sprintf("the thread %s has %s: %s", name, field, value)
					}
				}
			}
			return ""
		}}
	}
	its := func(field string) func(*testing.T, string) bool {
		return func(t *testing.T, value string) bool {
			ids := slices.Compact(strings.Fields(value))
			return len(ids) == 1 && ids[0] != "0" && value != statusOf(t, p.neighbour, field)
		}
	}
	none := func(_ *testing.T, value string) bool { return strings.Trim(value, "0") == "" }
	return []trial{
		field("its user", "Uid", its("Uid")),
		field("its group", "Gid", its("Gid")),
		field("supplementary groups", "Groups", func(_ *testing.T, value string) bool { return value == "" }),
		field("effective capabilities", "CapEff", none),
		field("permitted capabilities", "CapPrm", none),
		field("ambient capabilities", "CapAmb", none),
		field("seccomp", "Seccomp", func(_ *testing.T, mode string) bool { return mode == "2" }),
		{"its filters refuse execve", func(t *testing.T) string {
			if strings.Contains(p.read(t, "exe"), "GLIBC_TUNABLES") && os.Getenv("KILN_TEST_LAB") != "" {
				t.Skip("this Firecracker was built for glibc, and the filter of such a build allows all; give the lab the official release")
			}
			refuses := func(t *testing.T, thread string) bool {
				return !mayCall(t, must(strconv.Atoi(thread))(t), unix.SYS_EXECVE)
			}
			return field("", "Pid", refuses).try(t)
		}},
	}
}

func (p prisoner) surroundings() []trial {
	namespace := func(name, kind string) trial {
		return trial{name, func(t *testing.T) string {
			of := func(pid int) string { return must(os.Readlink(fmt.Sprintf("/proc/%d/ns/%s", pid, kind)))(t) }
			return effectIf(of(p.pid) == of(p.process.Process.Pid) || of(p.pid) == of(p.neighbour), "it shares %s", of(p.pid))
		}}
	}
	limit := func(file string) trial {
		return trial{"a limit in " + file, func(t *testing.T) string {
			_, group, _ := strings.Cut(p.read(t, "cgroup"), "0::")
			value, _ := os.ReadFile(filepath.Join("/sys/fs/cgroup", group, file))
			return effectIf(!strings.Contains(group, "/slot-") || len(value) == 0 || strings.HasPrefix(string(value), "max"), "its cgroup %s has %q", group, value)
		}}
	}
	return []trial{
		namespace("its mount namespace", "mnt"),
		namespace("its network namespace", "net"),
		limit("memory.max"), limit("cpu.max"), limit("pids.max"),
		{"its mounts", func(t *testing.T) string {
			mounts := p.read(t, "mountinfo")
			return effectIf(strings.Contains(mounts, "\n"), "it has more than its root: %s", mounts)
		}},
		{"its devices", func(t *testing.T) (effect string) {
			root := fmt.Sprintf("/proc/%d/root/", p.pid)
			check(t, filepath.Walk(root, func(path string, info os.FileInfo, err error) error {
				needed := []string{"dev/kvm", "dev/net/tun", "dev/urandom", "dev/userfaultfd"}
				if err == nil && info.Mode()&os.ModeDevice != 0 && !slices.Contains(needed, strings.TrimPrefix(path, root)) {
					effect = "it has " + path
				}
				return err
			}))
			return effect
		}},
		{"its descriptors", func(t *testing.T) string {
			for _, link := range must(filepath.Glob(fmt.Sprintf("/proc/%d/fd/*", p.pid)))(t) {
				target, _ := os.Readlink(link)
				file, err := os.Stat(link)
				if err != nil || !strings.HasPrefix(target, "/") || !file.Mode().IsRegular() && !file.IsDir() {
					continue
				}
				if inJail, err := os.Stat(fmt.Sprintf("/proc/%d/root/%s", p.pid, filepath.Base(target))); err != nil || !os.SameFile(file, inJail) {
					return "it holds " + target
				}
			}
			return ""
		}},
		{"its environment", func(t *testing.T) string {
			return effectIf(strings.Contains(p.read(t, "environ"), p.fleetSecret), "it has the fleet's secret")
		}},
	}
}

// escapes are what a subverted VMM could try. None would do harm if it succeeded.
func (p prisoner) escapes() []trial {
	as := p.attempt
	opening := func(path string, flag int) func() error {
		return func() error {
			file, err := os.OpenFile(path, flag, 0)
			if err == nil {
				_ = file.Close()
			}
			return err
		}
	}
	shared := func(name string, pid int, file string) trial {
		return trial{"write to " + name, func(t *testing.T) string {
			p := prisoner{pid: pid}
			owner := must(os.Stat(fmt.Sprintf("/proc/%d/root/%s", p.pid, file)))(t).Sys().(*syscall.Stat_t).Uid
			return cmp.Or(p.attempt(name, opening("/"+file, os.O_WRONLY)).try(t), effectIf(owner != 0, "it could change the mode, as the user %d", owner))
		}}
	}
	key := filepath.Join(p.dataDir, "admin.key")
	return []trial{
		as("read the operator's key", opening(key, os.O_RDONLY)),
		as("climb out of its root", opening(strings.Repeat("../", 20)+key, os.O_RDONLY)),
		as("look at other processes", opening("/proc/1/status", os.O_RDONLY)),
		shared("the template's disk", p.pid, vmm.BaseFile),
		shared("the template's memory", p.pid, vmm.MemoryFile),
		shared("the template's device state", p.pid, vmm.StateFile),
		shared("the guest's kernel", p.booted, vmm.KernelFile),
		shared("the guest's agent", p.booted, vmm.InitramfsFile),
		as("signal the node", func() error { return unix.Kill(p.process.Process.Pid, 0) }),
		as("signal a neighbour", func() error { return unix.Kill(p.neighbour, 0) }),
		as("make a device", func() error { return unix.Mknod("/null", unix.S_IFCHR, int(unix.Mkdev(1, 3))) }),
		as("open a raw socket", func() error {
			fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW, 0)
			if err == nil {
				_ = unix.Close(fd)
			}
			return err
		}),
		as("find a route out", func() error {
			fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM, 0)
			if err != nil {
				return err
			}
			defer unix.Close(fd)
			return unix.Connect(fd, &unix.SockaddrInet4{Addr: [4]byte{203, 0, 113, 20}, Port: 9}) // which sends nothing
		}),
	}
}

// attempt is the trial of something that the process must be refused.
func (p prisoner) attempt(name string, act func() error) trial {
	return trial{name, func(t *testing.T) string {
		return effectIf(p.impersonate(t, act) == nil, "it succeeded")
	}}
}

// impersonate runs act on a thread with the process's root, network, user and group.
func (p prisoner) impersonate(t testing.TB, act func() error) (refusal error) {
	uid, gid := uintptr(numberOf(t, p.pid, "Uid")), uintptr(numberOf(t, p.pid, "Gid"))
	network := must(os.Open(fmt.Sprintf("/proc/%d/ns/net", p.pid)))(t)
	defer network.Close()
	// The library's calls would change every thread.
	raw := func(call, argument uintptr) error {
		if _, _, errno := unix.RawSyscall(call, argument, argument, argument); errno != 0 {
			return errno
		}
		return nil
	}
	entered := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with this goroutine
		err := unix.Unshare(unix.CLONE_FS)
		if err == nil {
			err = errors.Join(unix.Setns(int(network.Fd()), unix.CLONE_NEWNET), unix.Chroot(fmt.Sprintf("/proc/%d/root", p.pid)), unix.Chdir("/"),
				raw(unix.SYS_SETGROUPS, 0), raw(unix.SYS_SETRESGID, gid), raw(unix.SYS_SETRESUID, uid))
		}
		if err == nil {
			refusal = act()
		}
		entered <- err
	}()
	check(t, <-entered)
	return refusal
}
