package vmm

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/spawn"
)

// outputFile is the slot's named pipe for the VMM's standard output and error.
// The VMM holds it open for reading too and never blocks on it, so with no node
// to drain it, output is dropped and the VM goes on.
const outputFile = "output"

// A pidHandle holds a VMM by a pidfd, whether or not it is our child.
type pidHandle struct {
	pid           int
	pidfd, output *os.File
	measured      atomic.Pointer[measure]
}

// Spawn starts a VMM in the slot's namespace and cgroup, in a session of its own, so that it
// outlives the node. c.Files follow its standard three.
func (s *Slot) Spawn(c spawn.Command) error {
	path := filepath.Join(s.Dir, outputFile)
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return &os.PathError{Op: "mkfifo", Path: path, Err: err}
	}
	// With os.OpenFile, passing the descriptor on would put it back into blocking mode.
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: path, Err: err}
	}
	sink := os.NewFile(uintptr(fd), path)
	defer sink.Close()
	output, err := openOutput(s)
	if err != nil {
		return err
	}
	pid, err := s.start(c, sink)
	if err != nil {
		return errors.Join(err, output.Close())
	}
	// When the host runs out of memory it must lose a VM, never the node.
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", pid), []byte("1000"), 0)
	pidfd, err := unix.PidfdOpen(pid, 0)
	if err != nil {
		_ = unix.Kill(pid, unix.SIGKILL)
		reap(pid)
		return errors.Join(fmt.Errorf("pidfd_open: %w; Kiln needs Linux 5.10 or later", err), output.Close())
	}
	watch(s, pid, pidfd, output, true)
	return nil
}

func (s *Slot) start(c spawn.Command, output *os.File) (pid int, err error) {
	input, err := os.Open(os.DevNull)
	if err != nil {
		return 0, err
	}
	defer input.Close()
	c.Files = append([]*os.File{input, output, output}, c.Files...)
	if s.Cgroup != "" {
		if c.Cgroup, err = os.Open(string(s.Cgroup)); err != nil {
			return 0, err
		}
		defer c.Cgroup.Close()
	}
	if s.Net != nil {
		c.Namespace = s.Net.File()
	}
	return spawn.Start(c)
}

// reap waits for a child.
func reap(pid int) *unix.WaitStatus {
	var status unix.WaitStatus
	for {
		if _, err := unix.Wait4(pid, &status, 0, nil); !errors.Is(err, unix.EINTR) {
			return &status
		}
	}
}

func openOutput(s *Slot) (*os.File, error) {
	return os.OpenFile(filepath.Join(s.Dir, outputFile), os.O_RDONLY|unix.O_NONBLOCK, 0)
}

// findProcess looks for the VMM of a slot that an earlier node used: the process
// whose standard output is the slot's pipe. No pid is ever stored, so none can
// be stale, or missing because the node died just after starting the VMM.
func findProcess(s *Slot) {
	pipe, err := os.Stat(filepath.Join(s.Dir, outputFile))
	if err != nil {
		return
	}
	isVMM := func(pid int) bool {
		stdout, err := os.Stat(fmt.Sprintf("/proc/%d/fd/1", pid))
		return err == nil && os.SameFile(stdout, pipe)
	}
	for _, pid := range candidates(s) {
		if !isVMM(pid) {
			continue
		}
		pidfd, err := unix.PidfdOpen(pid, 0)
		if err != nil {
			continue
		}
		// Look again: the pid may have changed hands before the pidfd pinned it.
		if isVMM(pid) {
			if output, err := openOutput(s); err == nil {
				watch(s, pid, pidfd, output, false)
				return
			}
		}
		_ = unix.Close(pidfd)
	}
}

func candidates(s *Slot) []int {
	if s.Cgroup != "" {
		return s.Cgroup.Processes()
	}
	var pids []int
	entries, _ := os.ReadDir("/proc")
	for _, entry := range entries {
		if pid, err := strconv.Atoi(entry.Name()); err == nil {
			pids = append(pids, pid)
		}
	}
	return pids
}

// watch follows a VMM until it ends. child says that we started it.
func watch(s *Slot, pid, pidfd int, output *os.File, child bool) {
	_ = unix.SetNonblock(pidfd, true) // so that waiting takes no thread
	h := &pidHandle{pid: pid, pidfd: os.NewFile(uintptr(pidfd), "pidfd"), output: output}
	ended := s.Attach(h)
	s.Process.Console.Follow(output)
	go func() {
		exited := h.awaitExit()
		var status *unix.WaitStatus
		if child {
			status = reap(pid) // even for an abandoned slot, to leave no zombie
		}
		if exited {
			ended(exitReason(status, s.Cgroup != "" && s.Cgroup.OutOfMemory()))
		}
	}()
}

// awaitExit reports false if the process was forgotten first.
func (h *pidHandle) awaitExit() bool {
	raw, err := h.pidfd.SyscallConn()
	return err == nil && raw.Read(hasExited) == nil
}

func hasExited(pidfd uintptr) bool {
	for {
		ready, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0)
		if !errors.Is(err, unix.EINTR) {
			return ready > 0
		}
	}
}

func (h *pidHandle) PID() int { return h.pid }

func (h *pidHandle) Alive() (alive bool) {
	if raw, err := h.pidfd.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { alive = !hasExited(fd) })
	}
	return alive
}

func (h *pidHandle) Terminate() error {
	raw, err := h.pidfd.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) })
}

func (h *pidHandle) Forget() { _, _ = h.pidfd.Close(), h.output.Close() }

func exitReason(status *unix.WaitStatus, outOfMemory bool) string {
	switch {
	case outOfMemory:
		return "the host ran out of memory and killed the VMM"
	case status == nil:
		return "the VMM ended"
	case status.ExitStatus() == 0:
		return "the guest stopped: its kernel rebooted, powered off or panicked"
	case status.Signal() == unix.SIGKILL:
		return "the VMM was killed, by an operator or because the host ran out of memory"
	case status.Signaled():
		return fmt.Sprint("the VMM ended with signal: ", status.Signal())
	default:
		return fmt.Sprint("the VMM ended with exit status ", status.ExitStatus())
	}
}
