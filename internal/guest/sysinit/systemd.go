package sysinit

import (
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// systemd must be PID 1, and in one PID namespace with the commands, or their pid files would
// name other processes. So the first process enters the root, starts the agent as its child,
// and at the first Wake becomes systemd, within the workload's cgroup.

// ChildName is the name under which that child is started.
const ChildName = "kiln-guest (beside systemd)"

// The descriptors that the child inherits.
const (
	childDisk = 3 + iota
	childBootID
	childGoAhead
)

// maskedUnits would hide or empty /tmp, wait for a network or a person, take apt's lock as
// soon as a sandbox's clock is set, or look for modules.
var maskedUnits = []string{
	"tmp.mount", "systemd-tmpfiles-clean.timer", "getty.target", "systemd-firstboot.service", "systemd-networkd-wait-online.service",
	"NetworkManager-wait-online.service", "apt-daily.timer", "apt-daily-upgrade.timer", "unattended-upgrades.service", "fstrim.timer",
	"systemd-modules-load.service",
}

// findSystemd returns "" if the image has none.
func findSystemd() string {
	for _, path := range []string{"/usr/lib/systemd/systemd", "/lib/systemd/systemd"} {
		if info, err := os.Stat(path); err == nil && info.Mode().IsRegular() {
			return path
		}
	}
	return ""
}

// becomeSystemd returns only an error. The calling goroutine must be locked to its thread.
func (s *System) becomeSystemd(program string) error {
	warn(prepareForSystemd())
	goAhead, theirs, err := os.Pipe()
	if err != nil {
		return err
	}
	_, err = syscall.ForkExec("/proc/self/exe", []string{ChildName}, &syscall.ProcAttr{
		Files: []uintptr{0, 1, 2, childDisk: uintptr(s.disk), childBootID: uintptr(s.bootIDFile), childGoAhead: theirs.Fd()},
		Sys:   &syscall.SysProcAttr{Setsid: true},
	})
	if theirs.Close(); err != nil {
		return fmt.Errorf("start the agent: %w", err)
	}
	namespacePath, _ := io.ReadAll(goAhead)
	namespace, err := os.Open(string(namespacePath))
	if err != nil {
		return fmt.Errorf("the agent has ended: %w", err)
	}
	defer namespace.Close()
	const scope = "/sys/fs/cgroup/init.scope"
	err = errors.Join(os.Mkdir(scope, 0o755), os.WriteFile(scope+"/cgroup.procs", []byte("0"), 0), unix.Setns(int(namespace.Fd()), unix.CLONE_NEWCGROUP))
	if err == nil {
		// In a container, it leaves the clock, the devices and the disks alone.
		err = syscall.Exec(program, []string{program}, []string{"container=kiln", "TERM=dumb"})
	}
	return fmt.Errorf("start systemd: %w", err)
}

func prepareForSystemd() error {
	masks := []string{"/run/tmpfiles.d/tmp.conf"}
	for _, unit := range maskedUnits {
		masks = append(masks, "/run/systemd/system/"+unit)
	}
	errs := []error{unix.Mount("", "/", "", unix.MS_REC|unix.MS_SHARED, ""), os.WriteFile(protocol.SystemdRuns, nil, 0o644)}
	for _, mask := range masks {
		errs = append(errs, forceDir(filepath.Dir(mask), 0o755), os.Symlink(os.DevNull, mask))
	}
	// With no such file, it would take this for a first boot, and enable every service.
	if _, err := os.Lstat("/etc/machine-id"); err != nil {
		errs = append(errs, os.WriteFile("/etc/machine-id", nil, 0o444))
	}
	return errors.Join(errs...)
}

// inherit is the child's way to the System that its parent had.
func inherit() (*System, error) {
	for _, fd := range []int{childDisk, childBootID, childGoAhead} {
		unix.CloseOnExec(fd)
	}
	s := &System{disk: childDisk, bootIDFile: childBootID, goAhead: os.NewFile(childGoAhead, "go-ahead")}
	// Commands' orphans come here, as they would to PID 1.
	return s, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
}

// releaseSystemd lets it start, if it is waiting to.
func (s *System) releaseSystemd() {
	if s.goAhead != nil {
		_, err := s.goAhead.WriteString(s.Workload.NamespacePath())
		warn(errors.Join(err, s.goAhead.Close()))
		s.goAhead = nil
	}
}
