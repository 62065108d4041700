package mcptools

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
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
	ExitCode    int    `json:"exit_code"`
	Stdout      string `json:"stdout"`
	Stderr      string `json:"stderr"`
	TimedOut    bool   `json:"timed_out,omitempty"`
	OutOfMemory bool   `json:"out_of_memory,omitempty"`
}

func (t tools) run(ctx context.Context, in command) (result outcome, _ error) {
	request := api.ExecRequest{
		Shell: in.Script, Workdir: in.Workdir, User: in.User, TimeoutSeconds: cmp.Or(in.Timeout, defaultTimeout), IdempotencyKey: rand.Text(),
	}
	var stdout, stderr ends
	var process string
	for event, err := range t.node.ExecStream(ctx, in.ID, request) {
		if err != nil {
			if ctx.Err() != nil && process != "" {
				t.abandon(in.ID, process)
			}
			return result, err
		}
		switch event.Type {
		case api.EventProcess:
			process = event.Process.ID
		case api.EventStdout:
			stdout.add(event.Data)
		case api.EventStderr:
			stderr.add(event.Data)
		case api.EventGap:
			stdout.omitted += event.Length
		case api.EventExit:
			result = outcome{ExitCode: event.Exit.Code, TimedOut: event.Exit.TimedOut, OutOfMemory: event.Exit.OutOfMemory}
		}
	}
	result.Stdout, result.Stderr = stdout.String(), stderr.String()
	return result, nil
}

// abandon ends a command whose call was cancelled. If it cannot, the timeout will.
func (t tools) abandon(id, process string) {
	ctx, cancel := context.WithTimeout(context.Background(), 10*time.Second)
	defer cancel()
	_ = t.node.Signal(ctx, id, process, api.SignalRequest{Signal: "KILL", Group: true})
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
