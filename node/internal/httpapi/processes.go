package httpapi

import (
	"context"
	"errors"
	"io"
	"net/http"
	"strconv"
	"strings"

	"connectrpc.com/connect"
	"github.com/danielgtaylor/huma/v2"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
)

// InProcess is the parameters of the routes of one process.
type InProcess struct {
	InSandbox
	Process string `path:"process"`
}

type toProcess[T any] struct {
	InProcess
	Body T
}

func (s *Server) processRoutes() {
	const all, one = sandboxPath + "/processes", sandboxPath + "/processes/{process}"
	events := linesOf[api.ProcessEvent](s)

	register(s, route{pattern: "POST " + sandboxPath + "/exec", id: "exec", scope: api.ScopeTenant, wakes: true, summary: "Run a command and collect its output"}, s.exec)
	register(s, route{pattern: "POST " + sandboxPath + "/exec/stream", id: "exec-stream", scope: api.ScopeTenant, wakes: true, summary: "Run a command and stream its output", response: events},
		func(ctx context.Context, in *execInput) (*huma.StreamResponse, error) {
			o, err := s.start(ctx, in, true)
			return s.relay(ctx, o, true), err
		})
	register(s, route{pattern: "POST " + all, id: "start-process", scope: api.ScopeTenant, wakes: true, summary: "Start a command and leave it running", status: http.StatusCreated},
		func(ctx context.Context, in *execInput) (*body[api.Process], error) {
			o, err := s.start(ctx, in, false)
			if err != nil {
				return nil, err
			}
			defer o.Close()
			return answer(o.process, o.each(false, func(api.ProcessEvent) bool { return false }))
		})
	register(s, route{pattern: "GET " + all, id: "list-processes", scope: api.ScopeTenant, wakes: true, summary: "List running and lately ended commands"},
		inGuest(s, api.CodeGuestError, listProcesses))
	register(s, route{pattern: "GET " + one, id: "get-process", scope: api.ScopeTenant, wakes: true, summary: "Describe a process"},
		inGuest(s, api.CodeProcessNotFound, getProcess))
	register(s, route{pattern: "GET " + one + "/output", id: "read-output", scope: api.ScopeTenant, wakes: true, summary: "Read output from an offset", response: events}, s.readOutput)
	register(s, route{pattern: "POST " + one + "/input", id: "write-input", scope: api.ScopeTenant, wakes: true, summary: "Write to standard input", request: bytesOf("application/octet-stream")},
		inGuest(s, api.CodeProcessNotFound, writeInput))
	register(s, route{pattern: "POST " + one + "/signal", id: "signal-process", scope: api.ScopeTenant, wakes: true, summary: "Send a signal"}, s.signal)
	register(s, route{pattern: "POST " + one + "/resize", id: "resize-terminal", scope: api.ScopeTenant, wakes: true, summary: "Resize the terminal"},
		inGuest(s, api.CodeProcessNotFound, func(call *guestCall, in *toProcess[api.TerminalSize]) (*nothing, error) {
			_, err := call.Exec.Resize(call.ctx, connect.NewRequest(&guestv1.ResizeRequest{Id: in.Process, Size: terminalSize(in.Body)}))
			return nil, err
		}))
}

func listProcesses(call *guestCall, _ *InSandbox) (*body[api.ProcessList], error) {
	response, err := call.Exec.List(call.ctx, connect.NewRequest(&guestv1.ListRequest{}))
	if err != nil {
		return nil, err
	}
	list := api.ProcessList{Processes: []api.Process{}}
	for _, p := range response.Msg.Processes {
		list.Processes = append(list.Processes, processOf(p))
	}
	return answer(list, nil)
}

func getProcess(call *guestCall, in *InProcess) (*body[api.Process], error) {
	response, err := call.Exec.Get(call.ctx, connect.NewRequest(&guestv1.GetRequest{Id: in.Process}))
	if err != nil {
		return nil, err
	}
	return answer(processOf(response.Msg), nil)
}

type readOutput struct {
	InProcess
	Offset int64 `query:"offset" minimum:"0"`
	Follow bool  `query:"follow" doc:"Go on until the process ends."`
	Quiet  bool  `query:"quiet" doc:"Send only the process and its exit."`
}

func (s *Server) readOutput(ctx context.Context, in *readOutput) (*huma.StreamResponse, error) {
	o, err := s.openOutput(ctx, in.ID, func(call *guestCall) (*connect.ServerStreamForClient[guestv1.Event], error) {
		return call.Exec.Output(call.ctx, connect.NewRequest(&guestv1.OutputRequest{Id: in.Process, Offset: uint64(in.Offset), Follow: in.Follow}))
	})
	if err != nil {
		return nil, err
	}
	o.quiet = in.Quiet
	return s.relay(ctx, o, in.Follow), nil
}

type inputStream struct {
	InProcess
	Unread
	Close bool `query:"close" doc:"Close standard input after the body."`
}

// writeInput passes each piece on as it comes, so one request can carry a whole
// interactive session.
func writeInput(call *guestCall, in *inputStream) (*nothing, error) {
	buffer := make([]byte, 256<<10)
	for {
		n, err := in.reader.Read(buffer)
		end := errors.Is(err, io.EOF)
		if err != nil && !end {
			return nil, api.Errorf(api.CodeInvalidRequest, "read the input: %v", err)
		}
		piece := &guestv1.InputRequest{Id: in.Process, Data: buffer[:n], Close: end && in.Close}
		if _, err := call.Exec.Input(call.ctx, connect.NewRequest(piece)); err != nil || end {
			return nil, err
		}
	}
}

func (s *Server) signal(ctx context.Context, in *toProcess[api.SignalRequest]) (*nothing, error) {
	number, err := strconv.Atoi(in.Body.Signal)
	if err != nil {
		number = int(unix.SignalNum("SIG" + strings.TrimPrefix(strings.ToUpper(in.Body.Signal), "SIG")))
	}
	if number < 1 || number > 64 {
		return nil, api.Errorf(api.CodeInvalidRequest, "%.40q is not a signal; use a name such as TERM, or a number from 1 to 64", in.Body.Signal)
	}
	call, err := s.callGuest(ctx, in.ID, api.CodeProcessNotFound)
	if err != nil {
		return nil, err
	}
	defer call.Close()
	_, err = call.Exec.Signal(call.ctx, connect.NewRequest(&guestv1.SignalRequest{Id: in.Process, Signal: int32(number), Group: in.Body.Group}))
	return nil, call.explain(err)
}
