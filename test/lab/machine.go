package main

import (
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/sparse"
)

// cpuModel is the lab's processor. The emulator has AMD's SVM and nested
// paging, but not Intel's VMX. A named model has the topology leaves that
// Firecracker reads and, unlike "max", no fifth level of page tables to walk.
// check=off silences warnings about the features that the emulator lacks.
const cpuModel = "EPYC,+svm,+npt,check=off"

var kernelArgs = []string{
	// TERM keeps systemd's escape sequences out of the console's tail.
	"console=ttyS0", "quiet", "TERM=dumb",
	// With QEMU's -no-reboot, a kernel fault ends the run at once.
	"panic=-1", "oops=panic",
	// The emulator does not speculate, and the defences slow every VM exit.
	"mitigations=off",
	// On a busy machine the lab loses its processors for long spells. These
	// checks would take that for a broken clock or a lockup.
	"tsc=reliable", "no_timer_check", "nowatchdog", "rcupdate.rcu_cpu_stall_suppress=1",
	// Debian's hardening and self-tests, which cost emulated time for nothing.
	"init_on_alloc=0", "randomize_kstack_offset=off", "audit=0", "cryptomgr.notests", "lsm=capability",
	// Polling in an idle guest's stead burns the time that its VMM needs.
	"kvm.halt_poll_ns=0",
	// Otherwise creating a VM starts a thread, which waits for a cgroup lock.
	"kvm.nx_huge_pages=never",
}

// A machine is a running QEMU. Each file is our end of one of its streams.
type machine struct {
	qemu                           *exec.Cmd
	console, stdout, stderr, pulse *os.File
}

// boot starts the lab. The caller must call watch, which ends it.
func boot(ctx context.Context, image string, j *job) (_ *machine, err error) {
	khz, err := tscKHz()
	if err != nil {
		return nil, err
	}
	// Scratch files lie beside the image because /tmp is often in memory.
	scratch := filepath.Dir(image)
	// The image's QEMU runs on the image's loader and libraries.
	libraries := qemuPrefix + "/lib/x86_64-linux-gnu"
	cmd := exec.Command(libraries+"/ld-linux-x86-64.so.2", "--library-path", libraries,
		qemuPrefix+"/bin/qemu-system-x86_64", "-L", qemuPrefix+"/share/qemu", "-L", qemuPrefix+"/share/seabios",
		"-nodefaults", "-no-user-config", "-display", "none", "-no-reboot",
		// Each device left out is one less for the firmware and kernel to probe.
		"-machine", "q35,sata=off,smbus=off,smm=off,vmport=off,i8042=off",
		"-accel", "tcg", "-cpu", cpuModel,
		"-smp", strconv.Itoa(j.cpus), "-m", fmt.Sprintf("%dM", j.memory>>20),
		"-kernel", kernelFile, "-initrd", initrdFile,
		// Calibrating the TSC against an emulated timer hangs at random under load.
		"-append", fmt.Sprintf("%s tsc_early_khz=%d", strings.Join(kernelArgs, " "), khz),
		// snapshot=on sends writes to a nameless overlay in TMPDIR.
		"-drive", "if=virtio,format=raw,snapshot=on,file="+rootFile,
		"-device", "virtio-serial-pci",
	)
	cmd.Args = append(cmd.Args, networkArgs(j.loopback)...)
	cmd.Dir = image
	cmd.Env = append(os.Environ(), "TMPDIR="+scratch, "QEMU_MODULE_DIR="+libraries+"/qemu")
	// In a group of its own QEMU misses Ctrl-C, which would look like a crash.
	cmd.SysProcAttr = &syscall.SysProcAttr{Setpgid: true, Pdeathsig: syscall.SIGKILL}
	m := &machine{qemu: cmd}
	defer func() {
		for _, f := range cmd.ExtraFiles {
			f.Close()
		}
		if err != nil {
			m.closeStreams()
		}
	}()

	// image/init knows the disks by their order.
	if err := m.addDisk(scratch, func(f *os.File) error { return writeDataDisk(ctx, f) }); err != nil {
		return nil, fmt.Errorf("make /data: %w", err)
	}
	if err := m.addDisk(scratch, func(f *os.File) error { return writeJobDisk(f, j) }); err != nil {
		return nil, fmt.Errorf("pack the lab's files: %w", err)
	}
	if m.console, err = m.addStream("console", "isa-serial"); err != nil {
		return nil, err
	}
	// QEMU's own complaints join the console.
	cmd.Stderr = cmd.ExtraFiles[len(cmd.ExtraFiles)-1]
	// A serial line costs an emulated port write for each byte; virtio does not.
	// image/relay knows the ports by their numbers.
	if m.stdout, err = m.addStream("stdout", "virtserialport,nr=1"); err != nil {
		return nil, err
	}
	if m.stderr, err = m.addStream("stderr", "virtserialport,nr=2"); err != nil {
		return nil, err
	}
	if m.pulse, err = m.addStream("pulse", "virtserialport,nr=3"); err != nil {
		return nil, err
	}
	return m, cmd.Start()
}

// inherit hands f over to QEMU, and returns its descriptor there.
func (m *machine) inherit(f *os.File) int {
	m.qemu.ExtraFiles = append(m.qemu.ExtraFiles, f)
	return 2 + len(m.qemu.ExtraFiles)
}

func (m *machine) addDisk(dir string, write func(*os.File) error) error {
	f, err := sparse.Scratch(dir)
	if err != nil {
		return err
	}
	// cache=unsafe ignores flushes: the disk does not outlive the run.
	m.qemu.Args = append(m.qemu.Args, "-drive",
		fmt.Sprintf("if=virtio,format=raw,cache=unsafe,discard=unmap,file=/proc/self/fd/%d", m.inherit(f)))
	return write(f)
}

func (m *machine) addStream(id, device string) (*os.File, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, fmt.Errorf("make the %s stream: %w", id, err)
	}
	fd := m.inherit(os.NewFile(uintptr(pair[1]), id))
	m.qemu.Args = append(m.qemu.Args,
		"-chardev", fmt.Sprintf("socket,id=%s,fd=%d", id, fd), "-device", device+",chardev="+id)
	// Only a non-blocking file's Close interrupts a Read.
	err = unix.SetNonblock(pair[0], true)
	return os.NewFile(uintptr(pair[0]), id), err
}

func (m *machine) closeStreams() {
	for _, f := range []*os.File{m.console, m.stdout, m.stderr, m.pulse} {
		f.Close()
	}
}

// tscKHz returns the rate of this machine's time-stamp counter, which the
// emulator passes through. On x86, Linux derives BogoMIPS from that rate,
// whereas "cpu MHz" follows the processor's changing speed.
func tscKHz() (int, error) {
	info, err := os.ReadFile("/proc/cpuinfo")
	if err != nil {
		return 0, err
	}
	match := regexp.MustCompile(`(?m)^bogomips\s*: ([0-9.]+)$`).FindSubmatch(info)
	if match == nil {
		return 0, errors.New("find the TSC's rate: /proc/cpuinfo has no bogomips")
	}
	bogomips, err := strconv.ParseFloat(string(match[1]), 64)
	return int(bogomips * 1000 / 2), err
}
