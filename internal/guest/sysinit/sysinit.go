// Package sysinit is the part of the agent that only PID 1 of a guest may run:
// it turns a bare kernel into a system, and renews that system's clock,
// randomness and identity after a restore.
package sysinit

import (
	"context"
	"errors"
	"fmt"
	"log"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/cgroup"
	"github.com/kilnvm/kiln/internal/guest/protocol"
)

const (
	// devicePatience is how long a disk or a network interface may take to appear at the boot.
	devicePatience = 10 * time.Second
	// changePatience is how long the kernel may take to notice added memory or a disk's new size. It may
	// first have to wait for its own pages from a slow store. The node waits a little longer.
	changePatience = 100 * time.Second
)

// A System is a booted guest. Wake's steps may not be called concurrently, nor those of a resize.
type System struct {
	// Listener is on the control link, in a network namespace of its own.
	Listener net.Listener
	Workload *cgroup.Workload
	// OutputMemory is the part of the agent's reserve that output may fill.
	OutputMemory int

	// Descriptors that stay open, out of the workload's reach and off Wake's bill.
	disk, random, bootIDFile int

	// controlNamespace has the control link.
	controlNamespace *os.File

	bootMemory  MemoryInfo
	added       int64 // as far as the workload's limits go
	takesMemory bool

	hostname, bootID string
	// trusted is the CA that is fully installed.
	trusted string
	// noSockets means that the workload is frozen and has no TCP socket.
	noSockets bool
	// goAhead is a pipe to PID 1 while that waits to become systemd.
	goAhead *os.File
}

// Boot assembles the root file system, enters it, and sets up the rest. If PID 1 is to be
// systemd, Boot returns in a child of it.
func Boot() (s *System, err error) {
	// Some steps change the namespaces of the thread that they run on.
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()

	if os.Getpid() == 1 {
		s, err = assemble()
	} else if s, err = inherit(); err == nil {
		s.bootMemory, err = bootMemory()
	}
	if err != nil {
		return nil, err
	}
	p := planFor(s.bootMemory)
	s.OutputMemory, s.takesMemory = int(p.outputLogs), takesMemory()
	if s.random, err = unix.Open("/dev/urandom", unix.O_WRONLY|unix.O_CLOEXEC, 0); err != nil {
		return nil, fmt.Errorf("open /dev/urandom: %w", err)
	}
	if err := setLimits(p); err != nil {
		return nil, err
	}
	if s.Workload, err = cgroup.Mount("/sys/fs/cgroup", p.workload); err != nil {
		return nil, fmt.Errorf("confine the workload: %w", err)
	}
	if err := s.setUpNetwork(); err != nil {
		return nil, fmt.Errorf("set up the network: %w", err)
	}
	return s, nil
}

// assemble is the part of a boot that only PID 1 can do.
func assemble() (s *System, err error) {
	// These mounts stay behind, covered by the new root. That matters for /proc:
	// a user namespace may mount its own only while one with nothing mounted
	// over its files exists, and the workload's has the boot id over one.
	if err := mountAll(kernelMounts); err != nil {
		return nil, err
	}
	if err := loadModules(); err != nil {
		return nil, err
	}
	s = &System{}
	if s.bootMemory, err = bootMemory(); err != nil {
		return nil, err
	}
	p := planFor(s.bootMemory)
	_, unwanted := os.Stat(protocol.SystemdWanted)
	if unwanted == nil {
		p.run = max(p.run, 32<<20) // systemd reloads its units only with 16 MiB free
	}
	if s.bootIDFile, err = unix.Open("/boot_id", unix.O_RDWR|unix.O_CREAT|unix.O_CLOEXEC, 0o444); err != nil {
		return nil, fmt.Errorf("create the boot id: %w", err)
	}
	if s.disk, err = enterRoot(); err != nil {
		return nil, err
	}
	if err := s.populateRoot(p); err != nil {
		return nil, err
	}
	if systemd := findSystemd(); unwanted == nil && systemd != "" {
		return nil, s.becomeSystemd(systemd)
	}
	return s, nil
}

// Fatal says on the console why the guest cannot go on, and reboots it, which
// ends the VMM.
func Fatal(err error) {
	fmt.Fprintf(os.Stderr, "\n%s%s\n", protocol.FatalPrefix, strings.ReplaceAll(err.Error(), "\n", "; "))
	_ = unix.IoctlSetInt(unix.Stderr, unix.TCSBRK, 1) // tcdrain
	_ = unix.Reboot(unix.LINUX_REBOOT_CMD_RESTART)
	os.Exit(1)
}

// warn logs the failure of a step that the guest can do without.
func warn(err error) {
	if err != nil {
		log.Print(err)
	}
}

// forSharing finds the modules of shared volumes, which would take a sixth of the smallest workload's memory.
var forSharing = regexp.MustCompile(`nfs|rpc|lockd|grace|netfs`)

func loadModules() error {
	modules, err := os.ReadDir(protocol.ModulesDir)
	if errors.Is(err, os.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	memory, err := Memory()
	if err != nil {
		return err
	}
	for _, module := range modules {
		if memory.Total <= 128<<20 && forSharing.MatchString(module.Name()) {
			continue
		}
		f, err := os.Open(filepath.Join(protocol.ModulesDir, module.Name()))
		if err != nil {
			return err
		}
		err = unix.FinitModule(int(f.Fd()), "", 0)
		f.Close()
		// ENODEV is a driver for hardware that this guest lacks.
		if err != nil && !errors.Is(err, unix.EEXIST) && !errors.Is(err, unix.ENODEV) {
			return fmt.Errorf("load kernel module %s: %w", module.Name(), err)
		}
	}
	return os.RemoveAll(protocol.ModulesDir) // the initramfs is memory
}

// await retries find, since drivers may still be probing.
func await(ctx context.Context, patience time.Duration, find func() error) error {
	for began := time.Now(); ; time.Sleep(min(max(time.Since(began)/4, 200*time.Microsecond), 5*time.Millisecond)) {
		if err := find(); err == nil || ctx.Err() != nil || time.Since(began) > patience {
			return err
		}
	}
}

func sysctl(name, value string) error {
	return os.WriteFile("/proc/sys/"+name, []byte(value), 0)
}

func setLimits(p plan) error {
	warn(errors.Join(
		sysctl("fs/inotify/max_user_watches", "524288"),
		sysctl("fs/inotify/max_user_instances", "1024"),
		// Docker sets these two.
		sysctl("net/ipv4/ping_group_range", "0 2147483647"),
		sysctl("net/ipv4/ip_unprivileged_port_start", "0"),
		// A container has these from a host with systemd.
		sysctl("vm/max_map_count", "1048576"),
		sysctl("fs/file-max", "9223372036854775807"),
		// Each kill would print the whole task list to a slow serial port.
		sysctl("vm/oom_dump_tasks", "0"),
		// It would wake an idle guest twice a second, and move pages that its clones share.
		sysctl("vm/compaction_proactiveness", "0"),
	))
	return errors.Join(
		setTaskLimit(p),
		unix.Setrlimit(unix.RLIMIT_NPROC, &unix.Rlimit{Cur: unix.RLIM_INFINITY, Max: unix.RLIM_INFINITY}),
		unix.Setrlimit(unix.RLIMIT_NOFILE, &unix.Rlimit{Cur: 1 << 16, Max: 1 << 20}),
	)
}

// setTaskLimit has the workload meet its own limit well before the kernel's, because the Go runtime
// dies when it cannot have a thread.
func setTaskLimit(p plan) error {
	tasks := strconv.Itoa(p.workload.Tasks + 1<<15)
	return errors.Join(sysctl("kernel/threads-max", tasks), sysctl("kernel/pid_max", tasks))
}
