package httpapi

import (
	"cmp"
	"context"
	"crypto/rand"
	"crypto/sha256"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"connectrpc.com/connect"
	"github.com/danielgtaylor/huma/v2"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/node/internal/sandbox"
)

type execInput struct {
	InSandbox
	Keyed
	Body api.ExecRequest
}

// startRequest checks an exec. The guest knows a repeat by its process id, which
// comes from the key, so the node remembers nothing and may restart in between.
func (in *execInput) startRequest(attach bool) (*connect.Request[guestv1.StartRequest], error) {
	r := in.Body
	if (len(r.Command) == 0) == (r.Shell == "") {
		return nil, api.Errorf(api.CodeInvalidRequest, `give either "command", a program and its arguments, or "shell", a script`)
	}
	if r.Input != "" && r.Stdin {
		return nil, api.Errorf(api.CodeInvalidRequest, `"input" is all of standard input; with "stdin", send it through the input call`)
	}
	if err := sandbox.CheckEnv(r.Env); err != nil {
		return nil, err
	}
	command := &guestv1.Command{
		Argv: r.Command, Env: r.Env, Workdir: r.Workdir, User: r.User, Stdin: r.Stdin, Input: []byte(r.Input),
		TimeoutMillis: int64(math.Ceil(r.TimeoutSeconds * 1000)),
	}
	if r.Shell != "" {
		command.Argv = []string{"/bin/sh", "-c", r.Shell}
	}
	if r.Terminal != nil {
		command.Terminal = terminalSize(*r.Terminal)
	}
	id := strings.ToLower(rand.Text()[:16])
	if in.Key != "" {
		id = fmt.Sprintf("%.12x", sha256.Sum256([]byte(in.Key)))
	}
	return connect.NewRequest(&guestv1.StartRequest{Id: cmp.Or(r.Name, id), Command: command, Attach: attach}), nil
}

func terminalSize(size api.TerminalSize) *guestv1.TerminalSize {
	return &guestv1.TerminalSize{Cols: uint32(size.Cols), Rows: uint32(size.Rows)}
}

// output is a guest's stream of events, whose first has arrived.
type output struct {
	*guestCall
	stream  *connect.ServerStreamForClient[guestv1.Event]
	process api.Process
	quiet   bool // only the exit is wanted
}

// openOutput waits for the first event, so that a refusal is an HTTP error.
func (s *Server) openOutput(ctx context.Context, id string, open func(*guestCall) (*connect.ServerStreamForClient[guestv1.Event], error)) (*output, error) {
	call, err := s.callGuest(ctx, id, api.CodeProcessNotFound)
	if err != nil {
		return nil, err
	}
	stream, err := open(call)
	if err == nil {
		if stream.Receive() && stream.Msg().GetProcess() != nil {
			return &output{guestCall: call, stream: stream, process: processOf(stream.Msg().GetProcess())}, nil
		}
		err = errors.Join(stream.Err(), errors.New("no process came"))
		defer stream.Close()
	}
	defer call.Close()
	return nil, call.explain(err)
}

func (s *Server) start(ctx context.Context, in *execInput, attach bool) (*output, error) {
	request, err := in.startRequest(attach)
	if err != nil {
		return nil, err
	}
	return s.openOutput(ctx, in.ID, func(call *guestCall) (*connect.ServerStreamForClient[guestv1.Event], error) {
		return call.Exec.Start(call.ctx, request)
	})
}

func (o *output) Close() {
	o.guestCall.Close()
	_ = o.stream.Close()
}

// each hands over the events after the first, until yield reports false. It reads to
// the stream's end, which lets the connection be used again.
func (o *output) each(mustExit bool, yield func(api.ProcessEvent) bool) error {
	exited := false
	for o.stream.Receive() {
		var event api.ProcessEvent
		switch e := o.stream.Msg().Event.(type) {
		case *guestv1.Event_Output:
			event = api.ProcessEvent{Type: api.EventStdout, Offset: int64(e.Output.GetOffset()), Length: int64(len(e.Output.GetData())), Data: e.Output.GetData()}
			if e.Output.GetStream() == guestv1.Stream_STREAM_STDERR {
				event.Type = api.EventStderr
			}
		case *guestv1.Event_Gap:
			event = api.ProcessEvent{Type: api.EventGap, Offset: int64(e.Gap.GetOffset()), Length: int64(e.Gap.GetLength())}
		case *guestv1.Event_Exit:
			event = api.ProcessEvent{Type: api.EventExit, Exit: exitOf(e.Exit)}
		default:
			continue
		}
		if exited || !yield(event) {
			return nil
		}
		exited = event.Exit != nil
	}
	if err := o.stream.Err(); !exited && (err != nil || mustExit) {
		return o.explain(errors.Join(err, errors.New("the stream ended before the process")))
	}
	return nil
}

// relay sends the stream on to the client.
func (s *Server) relay(ctx context.Context, o *output, mustExit bool) *huma.StreamResponse {
	return lines(func(send func(any) bool) {
		defer o.Close()
		send(api.ProcessEvent{Type: api.EventProcess, Process: &o.process})
		if err := o.each(mustExit, func(event api.ProcessEvent) bool { return o.quiet && event.Exit == nil || send(event) }); err != nil {
			send(api.ProcessEvent{Type: api.EventError, Error: s.problem(ctx, err)})
		}
	})
}

func processOf(p *guestv1.Process) api.Process {
	return api.Process{
		ID: p.GetId(), PID: int(p.GetPid()), Command: p.GetArgv(), User: p.GetUser(), Terminal: p.GetTerminal(),
		StartedAt:   time.Unix(0, p.GetStartedUnixNanos()).UTC(),
		FirstOffset: int64(p.GetFirstOffset()), NextOffset: int64(p.GetNextOffset()), Exit: exitOf(p.GetExit()),
	}
}

func exitOf(e *guestv1.Exit) *api.Exit {
	if e == nil {
		return nil
	}
	return &api.Exit{Code: int(e.Code), Signal: int(e.Signal), TimedOut: e.TimedOut, OutOfMemory: e.OutOfMemory}
}
