// Package attach joins a process in a sandbox to this program's standard streams,
// terminal and signals.
package attach

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strconv"
	"sync"
	"syscall"
	"time"
	"unicode/utf8"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/display"
)

// Exit statuses that are not a command's own. They are those of timeout and docker.
const (
	statusTimedOut      = 124
	statusFailed        = 125
	statusNotExecutable = 126
	statusNotFound      = 127
)

const (
	// grace is how long an interrupted command has to end before it is killed.
	grace = 3 * time.Second
	// signalTimeout bounds the sending of one signal.
	signalTimeout = 10 * time.Second
)

// Streams are the local ends of a process's standard streams.
type Streams struct {
	In       io.Reader
	Out, Err io.Writer
}

// Interrupt is the cause of a context that a signal ended.
type Interrupt struct{ Signal syscall.Signal }

func (i Interrupt) Error() string { return "stopped by a signal: " + i.Signal.String() }

// Unwrap makes an Interrupt count as a cancellation where a cause is reported.
func (Interrupt) Unwrap() error { return context.Canceled }

// FailureStatus is the exit status for a command that err kept from running to its end.
func FailureStatus(err error) int {
	switch api.CodeOf(err) {
	case api.CodeProgramNotFound:
		return statusNotFound
	case api.CodeProgramNotExecutable:
		return statusNotExecutable
	}
	return statusFailed
}

// ForShell gives a request input, and a terminal if the user is at one.
func ForShell(r api.ExecRequest, s Streams) api.ExecRequest {
	r.Stdin = true
	if display.IsTerminal(s.In) && display.IsTerminal(s.Out) {
		r.Terminal = &api.TerminalSize{}
	}
	return r
}

// Shell is Run for bash, or else sh.
func Shell(ctx context.Context, c *api.Client, sandbox string, r api.ExecRequest, s Streams) (status int, err error) {
	r = ForShell(r, s)
	for _, shell := range []string{"bash", "sh", "/bin/sh"} {
		r.Command = []string{shell}
		if status, err = Run(ctx, c, sandbox, r, s); api.CodeOf(err) != api.CodeProgramNotFound {
			return status, err
		}
	}
	return 0, api.Errorf(api.CodeProgramNotFound, "the sandbox has neither bash nor sh; name a command to run instead")
}

// Detach starts a command and leaves it running.
func Detach(ctx context.Context, c *api.Client, sandbox string, r api.ExecRequest) (*api.Process, error) {
	if err := prepare(&r, Streams{}); err != nil {
		return nil, err
	}
	return c.StartProcess(ctx, sandbox, r)
}

func prepare(r *api.ExecRequest, s Streams) error {
	for _, word := range r.Command {
		if !utf8.ValidString(word) { // JSON would change it in silence
			return fmt.Errorf("the argument %q is not UTF-8; pass such bytes on standard input or in a file", word)
		}
	}
	if r.Terminal != nil {
		describeTerminal(r, s)
	}
	return nil
}

// Run runs a command and returns the status to exit with. If r has a Terminal, Run
// sets its size. When ctx ends, the command gets the signal of the Interrupt, and is
// killed if it outlasts the grace. It is also killed if its streams here fail.
func Run(ctx context.Context, c *api.Client, sandbox string, r api.ExecRequest, s Streams) (status int, err error) {
	interactive := r.Terminal != nil && r.Stdin
	if interactive && !display.IsTerminal(s.In) {
		return 0, errors.New("standard input is not a terminal; leave out -t")
	}
	if err := prepare(&r, s); err != nil {
		return 0, err
	}
	// With this, a write to a closed pipe fails instead of ending the program.
	pipes := make(chan os.Signal, 1)
	signal.Notify(pipes, syscall.SIGPIPE)
	defer signal.Stop(pipes)

	// The stream outlives ctx, to show how the command takes the signal.
	live, abort := context.WithCancelCause(context.WithoutCancel(ctx))
	defer context.AfterFunc(ctx, func() { time.AfterFunc(grace, func() { abort(context.Cause(ctx)) }) })()
	var helpers sync.WaitGroup
	defer helpers.Wait()
	defer abort(nil)

	p := process{client: c, sandbox: sandbox}
	restore := func() {}
	defer func() { restore() }()
	for event, err := range c.ExecStream(live, sandbox, r) {
		if err != nil {
			return p.abandon(live, err)
		}
		switch event.Type {
		case api.EventProcess:
			p.id = event.Process.ID
			if interactive {
				if restore, err = makeRaw(s.In); err != nil {
					abort(err)
				}
			}
			helpers.Go(func() { p.forwardInterrupt(ctx, live) })
			if r.Terminal != nil {
				helpers.Go(func() { p.forwardResizes(live, s, *r.Terminal) })
			}
			if r.Stdin {
				helpers.Go(func() {
					if err := p.forwardInput(live, s.In, interactive); err != nil {
						abort(err)
					}
				})
			}
		case api.EventExit:
			restore()
			return exitStatus(*event.Exit, s.Err), nil
		default:
			if err := show(event, s); err != nil {
				abort(err)
				return p.abandon(live, err)
			}
		}
	}
	return 0, errors.New("the command's stream ended with no exit status")
}

// process addresses a running command.
type process struct {
	client      *api.Client
	sandbox, id string
}

// abandon ends a Run that will see no exit. A command whose stream failed at the
// far end is left alone, so that its output can still be read.
func (p process) abandon(live context.Context, err error) (int, error) {
	if live.Err() == nil {
		switch code := api.CodeOf(err); {
		case p.id == "":
		case code == api.CodeProcessNotFound:
			err = errors.New("the sandbox no longer has the command; it was probably rolled back or booted anew")
		case code == "" || code == api.CodeSandboxPaused:
			err = fmt.Errorf("%w\nThe command was not stopped; for its output, use: kiln logs -f %s %s", err, p.sandbox, p.id)
		}
		return 0, err
	}
	if p.id != "" {
		p.signal(context.WithoutCancel(live), syscall.SIGKILL)
	}
	if err = context.Cause(live); errors.Is(err, syscall.EPIPE) {
		return 128 + int(syscall.SIGPIPE), nil
	}
	return 0, err
}

func (p process) forwardInterrupt(ctx, live context.Context) {
	select {
	case <-live.Done():
	case <-ctx.Done():
		interrupt := Interrupt{Signal: syscall.SIGTERM}
		errors.As(context.Cause(ctx), &interrupt)
		p.signal(live, interrupt.Signal)
	}
}

// signal tries to signal the command and all that it started, which may have ended.
func (p process) signal(ctx context.Context, sig syscall.Signal) {
	ctx, cancel := context.WithTimeout(ctx, signalTimeout)
	defer cancel()
	_ = p.client.Signal(ctx, p.sandbox, p.id, api.SignalRequest{Signal: strconv.Itoa(int(sig)), Group: true})
}

// show writes out what an event carries.
func show(event api.ProcessEvent, s Streams) (err error) {
	switch event.Type {
	case api.EventStdout:
		_, err = s.Out.Write(event.Data)
	case api.EventStderr:
		_, err = s.Err.Write(event.Data)
	case api.EventGap:
		end := "\n"
		if display.IsTerminal(s.Err) {
			end = "\r\n" // it may be raw
		}
		_, err = fmt.Fprintf(s.Err, "kiln: %d bytes of output left the sandbox's output log unread%s", event.Length, end)
	}
	return err
}

func exitStatus(exit api.Exit, notes io.Writer) int {
	if exit.TimedOut {
		fmt.Fprintln(notes, "kiln: the command timed out and was killed")
		return statusTimedOut
	}
	if exit.OutOfMemory {
		fmt.Fprintln(notes, "kiln: the sandbox ran out of memory; bake its template with more --memory")
	}
	if exit.Code < 0 || exit.Code > 255 { // only its low byte would count, and that may be zero
		return statusFailed
	}
	return exit.Code
}
