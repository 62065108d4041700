package api

import (
	"context"
	"crypto/rand"
	"errors"
	"io"
	"iter"
	"net/http"
	"net/url"
	"strconv"
)

// Exec runs a command to its end. A command that fails is not an error: see the
// result's Code.
func (c *Client) Exec(ctx context.Context, id string, r ExecRequest) (*ExecResult, error) {
	return call[ExecResult](ctx, c, request{method: http.MethodPost, path: sandboxPath(id, "exec"), value: r, key: r.IdempotencyKey})
}

// ExecStream runs a command and yields its events: the process, its output, and
// last its exit or else an error. It reattaches when its connection breaks or the
// node restarts, and then neither repeats output nor runs the command twice.
// Leaving the loop leaves the command running.
func (c *Client) ExecStream(ctx context.Context, id string, r ExecRequest) iter.Seq2[ProcessEvent, error] {
	if r.IdempotencyKey == "" {
		r.IdempotencyKey = rand.Text()
	}
	start := request{method: http.MethodPost, path: sandboxPath(id, "exec", "stream"), value: r, key: r.IdempotencyKey}
	return sequence(func(emit func(ProcessEvent) error) error {
		out := &output{client: c, sandbox: id, follow: true, emit: emit}
		return c.persist(ctx, false, func(advanced func()) error {
			if out.process == nil {
				return out.read(ctx, start, advanced)
			}
			return out.read(ctx, out.request(out.process.ID), advanced)
		})
	})
}

// Output yields a process and then its output from offset on. Without follow it
// stops at what has been written so far. With follow it is like ExecStream.
func (c *Client) Output(ctx context.Context, id, process string, offset int64, follow bool) iter.Seq2[ProcessEvent, error] {
	return sequence(func(emit func(ProcessEvent) error) error {
		out := &output{client: c, sandbox: id, offset: offset, follow: follow, emit: emit}
		attach := func(advanced func()) error { return out.read(ctx, out.request(process), advanced) }
		if !follow {
			return attach(func() {})
		}
		return c.persist(ctx, false, attach)
	})
}

// Wait returns once a process has ended, and fetches none of its output. It reattaches as
// ExecStream does.
func (c *Client) Wait(ctx context.Context, id, process string) (exit *Exit, err error) {
	out := &output{client: c, sandbox: id, follow: true, emit: func(e ProcessEvent) error {
		exit = e.Exit
		return nil
	}}
	r := out.request(process)
	r.query.Set("quiet", "true")
	err = c.persist(ctx, false, func(advanced func()) error { return out.read(ctx, r, advanced) })
	return exit, err
}

// output is a reader's place in a process's output, across connections.
type output struct {
	client  *Client
	sandbox string
	follow  bool
	emit    func(ProcessEvent) error

	process *Process // as first announced
	offset  int64    // of the next byte to emit
}

func (o *output) request(process string) request {
	return request{
		method: http.MethodGet,
		path:   sandboxPath(o.sandbox, "processes", process, "output"),
		query:  url.Values{"offset": {strconv.FormatInt(o.offset, 10)}, "follow": {strconv.FormatBool(o.follow)}},
	}
}

// read emits the events of one connection, and returns nil only if none is missing.
func (o *output) read(ctx context.Context, r request, advanced func()) error {
	exited := false
	err := stream(ctx, o.client, r, func(e ProcessEvent) error {
		switch e.Type {
		case EventProcess:
			if e.Process == nil {
				return o.client.garbled(errors.New("a process event with no process"))
			}
			if o.process != nil {
				return nil
			}
			o.process = e.Process
		case EventStdout, EventStderr:
			o.offset = e.Offset + int64(len(e.Data))
			advanced()
		case EventGap:
			o.offset = e.Offset + e.Length
			advanced()
		case EventExit:
			if e.Exit == nil {
				return o.client.garbled(errors.New("an exit event with no exit"))
			}
			exited = true
		case EventError:
			if e.Error == nil {
				return o.client.garbled(errors.New("an error event with no error"))
			}
			return e.Error
		}
		return o.emit(e)
	})
	switch {
	case exited:
		return nil
	case err != nil:
		return err
	case o.follow || o.process == nil || o.process.Exit != nil || o.offset < o.process.NextOffset:
		return o.client.broken(ctx, io.ErrUnexpectedEOF)
	}
	return nil
}

// StartProcess starts a command and does not wait for it.
func (c *Client) StartProcess(ctx context.Context, id string, r ExecRequest) (*Process, error) {
	return call[Process](ctx, c, request{method: http.MethodPost, path: sandboxPath(id, "processes"), value: r, key: r.IdempotencyKey})
}

// ListProcesses returns the commands that a sandbox remembers, oldest first.
func (c *Client) ListProcesses(ctx context.Context, id string) ([]Process, error) {
	list, err := callValue[ProcessList](ctx, c, request{method: http.MethodGet, path: sandboxPath(id, "processes")})
	return list.Processes, err
}

// GetProcess describes a process.
func (c *Client) GetProcess(ctx context.Context, id, process string) (*Process, error) {
	return call[Process](ctx, c, request{method: http.MethodGet, path: sandboxPath(id, "processes", process)})
}

// Input streams r, which may be nil, to a process's standard input or terminal.
// With closeAfter the process then reads the end of its input.
func (c *Client) Input(ctx context.Context, id, process string, r io.Reader, closeAfter bool) error {
	return c.do(ctx, request{
		method: http.MethodPost, path: sandboxPath(id, "processes", process, "input"),
		query: url.Values{"close": {strconv.FormatBool(closeAfter)}},
		body:  r, mediaType: mediaBytes,
	})
}

// Signal signals a process.
func (c *Client) Signal(ctx context.Context, id, process string, r SignalRequest) error {
	return c.do(ctx, request{method: http.MethodPost, path: sandboxPath(id, "processes", process, "signal"), value: r})
}

// Resize changes the size of a process's terminal.
func (c *Client) Resize(ctx context.Context, id, process string, size TerminalSize) error {
	return c.do(ctx, request{method: http.MethodPost, path: sandboxPath(id, "processes", process, "resize"), value: size})
}
