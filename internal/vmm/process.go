package vmm

import (
	"cmp"
	"context"
	"errors"
	"sync/atomic"
	"time"
)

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
	// Silent says that it was ended for a guest that did not answer in time.
	Silent bool
}

func (e *ExitError) Error() string {
	if e.Console == "" {
		return e.Reason
	}
	return e.Reason + "; the console ended with:\n" + e.Console
}
