// Package cgroup confines a guest's workload. One cgroup holds all of it, for
// limits and freezing; each command has its own below that, for killing and
// for attributing a lack of memory.
package cgroup

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"strconv"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"
)

// Limits bound the workload as a whole.
type Limits struct {
	Memory int64 // bytes
	Tasks  int
}

// A Workload is the cgroup above every process but the agent.
//
// It is also the root of the workload's cgroup namespace, so what Docker or
// runc creates at the top of /sys/fs/cgroup is limited and frozen with the rest.
type Workload struct {
	root      *os.Root
	namespace int
	freeze    int // cgroup.freeze, kept open because a thaw is on the create path
	tasks     atomic.Int64
	serial    atomic.Uint64
}

// Mount creates the workload's cgroup and mounts it at dir. The calling
// goroutine must be locked to its thread.
func Mount(dir string, limits Limits) (*Workload, error) {
	const flags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	if err := unix.Mount("cgroup2", dir, "cgroup2", flags, ""); err != nil {
		return nil, fmt.Errorf("mount cgroup2: %w", err)
	}
	top, err := os.OpenRoot(dir)
	if err != nil {
		return nil, err
	}
	defer top.Close()
	w := &Workload{}
	if err := w.create(top, limits); err != nil {
		return nil, err
	}
	// From within the new namespace, a second mount shows only the workload.
	if err := unix.Unmount(dir, unix.MNT_DETACH); err != nil {
		return nil, fmt.Errorf("unmount cgroup2: %w", err)
	}
	if err := unix.Mount("cgroup2", dir, "cgroup2", flags, ""); err != nil {
		return nil, fmt.Errorf("mount the workload's cgroup: %w", err)
	}
	return w, nil
}

func (w *Workload) create(top *os.Root, limits Limits) error {
	const name = "workload"
	controllers, err := top.ReadFile("cgroup.controllers")
	if err != nil {
		return err
	}
	if err := write(top, "cgroup.subtree_control", "+"+strings.Join(strings.Fields(string(controllers)), " +")); err != nil {
		return err
	}
	if err := top.Mkdir(name, 0o755); err != nil {
		return err
	}
	if w.root, err = top.OpenRoot(name); err != nil {
		return err
	}
	// A namespace's root is the cgroup of its maker, so the agent steps in.
	if err := write(w.root, "cgroup.procs", "0"); err != nil {
		return err
	}
	if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
		return fmt.Errorf("create a cgroup namespace: %w", err)
	}
	if w.namespace, err = unix.Open("/proc/thread-self/ns/cgroup", unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil {
		return fmt.Errorf("open the cgroup namespace: %w", err)
	}
	if w.freeze, err = unix.Open(top.Name()+"/"+name+"/cgroup.freeze", unix.O_WRONLY|unix.O_CLOEXEC, 0); err != nil {
		return fmt.Errorf("open cgroup.freeze: %w", err)
	}
	return errors.Join(
		write(top, "cgroup.procs", "0"),
		// With cpu, a command of a thousand tasks gets no more than its neighbour.
		write(w.root, "cgroup.subtree_control", "+cpu +memory +pids"),
		w.SetLimits(limits),
	)
}

// SetLimits refuses a limit on memory that the workload is over even with its caches dropped, since
// the kernel would kill to meet it.
func (w *Workload) SetLimits(limits Limits) error {
	if over := w.memoryInUse() - limits.Memory; over > 0 {
		if f, err := w.root.OpenFile("memory.reclaim", os.O_WRONLY, 0); err == nil {
			// This ends in EAGAIN if it falls short, at which f.Write would wait.
			_, _ = unix.Write(int(f.Fd()), strconv.AppendInt(nil, over, 10))
			f.Close()
		}
	}
	if used := w.memoryInUse(); used > limits.Memory {
		return fmt.Errorf("its processes use %d MiB, and would have %d", used>>20, limits.Memory>>20)
	}
	w.tasks.Store(int64(limits.Tasks))
	return errors.Join(write(w.root, "memory.max", strconv.FormatInt(limits.Memory, 10)), write(w.root, "pids.max", strconv.Itoa(limits.Tasks)))
}

func (w *Workload) memoryInUse() int64 {
	text, _ := w.root.ReadFile("memory.current")
	bytes, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	return bytes
}

// CPU is the time that the workload has run for.
func (w *Workload) CPU() (time.Duration, error) {
	stat, err := w.root.ReadFile("cpu.stat")
	if err != nil {
		return 0, err
	}
	var microseconds int64
	_, err = fmt.Sscanf(string(stat), "usage_usec %d", &microseconds)
	return time.Duration(microseconds) * time.Microsecond, err
}

func write(root *os.Root, name, value string) error {
	f, err := root.OpenFile(name, os.O_WRONLY, 0)
	if err != nil {
		return err
	}
	defer f.Close()
	_, err = f.WriteString(value)
	return err
}

// EnterNamespace moves the calling thread, and so the children that it forks,
// into the workload's cgroup namespace. The agent itself reaches cgroups only
// through descriptors, so the thread need never move back.
func (w *Workload) EnterNamespace() error {
	return os.NewSyscallError("setns", unix.Setns(w.namespace, unix.CLONE_NEWCGROUP))
}

// NamespacePath is where another process of root's can open the workload's cgroup namespace.
func (w *Workload) NamespacePath() string {
	return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), w.namespace)
}

// Freeze stops the workload, and reports whether all of it had stopped within
// patience. A task in an uninterruptible wait stops when that wait ends.
func (w *Workload) Freeze(patience time.Duration) (bool, error) {
	events, err := w.root.Open("cgroup.events")
	if err != nil {
		return false, err
	}
	defer events.Close()
	if _, err := unix.Write(w.freeze, []byte("1")); err != nil {
		return false, fmt.Errorf("freeze the workload: %w", err)
	}
	fd, text := int(events.Fd()), make([]byte, 128)
	for deadline := time.Now().Add(patience); time.Now().Before(deadline); {
		n, err := unix.Pread(fd, text, 0)
		if err != nil {
			return false, fmt.Errorf("read cgroup.events: %w", err)
		}
		if strings.Contains(string(text[:n]), "frozen 1") {
			return true, nil
		}
		// However the wait ends, the next read tells the truth.
		_, _ = unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLPRI}}, max(1, int(time.Until(deadline).Milliseconds())))
	}
	return false, nil
}

// Thaw undoes Freeze.
func (w *Workload) Thaw() error {
	if _, err := unix.Write(w.freeze, []byte("0")); err != nil {
		return fmt.Errorf("thaw the workload: %w", err)
	}
	return nil
}

// A Group is one command's cgroup.
type Group struct {
	root *os.Root
	name string
}

// NewGroup creates an empty group. The file is its folder, for clone3, and the
// caller closes it.
func (w *Workload) NewGroup() (*Group, *os.File, error) {
	g := &Group{w.root, "command-" + strconv.FormatUint(w.serial.Add(1), 10)}
	if err := w.root.Mkdir(g.name, 0o755); err != nil {
		return nil, nil, err
	}
	// A fork bomb leaves room for the command that comes to look at it. The
	// file is missing only if the workload has turned the controller off.
	_ = write(w.root, g.name+"/pids.max", strconv.FormatInt(w.tasks.Load()*3/4, 10))
	dir, err := w.root.Open(g.name)
	if err != nil {
		g.Remove()
		return nil, nil, err
	}
	return g, dir, nil
}

// folders lists the group and the cgroups that were made in it, parents first.
func (g *Group) folders() []string {
	var names []string
	_ = fs.WalkDir(g.root.FS(), g.name, func(name string, d fs.DirEntry, err error) error {
		if err == nil && d.IsDir() {
			names = append(names, name)
		}
		return nil
	})
	return names
}

// Signal signals every process in the group. Only SIGKILL is sure to catch
// those that are being forked meanwhile.
func (g *Group) Signal(signal unix.Signal) error {
	if signal == unix.SIGKILL {
		if err := write(g.root, g.name+"/cgroup.kill", "1"); !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, unix.ENODEV) {
			return err
		}
		return nil // it was empty, and has been removed
	}
	for _, name := range g.folders() {
		pids, _ := g.root.ReadFile(name + "/cgroup.procs")
		for field := range strings.FieldsSeq(string(pids)) {
			if pid, _ := strconv.Atoi(field); pid > 1 {
				_ = unix.Kill(pid, signal) // it may have just ended
			}
		}
	}
	return nil
}

// OutOfMemory reports whether the kernel has killed a process of the group for
// lack of memory.
func (g *Group) OutOfMemory() bool {
	events, _ := g.root.ReadFile(g.name + "/memory.events")
	_, count, ok := strings.Cut(string(events), "\noom_kill ")
	return ok && !strings.HasPrefix(count, "0")
}

// Remove deletes the group unless a process is still in it, and reports
// whether it is gone.
func (g *Group) Remove() bool {
	if err := g.root.Remove(g.name); err == nil || errors.Is(err, fs.ErrNotExist) {
		return true
	}
	if events, _ := g.root.ReadFile(g.name + "/cgroup.events"); !strings.Contains(string(events), "populated 0") {
		return false
	}
	names := g.folders()
	for i := len(names) - 1; i >= 0; i-- {
		if g.root.Remove(names[i]) != nil {
			return false
		}
	}
	return true
}
