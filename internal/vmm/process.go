package vmm

import (
	"cmp"
	"context"
	"errors"
	"os"
	"sync"
	"time"
)

// A Handle is the node's hold on a VMM.
type Handle interface {
	// PID is zero for a VMM that is no process of the host.
	PID() int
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

// A Process is what runs one guest: a VMM, and after each sleep another. It ends with its VMM,
// unless the guest sleeps.
type Process struct {
	// Console holds the end of what the VMMs and their guest have printed.
	Console Console

	done   chan struct{}
	reason string // set before done is closed

	mu                    sync.Mutex
	vmm                   *attached // may be nil while asleep
	earlierCPU            time.Duration
	asleep                bool
	terminated, forgotten bool
	motive                string // of TerminateBecause
}

type attached struct {
	Handle
	exited chan struct{}
	reason string // empty until then
}

func (s *Slot) process() *Process {
	if s.Process == nil {
		s.Process = &Process{done: make(chan struct{})}
	}
	return s.Process
}

// Attach makes h the slot's VMM. It returns the function that reports its end.
func (s *Slot) Attach(h Handle) (ended func(reason string)) {
	p, vmm := s.process(), &attached{Handle: h, exited: make(chan struct{})}
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.vmm = vmm; p.terminated {
		_ = h.Terminate()
	}
	return func(reason string) {
		p.Console.drain(time.Second)
		p.mu.Lock()
		defer p.mu.Unlock()
		vmm.reason = reason
		p.endWithVMM()
		close(vmm.exited)
	}
}

// endWithVMM ends p if its VMM has, and none is to follow. It needs p.mu.
func (p *Process) endWithVMM() {
	reason := "the VM was ended in its sleep"
	if p.vmm != nil {
		reason = p.vmm.reason
	}
	if p.reason == "" && reason != "" && (!p.asleep || p.terminated) {
		p.reason = cmp.Or(p.motive, reason)
		close(p.done)
	}
}

// Handle is that of the present VMM, or of one that has ended if there is none.
func (p *Process) Handle() Handle {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.vmm == nil {
		return noVMM{}
	}
	return p.vmm.Handle
}

type noVMM struct{}

func (noVMM) PID() int          { return 0 }
func (noVMM) Alive() bool       { return false }
func (noVMM) Terminate() error  { return nil }
func (noVMM) Forget()           {}
func (noVMM) Usage() Usage      { return Usage{} }
func (noVMM) Threads() []Thread { return nil }

// PID is that of the present VMM.
func (p *Process) PID() int { return p.Handle().PID() }

// Alive is about the present VMM, and may know of its end before Done does.
func (p *Process) Alive() bool { return p.Handle().Alive() }

// Usage is that of the present VMM, with the CPU time of those before it.
func (p *Process) Usage() Usage {
	u := p.Handle().Usage()
	p.mu.Lock()
	defer p.mu.Unlock()
	u.CPU += p.earlierCPU
	return u
}

// Terminate has the process end soon. It fails after Forget.
func (p *Process) Terminate() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.forgotten {
		return os.ErrClosed
	}
	p.terminated = true
	if p.endWithVMM(); p.vmm == nil {
		return nil
	}
	return p.vmm.Terminate()
}

// Forget lets go of the guest, which runs or sleeps on.
func (p *Process) Forget() {
	p.mu.Lock()
	p.forgotten = true
	p.mu.Unlock()
	p.Handle().Forget()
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
	p.mu.Lock()
	p.motive = reason
	p.mu.Unlock()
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
	// Silent says that it was ended for a guest that did not answer in time.
	Silent bool
}

func (e *ExitError) Error() string {
	if e.Console == "" {
		return e.Reason
	}
	return e.Reason + "; the console ended with:\n" + e.Console
}
