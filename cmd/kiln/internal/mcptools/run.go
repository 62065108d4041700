package mcptools

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"iter"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
)

const (
	// maxEnd is how much of each end of a stream is kept.
	maxEnd         = 8 << 10
	defaultTimeout = 120
)

type command struct {
	inSandbox
	Script  string  `json:"command" jsonschema:"A script for /bin/sh."`
	Workdir string  `json:"workdir,omitempty"`
	User    string  `json:"user,omitempty" jsonschema:"Such as root."`
	Timeout float64 `json:"timeout_seconds,omitempty" jsonschema:"Then it is killed; 120 by default."`
}

type outcome struct {
	ExitCode    *int   `json:"exit_code,omitempty" jsonschema:"Absent while it is running."`
	Stdout      string `json:"stdout"`
	Stderr      string `json:"stderr"`
	TimedOut    bool   `json:"timed_out,omitempty"`
	OutOfMemory bool   `json:"out_of_memory,omitempty"`

	Running    bool   `json:"running,omitempty" jsonschema:"It has not ended. Give process_id and next_offset to wait_command."`
	ProcessID  string `json:"process_id,omitempty"`
	NextOffset int64  `json:"next_offset,omitempty"`
}

type inProcess struct {
	inSandbox
	Process string `json:"process_id"`
}

func (t tools) run(ctx context.Context, in command) (outcome, error) {
	request := api.ExecRequest{
		Shell: in.Script, Workdir: in.Workdir, User: in.User, TimeoutSeconds: cmp.Or(in.Timeout, defaultTimeout), IdempotencyKey: rand.Text(),
	}
	result, err := t.follow(ctx, 0, func(ctx context.Context) events { return t.node.ExecStream(ctx, in.ID, request) })
	if ctx.Err() != nil && result.ProcessID != "" {
		// The agent has never heard of the process. If this fails, the timeout will end it.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
		defer cancel()
		_, _ = t.kill(ctx, inProcess{in.inSandbox, result.ProcessID})
	}
	return result, err
}

func (t tools) wait(ctx context.Context, in struct {
	inProcess
	Offset int64 `json:"offset,omitempty" jsonschema:"The next_offset of the call before."`
}) (outcome, error) {
	return t.follow(ctx, in.Offset, func(ctx context.Context) events { return t.node.Output(ctx, in.ID, in.Process, in.Offset, true) })
}

type killed struct {
	Killed bool `json:"killed"`
}

func (t tools) kill(ctx context.Context, in inProcess) (killed, error) {
	return killed{true}, t.node.Signal(ctx, in.ID, in.Process, api.SignalRequest{Signal: "KILL", Group: true})
}

type events = iter.Seq2[api.ProcessEvent, error]

// follow collects a command's output from offset on, until it ends or t.Wait is over. A
// sandbox may take longer to resume; the wait then lasts until there is a process to name.
func (t tools) follow(ctx context.Context, offset int64, open func(context.Context) events) (outcome, error) {
	waiting, leave := context.WithCancel(ctx)
	defer leave()
	deadline, result := time.Now().Add(t.Wait), outcome{Running: true, NextOffset: offset}
	var stdout, stderr ends
	for event, err := range open(waiting) {
		if err != nil && (waiting.Err() == nil || ctx.Err() != nil) {
			return result, err
		}
		switch event.Type {
		case api.EventProcess:
			result.ProcessID = event.Process.ID
			time.AfterFunc(time.Until(deadline), leave)
		case api.EventStdout:
			stdout.add(event.Data)
		case api.EventStderr:
			stderr.add(event.Data)
		case api.EventGap:
			stdout.omitted += event.Length
		case api.EventExit:
			result = outcome{ExitCode: &event.Exit.Code, TimedOut: event.Exit.TimedOut, OutOfMemory: event.Exit.OutOfMemory}
		}
		if result.Running {
			result.NextOffset = max(result.NextOffset, event.Offset+max(event.Length, int64(len(event.Data))))
		}
	}
	result.Stdout, result.Stderr = stdout.String(), stderr.String()
	return result, nil
}

// ends keeps the start and the end of a stream.
type ends struct {
	head, tail []byte
	omitted    int64
}

func (e *ends) add(data []byte) {
	room := min(maxEnd-len(e.head), len(data))
	e.head, e.tail = append(e.head, data[:room]...), append(e.tail, data[room:]...)
	if over := len(e.tail) - maxEnd; over > 0 {
		e.tail, e.omitted = e.tail[over:], e.omitted+int64(over)
	}
}

func (e *ends) String() string {
	gap := ""
	if e.omitted > 0 {
		gap = fmt.Sprintf("\n[%d bytes left out; send the output to a file to read all of it]\n", e.omitted)
	}
	return strings.ToValidUTF8(string(e.head)+gap+string(e.tail), "\ufffd")
}
