package guest

import (
	"encoding/binary"
	"net/http"
	"testing"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol/process"
	"github.com/kilnvm/kiln/internal/guest/protocol/process/processconnect"
)

// frame wraps a message as the SDKs do for a stream.
func frame(message string) string {
	return string(binary.BigEndian.AppendUint32([]byte{0}, uint32(len(message)))) + message
}

func TestEnvdStartOnTheWire(t *testing.T) {
	l := newLocal(t)
	start := func(want, request string, headers ...string) {
		t.Helper()
		l.expect(t, 200, want, http.MethodPost, processconnect.ProcessStartProcedure, frame(request), append(headers, "Content-Type", "application/connect+json")...)
	}
	start(`"b2sK"`, `{"process":{"cmd":"/bin/sh","args":["-c","cat; echo $A"],"envs":{"A":"ok"},"cwd":"~"},"stdin":false,"fromTheFuture":1}`)
	start(`"pty":`, `{"process":{"cmd":"tty"},"pty":{"size":{"cols":80,"rows":24}}}`)
	start(`"exit status 3"`, `{"process":{"cmd":"sh","args":["-c","exit 3"]}}`)
	start(`"invalid_argument"`, `{"process":{"cmd":"true","cwd":"missing"}}`)
	start(`"unauthenticated"`, `{"process":{"cmd":"true"}}`, "Authorization", "Basic Z2hvc3Q6")
	start(`"deadline_exceeded"`, `{"process":{"cmd":"sleep","args":["600"]}}`, "Connect-Timeout-Ms", "300")
	eventually(t, "the deadline has killed the command", func() bool {
		list, err := l.processes.List(t.Context(), connect.NewRequest(&process.ListRequest{}))
		return err == nil && len(list.Msg.Processes) == 0
	})
}

func TestEnvdProcessLife(t *testing.T) {
	l, ctx := newLocal(t), t.Context()
	request := connect.NewRequest(&process.StartRequest{Tag: new("cat"), Process: &process.ProcessConfig{Cmd: "sh", Args: []string{"-c", "cat; echo closed; exec sleep 600"}}})
	request.Header().Set("Keepalive-Ping-Interval", "1")
	first, err := l.processes.Start(ctx, request)
	must(t, err)
	defer first.Close()
	first.Receive()
	byPID := &process.ProcessSelector{Selector: &process.ProcessSelector_Pid{Pid: first.Msg().GetEvent().GetStart().GetPid()}}
	byTag := &process.ProcessSelector{Selector: &process.ProcessSelector_Tag{Tag: "cat"}}
	if !first.Receive() || first.Msg().Event.GetKeepalive() == nil {
		t.Fatalf("no keepalive: %v, %v", first.Msg(), first.Err())
	}
	stdin := func(text string) *process.ProcessInput {
		return &process.ProcessInput{Input: &process.ProcessInput_Stdin{Stdin: []byte(text)}}
	}
	_, err = l.processes.SendInput(ctx, connect.NewRequest(&process.SendInputRequest{Process: byPID, Input: stdin("early")}))
	must(t, err)
	for first.Receive() && first.Msg().Event.GetData() == nil {
		t.Log("another keepalive")
	}

	second, err := l.processes.Connect(ctx, connect.NewRequest(&process.ConnectRequest{Process: byTag}))
	must(t, err)
	defer second.Close()
	second.Receive()
	next := func() *process.ProcessEvent { second.Receive(); return second.Msg().GetEvent() }
	opening := &process.StreamInputRequest{Event: &process.StreamInputRequest_Start{Start: &process.StreamInputRequest_StartEvent{Process: byPID}}}
	data := &process.StreamInputRequest{Event: &process.StreamInputRequest_Data{Data: &process.StreamInputRequest_DataEvent{Input: stdin("late")}}}
	inputs := l.processes.StreamInput(ctx)
	must(t, inputs.Send(opening))
	must(t, inputs.Send(data))
	equal(t, "output after Connect", string(next().GetData().GetStdout()), "late")
	_, err = inputs.CloseAndReceive()
	must(t, err)
	_, err = l.processes.CloseStdin(ctx, connect.NewRequest(&process.CloseStdinRequest{Process: byPID}))
	must(t, err)
	equal(t, "output after CloseStdin", string(next().GetData().GetStdout()), "closed\n")

	list, err := l.processes.List(ctx, connect.NewRequest(&process.ListRequest{}))
	must(t, err)
	equal(t, "listed", list.Msg.Processes[0].GetTag()+" "+list.Msg.Processes[0].Config.Cmd, "cat sh")
	kill := &process.SendSignalRequest{Process: byPID, Signal: process.Signal_SIGNAL_SIGKILL}
	_, err = l.processes.SendSignal(ctx, connect.NewRequest(kill))
	must(t, err)
	if end := next().GetEnd(); end.GetExitCode() != -1 || end.GetExited() {
		t.Errorf("end: %v", end)
	}
	_, err = l.processes.SendSignal(ctx, connect.NewRequest(kill))
	wantCode(t, "a second kill", err, connect.CodeNotFound)

	// A client whose request stays open must still learn that its input is futile.
	inputs = l.processes.StreamInput(ctx)
	must(t, inputs.Send(opening))
	must(t, inputs.Send(data))
	conn, err := inputs.Conn()
	must(t, err)
	wantCode(t, "input after the end", conn.Receive(&process.StreamInputResponse{}), connect.CodeNotFound)
}
