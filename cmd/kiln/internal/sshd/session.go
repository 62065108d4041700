package sshd

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"sync/atomic"
	"time"

	"golang.org/x/crypto/ssh"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/attach"
	"github.com/kilnvm/kiln/internal/display"
	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// A session is one channel, and the command that it runs.
type session struct {
	target
	channel ssh.Channel
	request api.ExecRequest
	process atomic.Pointer[api.Process] // set while the command runs
	size    atomic.Pointer[api.TerminalSize]
}

// serveSession answers the requests of RFC 4254, section 6.
func (t target) serveSession(ctx context.Context, asked ssh.NewChannel) {
	channel, requests, err := asked.Accept()
	if err != nil {
		return
	}
	s := &session{target: t, channel: channel, request: api.ExecRequest{User: t.user, Stdin: true, Env: map[string]string{}}}
	ctx, cancel := context.WithCancel(ctx)
	var ended chan struct{} // made when the command starts
	for request := range requests {
		var commands [][]string
		ok := s.control(ctx, request)
		if !ok && ended == nil {
			commands = commandsFor(request)
			ok = commands != nil || s.prepare(request)
		}
		if _ = request.Reply(ok, nil); commands != nil {
			ended = make(chan struct{})
			go func() {
				defer close(ended)
				s.finish(s.run(ctx, commands))
			}()
		}
	}
	if cancel(); ended != nil {
		<-ended
	}
}

// commandsFor returns the commands that a request starts, of which the first that exists is run.
func commandsFor(request *ssh.Request) [][]string {
	var payload struct{ Text string }
	switch _ = ssh.Unmarshal(request.Payload, &payload); {
	case request.Type == "shell":
		return [][]string{{"bash", "-l"}, {"/bin/sh", "-l"}}
	case request.Type == "exec":
		return [][]string{{"bash", "-c", payload.Text}, {"/bin/sh", "-c", payload.Text}}
	case request.Type == "subsystem" && payload.Text == "sftp":
		return [][]string{{protocol.AgentPath, protocol.SFTPArgument}}
	}
	return nil
}

// prepare takes a request that comes before the command.
func (s *session) prepare(request *ssh.Request) bool {
	var variable struct{ Name, Value string }
	var terminal struct {
		Term                      string
		Cols, Rows, Width, Height uint32
		Modes                     string
	}
	switch {
	case request.Type == "env" && ssh.Unmarshal(request.Payload, &variable) == nil:
		// OpenSSH offers its own locale unasked, which few images have.
		if variable.Name == "LANG" || strings.HasPrefix(variable.Name, "LC_") {
			return false
		}
		s.request.Env[variable.Name] = variable.Value
	case request.Type == "pty-req" && ssh.Unmarshal(request.Payload, &terminal) == nil:
		s.request.Env["TERM"] = "xterm-256color" // few images describe the user's own
		s.size.Store(&api.TerminalSize{Cols: int(terminal.Cols), Rows: int(terminal.Rows)})
	default:
		return false
	}
	return true
}

// control takes a request for the command itself.
func (s *session) control(ctx context.Context, request *ssh.Request) bool {
	var size struct{ Cols, Rows, Width, Height uint32 }
	var signal struct{ Name string }
	switch {
	case request.Type == "window-change" && s.size.Load() != nil && ssh.Unmarshal(request.Payload, &size) == nil:
		s.size.Store(&api.TerminalSize{Cols: int(size.Cols), Rows: int(size.Rows)})
		s.resize(ctx)
		return true
	case request.Type == "signal" && ssh.Unmarshal(request.Payload, &signal) == nil:
		return s.signal(ctx, signal.Name)
	}
	return false
}

func (s *session) resize(ctx context.Context) {
	if process := s.process.Load(); process != nil {
		_ = s.client.Resize(ctx, s.sandbox, process.ID, *s.size.Load()) // it may have just ended
	}
}

func (s *session) signal(ctx context.Context, name string) bool {
	process := s.process.Load()
	return process != nil && s.client.Signal(ctx, s.sandbox, process.ID, api.SignalRequest{Signal: name}) == nil
}

func (s *session) run(ctx context.Context, commands [][]string) (exit *api.Exit, err error) {
	for _, s.request.Command = range commands {
		if exit, err = s.follow(ctx); api.CodeOf(err) == api.CodeSandboxPaused && s.process.Load() == nil && s.wake(ctx) == nil {
			exit, err = s.follow(ctx)
		}
		if api.CodeOf(err) != api.CodeProgramNotFound {
			return exit, err
		}
	}
	if s.request.Command[0] == protocol.AgentPath {
		err = errors.New("the sandbox's guest agent is from before SFTP; use scp -O, rsync or `kiln cp`")
	}
	return nil, err
}

// follow runs the command. If the client leaves first, the command is hung up on.
func (s *session) follow(ctx context.Context) (*api.Exit, error) {
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	s.request.Terminal = s.size.Load()
	for event, err := range s.client.ExecStream(ctx, s.sandbox, s.request) {
		switch {
		case err != nil:
		case event.Type == api.EventExit:
			return event.Exit, nil
		case event.Type == api.EventProcess:
			if s.process.Store(event.Process); s.size.Load() != s.request.Terminal {
				s.resize(ctx)
			}
			go func() {
				if err := attach.Feed(ctx, s.client, s.sandbox, event.Process.ID, s.channel); err != nil {
					cancel(err)
				}
			}()
		case event.Type == api.EventStdout:
			_, err = s.channel.Write(event.Data)
		case event.Type == api.EventStderr:
			_, err = s.channel.Stderr().Write(event.Data)
		case event.Type == api.EventGap:
			err = fmt.Errorf("%d bytes of output were lost while the node was out of reach", event.Length)
		}
		if err != nil {
			brief, stop := context.WithTimeout(context.WithoutCancel(ctx), 10*time.Second)
			s.signal(brief, "HUP")
			stop()
			return nil, err
		}
	}
	return nil, errors.New("the command's stream ended with no exit status")
}

func (s *session) finish(exit *api.Exit, err error) {
	defer s.channel.Close()
	status := 255 // ssh's own for a failure
	if err != nil {
		fmt.Fprintf(s.channel.Stderr(), "kiln: %s\r\n", display.Line(err.Error()))
	} else {
		status = exit.Code
	}
	_ = s.channel.CloseWrite()
	_, _ = s.channel.SendRequest("exit-status", false, ssh.Marshal(struct{ Status uint32 }{uint32(status)}))
}
