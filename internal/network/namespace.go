// Package network makes the network namespace of one VM. The namespace is a
// dead end: it holds the VM's two taps and nothing else, so the only way in or
// out is a socket that the node opens inside it.
package network

import (
	"fmt"
	"net"
	"os"
	"runtime"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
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
	// mu is held for reading by each thread that is in the namespace.
	mu   sync.RWMutex
	file *os.File // nil after Vacate
	// reusable says that this node made it, with all of settings.
	reusable bool
	// diverted and queued say that this node has installed the rules for Divert, and for Hold.
	diverted, queued atomic.Bool
	// passed counts the attempts of DialPastHold, each of which has a port of its own.
	passed atomic.Uint32
	// ahead was opened before there was a guest, and has not been handed out by Divert.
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
		ns.reusable = applySettings() == nil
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
	_ = ns.File().Close() // which is harmless on nil
}

// File is the namespace's descriptor, which Close closes.
func (ns *Namespace) File() *os.File {
	ns.mu.RLock()
	defer ns.mu.RUnlock()
	return ns.file
}

// Do runs f on a thread inside the namespace. Sockets and processes that f
// makes on its own goroutine belong to the namespace. f holds the thread, so
// it must not wait for a guest.
func (ns *Namespace) Do(f func() error) error {
	return ns.visit(func(func()) error { return f() })
}

// visit is onThread for this namespace.
func (ns *Namespace) visit(f func(leave func()) error) error {
	ns.mu.RLock()
	unlock := sync.OnceFunc(ns.mu.RUnlock)
	defer unlock()
	if ns.file == nil {
		return net.ErrClosed
	}
	return onThread(func() error { return enter(ns.file) }, func(leave func()) error {
		return f(func() {
			leave()
			unlock()
		})
	})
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
