// Package network makes the network namespace of one VM. The namespace is a
// dead end: it holds the VM's two taps and nothing else, so the only way in or
// out is a socket that the node opens inside it.
package network

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"strconv"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// The names of the taps. Snapshots record them, so they never change.
const (
	ControlTap  = "control0"
	WorkloadTap = "workload0"
)

const threadNamespace = "/proc/thread-self/ns/net"

// A Namespace has no name and no mount. It lasts while this value is open or a
// process runs in it.
type Namespace struct {
	file *os.File
	// ahead was opened with the namespace, and has not been handed out by Divert.
	ahead atomic.Pointer[Diversion]
}

// New makes a namespace whose taps belong to the given user and group id. Its
// diversion is ready, though nothing answers there until it is taken by Divert.
func New(owner int) (*Namespace, error) {
	ns, err := Bare(owner)
	if err != nil {
		return nil, err
	}
	diversion, err := ns.Divert()
	if err != nil {
		ns.Close()
		return nil, err
	}
	ns.ahead.Store(diversion)
	return ns, nil
}

// Bare is New with no diversion.
func Bare(owner int) (*Namespace, error) {
	var ns Namespace
	unshare := func() error { return os.NewSyscallError("unshare", unix.Unshare(unix.CLONE_NEWNET)) }
	err := onThread(unshare, func(func()) (err error) {
		if ns.file, err = os.Open(threadNamespace); err != nil {
			return err
		}
		return setUpNamespace(owner)
	})
	if err != nil {
		ns.Close()
		return nil, fmt.Errorf("make a network namespace: %w", err)
	}
	return &ns, nil
}

// Of opens the namespace that a process runs in.
func Of(pid int) (*Namespace, error) {
	file, err := os.Open(fmt.Sprintf("/proc/%d/ns/net", pid))
	if err != nil {
		return nil, err
	}
	return &Namespace{file: file}, nil
}

// Probe says why this process cannot make a namespace with taps and divert its
// traffic, if it cannot.
func Probe() error {
	ns, err := New(os.Geteuid())
	if err == nil {
		ns.Close()
	}
	return err
}

// Close lets go of the namespace.
func (ns *Namespace) Close() {
	if diversion := ns.ahead.Swap(nil); diversion != nil {
		_ = diversion.Close()
	}
	if ns.file != nil {
		_ = ns.file.Close()
	}
}

// Path names the namespace to other processes, while it is open.
func (ns *Namespace) Path() string { return fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), ns.file.Fd()) }

// Do runs f on a thread inside the namespace. Sockets and processes that f
// makes on its own goroutine belong to the namespace. f holds the thread, so
// it must not wait for a guest.
func (ns *Namespace) Do(f func() error) error {
	return onThread(ns.enter, func(func()) error { return f() })
}

func (ns *Namespace) enter() error { return enter(ns.file) }

// DialAgent connects to the guest agent. Only the socket is made inside the namespace,
// so the wait for a silent guest takes no thread.
func (ns *Namespace) DialAgent(ctx context.Context) (conn net.Conn, err error) {
	err = onThread(ns.enter, func(leave func()) (err error) {
		dialer := net.Dialer{
			KeepAlive: -1, // the link cannot fail, and probes would wake an idle guest
			// This runs on the dialling goroutine, between socket and connect.
			Control: func(_, _ string, raw syscall.RawConn) error {
				leave()
				// A socket made outside the namespace has no such device, and so can
				// never reach the guest's address on the host's own network.
				var bindErr error
				err := raw.Control(func(fd uintptr) { bindErr = unix.BindToDevice(int(fd), ControlTap) })
				return errors.Join(err, bindErr)
			},
		}
		conn, err = dialer.DialContext(ctx, "tcp4", net.JoinHostPort(protocol.ControlLink.GuestIP, strconv.Itoa(protocol.Port)))
		return err
	})
	return conn, err
}

// onThread runs f on a thread that move has taken to another namespace. f may give the
// thread back early, by calling leave on its own goroutine.
func onThread(move func() error, f func(leave func()) error) error {
	result := make(chan error, 1)
	go func() {
		runtime.LockOSThread()
		home, err := os.Open(threadNamespace)
		if err != nil {
			runtime.UnlockOSThread()
			result <- err
			return
		}
		moveErr := move()
		leave := sync.OnceFunc(func() {
			// A thread that cannot go home stays locked, and ends with the goroutine.
			if moveErr != nil || enter(home) == nil {
				runtime.UnlockOSThread()
			}
			_ = home.Close()
		})
		if err = moveErr; err == nil {
			err = f(leave)
		}
		leave()
		result <- err
	}()
	return <-result
}

func enter(namespace *os.File) error {
	raw, err := namespace.SyscallConn()
	if err != nil {
		return err
	}
	var setErr error
	if err := raw.Control(func(fd uintptr) { setErr = unix.Setns(int(fd), unix.CLONE_NEWNET) }); err != nil {
		return err
	}
	return os.NewSyscallError("setns", setErr)
}
