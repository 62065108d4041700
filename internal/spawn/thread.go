package spawn

import (
	"errors"
	"net"
	"os"
	"runtime"
	"slices"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"
)

// A thread has a table of descriptors of its own. What runs on it must not use an os.File or a
// net.Conn of the rest of the process, nor leave one open.
type thread struct {
	calls chan func()
	// Files that are written to sender arrive at the thread's descriptor receiver.
	sender   *net.UnixConn
	receiver int
	home     int  // the thread's descriptor of the process's network namespace
	away     bool // it may be in another
}

func newThread() (*thread, error) {
	pair, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socketpair", err)
	}
	defer unix.Close(pair[1])
	file := os.NewFile(uintptr(pair[0]), "spawn")
	defer file.Close()
	// This also has Go's runtime open its poller, which the thread must go on sharing.
	sender, err := net.FileConn(file)
	if err != nil {
		return nil, err
	}
	t := &thread{calls: make(chan func()), sender: sender.(*net.UnixConn), receiver: pair[1]}
	OnOwnThread(func() {
		for call := range t.calls {
			call()
		}
	})
	if err := t.do(t.leaveTable); err != nil {
		close(t.calls)
		return nil, errors.Join(err, sender.Close())
	}
	return t, nil
}

// OnOwnThread starts f on a thread that ends with it. That is never the main thread, whose
// descriptors are those that /proc/self shows.
func OnOwnThread(f func()) {
	locked := make(chan struct{})
	go func() {
		runtime.LockOSThread()
		if unix.Gettid() != unix.Getpid() {
			close(locked)
			f()
			return
		}
		OnOwnThread(f)
		runtime.UnlockOSThread()
		close(locked)
	}()
	<-locked
}

func (t *thread) do(f func() error) error {
	result := make(chan error, 1)
	t.calls <- func() { result <- f() }
	return <-result
}

// leaveTable keeps only what the runtime may use on any thread: standard error, and its poller.
func (t *thread) leaveTable() error {
	if err := unix.Unshare(unix.CLONE_FILES); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	const table = "/proc/thread-self/fd/"
	entries, err := os.ReadDir(table)
	if err != nil {
		return err
	}
	for _, entry := range entries {
		fd, _ := strconv.Atoi(entry.Name())
		target, _ := os.Readlink(table + entry.Name())
		if fd > unix.Stderr && fd != t.receiver && target != "anon_inode:[eventpoll]" && target != "anon_inode:[eventfd]" {
			_ = unix.Close(fd)
		}
	}
	t.home, err = unix.Open("/proc/thread-self/ns/net", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	return os.NewSyscallError("open", err)
}

func (t *thread) start(c Command) (pid int, err error) {
	files := append(slices.Clone(c.Files), c.Namespace, c.Cgroup)
	var sent []int
	for _, f := range files {
		if f != nil {
			sent = append(sent, int(f.Fd()))
		}
	}
	_, _, err = t.sender.WriteMsgUnix([]byte{0}, unix.UnixRights(sent...), nil)
	if runtime.KeepAlive(files); err != nil {
		return 0, err
	}
	err = t.do(func() error {
		fds, err := t.receive(len(sent))
		if err == nil {
			pid, err = t.fork(c, fds)
		}
		for _, fd := range fds {
			_ = unix.Close(fd)
		}
		return err
	})
	return pid, err
}

func (t *thread) receive(count int) (fds []int, err error) {
	control := make([]byte, unix.CmsgSpace(4*count))
	_, length, _, _, err := unix.Recvmsg(t.receiver, []byte{0}, control, unix.MSG_CMSG_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("recvmsg", err)
	}
	if messages, _ := unix.ParseSocketControlMessage(control[:length]); len(messages) == 1 {
		fds, _ = unix.ParseUnixRights(&messages[0])
	}
	if len(fds) != count {
		return fds, unix.EMFILE
	}
	return fds, nil
}

// fork takes the descriptors of c's files, namespace and cgroup, in that order.
func (t *thread) fork(c Command, fds []int) (pid int, err error) {
	attributes := &syscall.ProcAttr{Dir: c.Dir, Env: []string{}, Sys: &syscall.SysProcAttr{Setsid: true}}
	for _, fd := range fds[:len(c.Files)] {
		attributes.Files = append(attributes.Files, uintptr(fd))
	}
	if c.Cgroup != nil {
		attributes.Sys.UseCgroupFD, attributes.Sys.CgroupFD = true, fds[len(fds)-1]
	}
	namespace := t.home
	if c.Namespace != nil {
		namespace = fds[len(c.Files)]
		t.away = true
	}
	if t.away {
		if err := unix.Setns(namespace, unix.CLONE_NEWNET); err != nil {
			return 0, os.NewSyscallError("setns", err)
		}
		// A thread that stayed would keep the namespace alive.
		defer func() { t.away = unix.Setns(t.home, unix.CLONE_NEWNET) != nil }()
	}
	return syscall.ForkExec(c.Path, append([]string{c.Path}, c.Args...), attributes)
}
