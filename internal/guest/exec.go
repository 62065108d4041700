package guest

import (
	"context"
	"errors"
	"fmt"
	"math"
	"strings"
	"time"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/command"
	"github.com/kilnvm/kiln/internal/guest/outputlog"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
)

const (
	maxIDLength = 256
	maxSignal   = 64
	maxMillis   = math.MaxInt64 / int64(time.Millisecond)
)

// execService is the Exec service of guest.proto.
type execService struct{ commands *command.Table }

func (s execService) Start(ctx context.Context, req *connect.Request[guestv1.StartRequest], stream *connect.ServerStream[guestv1.Event]) error {
	c := req.Msg.GetCommand()
	if req.Msg.Id == "" || len(req.Msg.Id) > maxIDLength {
		return invalid("the process id must have 1 to %d bytes", maxIDLength)
	}
	if c.GetTimeoutMillis() < 0 {
		return invalid("the timeout is negative; zero means none")
	}
	spec := command.Spec{
		ID: req.Msg.Id, Argv: c.GetArgv(), Env: c.GetEnv(), Workdir: c.GetWorkdir(), User: c.GetUser(), Stdin: c.GetStdin(),
		Input: c.GetInput(), Timeout: time.Duration(min(c.GetTimeoutMillis(), maxMillis)) * time.Millisecond,
	}
	if size := c.GetTerminal(); size != nil {
		spec.Terminal = &command.Size{Cols: size.Cols, Rows: size.Rows}
	}
	p, reader, err := s.commands.Start(ctx, spec)
	if err != nil {
		return execError(err)
	}
	defer reader.Close()
	if err := sendProcess(stream, describe(p)); err != nil || !req.Msg.Attach {
		return err
	}
	return follow(ctx, stream, p, reader, math.MaxUint64)
}

func (s execService) Output(ctx context.Context, req *connect.Request[guestv1.OutputRequest], stream *connect.ServerStream[guestv1.Event]) error {
	p, err := s.find(req.Msg.Id)
	if err != nil {
		return err
	}
	reader := p.Output.Attach(req.Msg.Offset)
	defer reader.Close()
	info := describe(p)
	if req.Msg.Offset > info.NextOffset {
		return connect.NewError(connect.CodeOutOfRange,
			fmt.Errorf("offset %d is past the end of the output, which is at %d", req.Msg.Offset, info.NextOffset))
	}
	if err := sendProcess(stream, info); err != nil {
		return err
	}
	if req.Msg.Follow || info.Exit != nil {
		return follow(ctx, stream, p, reader, math.MaxUint64)
	}
	if req.Msg.Offset == info.NextOffset {
		return nil
	}
	return follow(ctx, stream, p, reader, info.NextOffset)
}

func sendProcess(stream *connect.ServerStream[guestv1.Event], info *guestv1.Process) error {
	return stream.Send(&guestv1.Event{Event: &guestv1.Event_Process{Process: info}})
}

// follow sends the output log until it reaches end or the process's exit.
func follow(ctx context.Context, stream *connect.ServerStream[guestv1.Event], p *command.Process, reader *outputlog.Reader, end uint64) error {
	for {
		piece, state := reader.Next()
		event := &guestv1.Event{}
		switch {
		case state == outputlog.Ended:
			return stream.Send(&guestv1.Event{Event: &guestv1.Event_Exit{Exit: describeExit(p)}})
		case state == outputlog.Empty:
			select {
			case <-reader.Ready():
				continue
			case <-ctx.Done():
				return ctx.Err()
			}
		case piece.Lost > 0:
			event.Event = &guestv1.Event_Gap{Gap: &guestv1.Gap{Offset: piece.Offset, Length: piece.Lost}}
		default:
			output := &guestv1.Output{Stream: guestv1.Stream_STREAM_STDOUT, Offset: piece.Offset, Data: piece.Data}
			if piece.Stream == outputlog.Stderr {
				output.Stream = guestv1.Stream_STREAM_STDERR
			}
			event.Event = &guestv1.Event_Output{Output: output}
		}
		if err := stream.Send(event); err != nil || piece.Offset+piece.Lost+uint64(len(piece.Data)) >= end {
			return err
		}
	}
}

func (s execService) Get(_ context.Context, req *connect.Request[guestv1.GetRequest]) (*connect.Response[guestv1.Process], error) {
	p, err := s.find(req.Msg.Id)
	if err != nil {
		return nil, err
	}
	return connect.NewResponse(describe(p)), nil
}

func (s execService) List(context.Context, *connect.Request[guestv1.ListRequest]) (*connect.Response[guestv1.ListResponse], error) {
	list := &guestv1.ListResponse{}
	for _, p := range s.commands.List() {
		list.Processes = append(list.Processes, describe(p))
	}
	return connect.NewResponse(list), nil
}

func (s execService) Input(ctx context.Context, req *connect.Request[guestv1.InputRequest]) (*connect.Response[guestv1.InputResponse], error) {
	p, err := s.find(req.Msg.Id)
	if err != nil {
		return nil, err
	}
	if err = p.Write(ctx, req.Msg.Data); err == nil && req.Msg.Close {
		err = p.CloseInput(ctx)
	}
	return reply[guestv1.InputResponse](err)
}

func (s execService) Resize(_ context.Context, req *connect.Request[guestv1.ResizeRequest]) (*connect.Response[guestv1.ResizeResponse], error) {
	p, err := s.find(req.Msg.Id)
	if err != nil {
		return nil, err
	}
	return reply[guestv1.ResizeResponse](p.Resize(command.Size{Cols: req.Msg.Size.GetCols(), Rows: req.Msg.Size.GetRows()}))
}

func (s execService) Signal(_ context.Context, req *connect.Request[guestv1.SignalRequest]) (*connect.Response[guestv1.SignalResponse], error) {
	if req.Msg.Signal < 1 || req.Msg.Signal > maxSignal {
		return nil, invalid("signal %d is not between 1 and %d", req.Msg.Signal, maxSignal)
	}
	p, err := s.find(req.Msg.Id)
	if err != nil {
		return nil, err
	}
	send := p.Signal
	if req.Msg.Group {
		send = p.SignalGroup
	}
	return reply[guestv1.SignalResponse](send(unix.Signal(req.Msg.Signal)))
}

func (s execService) find(id string) (*command.Process, error) {
	if p := s.commands.Get(id); p != nil {
		return p, nil
	}
	return nil, connect.NewError(connect.CodeNotFound,
		fmt.Errorf("no process %q; of those that have ended, the last %d are remembered", id, command.MaxFinished))
}

func describe(p *command.Process) *guestv1.Process {
	info := &guestv1.Process{
		Id: p.ID, Pid: uint32(p.PID), Argv: p.Argv, User: strings.ToValidUTF8(p.User, "\ufffd"), Terminal: p.Terminal,
		StartedUnixNanos: p.Started.UnixNano(), Exit: describeExit(p),
	}
	// These are read after the exit, so that with one they are final.
	info.FirstOffset, info.NextOffset = p.Output.Bounds()
	return info
}

func describeExit(p *command.Process) *guestv1.Exit {
	exit, ended := p.Exit()
	if !ended {
		return nil
	}
	return &guestv1.Exit{
		Code: int32(exit.Code), Signal: int32(exit.Signal), TimedOut: exit.TimedOut,
		OutOfMemory: exit.OutOfMemory, UnixNanos: exit.Time.UnixNano(),
	}
}

// reply answers a call whose response is empty.
func reply[T any](err error) (*connect.Response[T], error) {
	if err != nil {
		return nil, execError(err)
	}
	return connect.NewResponse(new(T)), nil
}

func invalid(format string, args ...any) error {
	return connect.NewError(connect.CodeInvalidArgument, fmt.Errorf(format, args...))
}

var startReasons = map[command.Reason]guestv1.StartFailure_Reason{
	command.NotFound:      guestv1.StartFailure_REASON_PROGRAM_NOT_FOUND,
	command.NotExecutable: guestv1.StartFailure_REASON_PROGRAM_NOT_EXECUTABLE,
	command.UnknownUser:   guestv1.StartFailure_REASON_UNKNOWN_USER,
	command.BadWorkdir:    guestv1.StartFailure_REASON_BAD_WORKDIR,
	command.Exhausted:     guestv1.StartFailure_REASON_EXHAUSTED,
}

func execError(err error) error {
	var start *command.StartError
	switch {
	case errors.As(err, &start):
		code := connect.CodeInvalidArgument
		if start.Reason == command.Exhausted {
			code = connect.CodeResourceExhausted
		}
		failure := connect.NewError(code, err)
		if detail, err := connect.NewErrorDetail(&guestv1.StartFailure{Reason: startReasons[start.Reason]}); err == nil {
			failure.AddDetail(detail)
		}
		return failure
	case errors.Is(err, command.ErrConflict):
		return connect.NewError(connect.CodeAlreadyExists, err)
	case errors.Is(err, command.ErrEnded), errors.Is(err, command.ErrInputClosed), errors.Is(err, command.ErrNoTerminal):
		return connect.NewError(connect.CodeFailedPrecondition, err)
	}
	return err // connect knows a context's errors
}
