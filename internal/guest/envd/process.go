package envd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"math"
	"net/http"
	"slices"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/command"
	"github.com/kilnvm/kiln/internal/guest/outputlog"
	"github.com/kilnvm/kiln/internal/guest/protocol/process"
)

type processService struct {
	callers
	commands *command.Table
}

func (s processService) Start(ctx context.Context, req *connect.Request[process.StartRequest], stream *connect.ServerStream[process.StartResponse]) error {
	who, err := s.ofRPC(req.Header())
	if err != nil {
		return err
	}
	config := req.Msg.GetProcess()
	spec := command.Spec{
		Argv: append([]string{config.GetCmd()}, config.GetArgs()...), Env: config.GetEnvs(),
		User: userName(req.Header()), Tag: req.Msg.GetTag(), Stdin: req.Msg.Stdin == nil || *req.Msg.Stdin,
	}
	if config.GetCwd() != "" {
		spec.Workdir = who.resolve(config.GetCwd())
	}
	if req.Msg.Pty != nil {
		spec.Terminal = new(terminalSize(req.Msg.Pty))
	}
	if deadline, ok := ctx.Deadline(); ok {
		spec.Timeout = max(time.Until(deadline), 1)
	}
	p, reader, err := s.commands.Start(ctx, spec)
	if err != nil {
		return rpcError(err)
	}
	defer reader.Close()
	return follow(ctx, req.Header(), p, reader, func(event *process.ProcessEvent) error {
		return stream.Send(&process.StartResponse{Event: event})
	})
}

func terminalSize(pty *process.PTY) command.Size {
	return command.Size{Cols: pty.GetSize().GetCols(), Rows: pty.GetSize().GetRows()}
}

// Connect also finds a process that has ended, and then sends just its end.
func (s processService) Connect(ctx context.Context, req *connect.Request[process.ConnectRequest], stream *connect.ServerStream[process.ConnectResponse]) error {
	p, err := s.find(req.Msg.Process)
	if err != nil {
		return err
	}
	reader := p.Output.Attach(math.MaxUint64)
	defer reader.Close()
	return follow(ctx, req.Header(), p, reader, func(event *process.ProcessEvent) error {
		return stream.Send(&process.ConnectResponse{Event: event})
	})
}

func follow(ctx context.Context, header http.Header, p *command.Process, reader *outputlog.Reader, send func(*process.ProcessEvent) error) error {
	idle := newKeepalives(header)
	defer idle.Stop()
	err := send(&process.ProcessEvent{Event: &process.ProcessEvent_Start{Start: &process.ProcessEvent_StartEvent{Pid: uint32(p.PID)}}})
	for err == nil && ctx.Err() == nil {
		switch piece, state := reader.Next(); {
		case state == outputlog.Ended:
			return sendEnd(p, send)
		case state == outputlog.Empty:
			select {
			case <-reader.Ready():
			case <-ctx.Done():
			case <-idle.C:
				err = send(&process.ProcessEvent{Event: &process.ProcessEvent_Keepalive{Keepalive: &process.ProcessEvent_KeepAlive{}}})
				idle.postpone()
			}
		case piece.Lost == 0: // envd has no word for a gap
			err = send(&process.ProcessEvent{Event: &process.ProcessEvent_Data{Data: dataEvent(p, piece)}})
			idle.postpone()
		}
	}
	return cmp.Or(err, ctx.Err())
}

func dataEvent(p *command.Process, piece outputlog.Piece) *process.ProcessEvent_DataEvent {
	switch {
	case p.Terminal:
		return &process.ProcessEvent_DataEvent{Output: &process.ProcessEvent_DataEvent_Pty{Pty: piece.Data}}
	case piece.Stream == outputlog.Stderr:
		return &process.ProcessEvent_DataEvent{Output: &process.ProcessEvent_DataEvent_Stderr{Stderr: piece.Data}}
	}
	return &process.ProcessEvent_DataEvent{Output: &process.ProcessEvent_DataEvent_Stdout{Stdout: piece.Data}}
}

// outOfMemoryNote is the last of a command's stderr, since that is all that Python's SDK puts
// in the text of its exception.
const outOfMemoryNote = "kiln: the sandbox ran out of memory; build its template with more\n"

func sendEnd(p *command.Process, send func(*process.ProcessEvent) error) error {
	exit, _ := p.Exit()
	if exit.OutOfMemory && !exit.TimedOut && !p.Terminal {
		note := dataEvent(p, outputlog.Piece{Stream: outputlog.Stderr, Data: []byte(outOfMemoryNote)})
		if err := send(&process.ProcessEvent{Event: &process.ProcessEvent_Data{Data: note}}); err != nil {
			return err
		}
	}
	return send(&process.ProcessEvent{Event: &process.ProcessEvent_End{End: endEvent(exit)}})
}

func endEvent(exit command.Exit) *process.ProcessEvent_EndEvent {
	end := &process.ProcessEvent_EndEvent{ExitCode: int32(exit.Code), Exited: true, Status: fmt.Sprintf("exit status %d", exit.Code)}
	if exit.Signal != 0 {
		end.ExitCode, end.Exited, end.Status = -1, false, "signal: "+exit.Signal.String()
	}
	switch {
	case exit.TimedOut:
		end.Error = new(end.Status + " (timed out)")
	case exit.OutOfMemory:
		end.Error = new(end.Status + " (out of memory)")
	case end.ExitCode != 0:
		end.Error = new(end.Status)
	}
	return end
}

// find prefers a running process, then the latest: pids and tags are reused.
func (s processService) find(selector *process.ProcessSelector) (*command.Process, error) {
	pid, tag := int(selector.GetPid()), selector.GetTag()
	var found *command.Process
	for _, p := range slices.Backward(s.commands.List()) {
		if p.PID != pid && (tag == "" || p.Tag != tag) {
			continue
		}
		if _, ended := p.Exit(); !ended {
			return p, nil
		}
		found = cmp.Or(found, p)
	}
	switch {
	case found != nil:
		return found, nil
	case tag != "":
		return nil, connect.NewError(connect.CodeNotFound, fmt.Errorf("no process has the tag %q", tag))
	}
	return nil, connect.NewError(connect.CodeNotFound, fmt.Errorf("no process has the pid %d", pid))
}

func (s processService) List(context.Context, *connect.Request[process.ListRequest]) (*connect.Response[process.ListResponse], error) {
	list := &process.ListResponse{}
	for _, p := range s.commands.List() {
		spec, running := p.Spec()
		if !running {
			continue
		}
		info := &process.ProcessInfo{Pid: uint32(p.PID), Config: &process.ProcessConfig{Cmd: spec.Argv[0], Args: spec.Argv[1:], Envs: spec.Env}}
		if spec.Workdir != "" {
			info.Config.Cwd = new(text(spec.Workdir))
		}
		if spec.Tag != "" {
			info.Tag = &spec.Tag
		}
		list.Processes = append(list.Processes, info)
	}
	return connect.NewResponse(list), nil
}

func (s processService) SendInput(ctx context.Context, req *connect.Request[process.SendInputRequest]) (*connect.Response[process.SendInputResponse], error) {
	p, err := s.find(req.Msg.Process)
	if err != nil {
		return nil, err
	}
	return reply(&process.SendInputResponse{}, write(ctx, p, req.Msg.Input))
}

func write(ctx context.Context, p *command.Process, input *process.ProcessInput) error {
	switch {
	case len(input.GetPty()) > 0 && !p.Terminal:
		return command.ErrNoTerminal
	case len(input.GetPty()) > 0:
		return p.Write(ctx, input.GetPty())
	}
	return p.Write(ctx, input.GetStdin())
}

type bodyKey struct{}

// withOpenBody lets a handler answer a client that has not ended its request.
// An HTTP/1.1 server otherwise waits for the rest of the body first.
func withOpenBody(next http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		abandon := func() { _ = http.NewResponseController(w).SetReadDeadline(time.Unix(1, 0)) }
		w.Header().Set("Connection", "close")
		next.ServeHTTP(w, r.WithContext(context.WithValue(r.Context(), bodyKey{}, abandon)))
	})
}

func (s processService) StreamInput(ctx context.Context, stream *connect.ClientStream[process.StreamInputRequest]) (_ *connect.Response[process.StreamInputResponse], err error) {
	defer func() {
		if abandon, ok := ctx.Value(bodyKey{}).(func()); ok && err != nil {
			abandon()
		}
	}()
	var p *command.Process
	for err == nil && stream.Receive() {
		switch message := stream.Msg(); {
		case message.GetStart() != nil:
			p, err = s.find(message.GetStart().Process)
		case message.GetData() != nil && p == nil:
			err = rpcError(refuse("the stream must open with a start event"))
		case message.GetData() != nil:
			err = rpcError(write(ctx, p, message.GetData().Input))
		}
	}
	if err = cmp.Or(err, stream.Err()); err != nil {
		return nil, err
	}
	return connect.NewResponse(&process.StreamInputResponse{}), nil
}

func (s processService) CloseStdin(ctx context.Context, req *connect.Request[process.CloseStdinRequest]) (*connect.Response[process.CloseStdinResponse], error) {
	p, err := s.find(req.Msg.Process)
	if err != nil {
		return nil, err
	}
	if p.Terminal {
		return nil, rpcError(refuse("a terminal's input cannot be closed; send it Ctrl-D (0x04)"))
	}
	return reply(&process.CloseStdinResponse{}, p.CloseInput(ctx))
}

func (s processService) SendSignal(_ context.Context, req *connect.Request[process.SendSignalRequest]) (*connect.Response[process.SendSignalResponse], error) {
	signal := req.Msg.Signal
	if signal != process.Signal_SIGNAL_SIGKILL && signal != process.Signal_SIGNAL_SIGTERM {
		return nil, rpcError(refuse("the signal must be SIGNAL_SIGKILL or SIGNAL_SIGTERM"))
	}
	p, err := s.find(req.Msg.Process)
	if err != nil {
		return nil, err
	}
	return reply(&process.SendSignalResponse{}, p.Signal(unix.Signal(signal)))
}

func (s processService) Update(_ context.Context, req *connect.Request[process.UpdateRequest]) (*connect.Response[process.UpdateResponse], error) {
	p, err := s.find(req.Msg.Process)
	if err != nil {
		return nil, err
	}
	if req.Msg.Pty != nil {
		err = p.Resize(terminalSize(req.Msg.Pty))
	}
	return reply(&process.UpdateResponse{}, err)
}

func isContextError(err error) bool {
	return errors.Is(err, context.Canceled) || errors.Is(err, context.DeadlineExceeded)
}
