package vmm

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// outputFile is the slot's named pipe for the VMM's standard output and error.
// The VMM holds it open for reading too and never blocks on it, so with no node
// to drain it, output is dropped and the VM goes on.
const outputFile = "output"

// A Handle is the node's hold on a VMM.
type Handle interface {
	// Alive may know of an end before Process.Done does.
	Alive() bool
	// Terminate has the VMM end soon. It fails after Forget.
	Terminate() error
	// Forget lets go of the VMM, which runs on.
	Forget()
	// Usage measures the VMM.
	Usage() Usage
	// Threads returns none if it cannot read them all.
	Threads() []Thread
}

// A Process is a VMM.
type Process struct {
	Handle
	PID int
	// Console holds the end of what the VMM and its guest have printed.
	Console Console

	done   chan struct{}
	reason string                 // set before done is closed
	motive atomic.Pointer[string] // of TerminateBecause
}

// NewProcess returns the process behind h, and the function that reports its end.
func NewProcess(h Handle) (p *Process, ended func(reason string)) {
	p = &Process{Handle: h, done: make(chan struct{})}
	return p, func(reason string) {
		p.Console.drain(time.Second)
		p.reason = *cmp.Or(p.motive.Load(), &reason)
		close(p.done)
	}
}

// A pidHandle holds a VMM by a pidfd, whether or not it is our child.
type pidHandle struct {
	pid           int
	pidfd, output *os.File
}

// Spawn starts a VMM in the slot's namespace and cgroup, in a session of its
// own, so that it outlives the node.
func (s *Slot) Spawn(cmd *exec.Cmd) error {
	path := filepath.Join(s.Dir, outputFile)
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return &os.PathError{Op: "mkfifo", Path: path, Err: err}
	}
	// os.OpenFile would have exec put the descriptor back into blocking mode.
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

	cmd.Stdout, cmd.Stderr, cmd.Env = sink, sink, []string{}
	cmd.SysProcAttr = &syscall.SysProcAttr{Setsid: true}
	if err := s.start(cmd); err != nil {
		_ = output.Close()
		return err
	}
	// When the host runs out of memory it must lose a VM, never the node.
	_ = os.WriteFile(fmt.Sprintf("/proc/%d/oom_score_adj", cmd.Process.Pid), []byte("1000"), 0)
	pidfd, err := unix.PidfdOpen(cmd.Process.Pid, 0)
	if err != nil {
		return errors.Join(fmt.Errorf("pidfd_open: %w; Kiln needs Linux 5.10 or later", err),
			cmd.Process.Kill(), cmd.Wait(), output.Close())
	}
	s.Process = watch(s, cmd.Process.Pid, pidfd, output, cmd)
	return nil
}

func (s *Slot) start(cmd *exec.Cmd) error {
	if s.Cgroup != "" {
		// Being born in the cgroup avoids the global lock that a move takes.
		group, err := os.Open(string(s.Cgroup))
		if err != nil {
			return err
		}
		defer group.Close()
		cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(group.Fd())
	}
	if s.Net != nil {
		return s.Net.Do(cmd.Start)
	}
	return cmd.Start()
}

func openOutput(s *Slot) (*os.File, error) {
	return os.OpenFile(filepath.Join(s.Dir, outputFile), os.O_RDONLY|unix.O_NONBLOCK, 0)
}

// findProcess looks for the VMM of a slot that an earlier node used: the process
// whose standard output is the slot's pipe. No pid is ever stored, so none can
// be stale, or missing because the node died just after starting the VMM.
func findProcess(s *Slot) *Process {
	pipe, err := os.Stat(filepath.Join(s.Dir, outputFile))
	if err != nil {
		return nil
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
				return watch(s, pid, pidfd, output, nil)
			}
		}
		_ = unix.Close(pidfd)
	}
	return nil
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

// watch follows a VMM until it ends. child is nil for one that we did not start.
func watch(s *Slot, pid, pidfd int, output *os.File, child *exec.Cmd) *Process {
	_ = unix.SetNonblock(pidfd, true) // so that waiting takes no thread
	h := pidHandle{pid, os.NewFile(uintptr(pidfd), "pidfd"), output}
	p, ended := NewProcess(h)
	p.PID = pid
	p.Console.Follow(output)
	go func() {
		exited := h.awaitExit()
		var status *os.ProcessState
		if child != nil {
			_ = child.Wait() // even for an abandoned slot, to leave no zombie
			status = child.ProcessState
		}
		if exited {
			ended(exitReason(status, s.Cgroup != "" && s.Cgroup.OutOfMemory()))
		}
	}()
	return p
}

// awaitExit reports false if the process was forgotten first.
func (h pidHandle) awaitExit() bool {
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

func (h pidHandle) Alive() (alive bool) {
	if raw, err := h.pidfd.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { alive = !hasExited(fd) })
	}
	return alive
}

func (h pidHandle) Terminate() error {
	raw, err := h.pidfd.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) })
}

func (h pidHandle) Forget() { _, _ = h.pidfd.Close(), h.output.Close() }

func exitReason(status *os.ProcessState, outOfMemory bool) string {
	switch {
	case outOfMemory:
		return "the host ran out of memory and killed the VMM"
	case status == nil:
		return "the VMM ended"
	case status.Success():
		return "the guest stopped: its kernel rebooted, powered off or panicked"
	case status.Sys().(syscall.WaitStatus).Signal() == syscall.SIGKILL:
		return "the VMM was killed, by an operator or because the host ran out of memory"
	default:
		return "the VMM ended with " + status.String()
	}
}

// Done is closed once the process has ended and its last output is in Console.
func (p *Process) Done() <-chan struct{} { return p.done }

// Err says why the process ended. It is nil while the process runs.
func (p *Process) Err() error {
	select {
	case <-p.done:
		return &ExitError{Reason: p.reason, Console: p.Console.Tail(20)}
	default:
		return nil
	}
}

// Explain turns the failure of a call to the VMM or its guest into the VMM's
// death, if that was the cause. A connection breaks a moment before the exit.
func (p *Process) Explain(err error) error {
	if err == nil {
		return nil
	}
	if errors.Is(err, context.Canceled) {
		return cmp.Or(p.Err(), err)
	}
	select {
	case <-p.done:
		return p.Err()
	case <-time.After(250 * time.Millisecond):
		return err
	}
}

// Bind returns a context that also ends when the process does.
func (p *Process) Bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(ctx)
	go func() {
		select {
		case <-p.done:
			cancel()
		case <-ctx.Done():
		}
	}()
	return ctx, cancel
}

// Kill ends the process and waits for that.
func (p *Process) Kill() {
	if p.Terminate() == nil {
		<-p.done
	}
}

// TerminateBecause has the process end soon, with the reason that Err is to give.
func (p *Process) TerminateBecause(reason string) {
	p.motive.Store(&reason)
	_ = p.Terminate() // which fails only once another node has charge of it
}

// KillBecause is Kill with the reason that Err is to give.
func (p *Process) KillBecause(reason string) {
	p.TerminateBecause(reason)
	p.Kill()
}

// ExitError is the end of a VMM.
type ExitError struct {
	Reason  string
	Console string // its last lines, made printable
}

func (e *ExitError) Error() string {
	if e.Console == "" {
		return e.Reason
	}
	return e.Reason + "; the console ended with:\n" + e.Console
}
