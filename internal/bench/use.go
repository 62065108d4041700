package bench

import (
	"bytes"
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
)

func (s *session) commands(ctx context.Context) error {
	sandbox, err := s.ready(ctx)
	if err != nil {
		return err
	}
	process, err := s.client.StartProcess(ctx, sandbox.ID, api.ExecRequest{Shell: "echo ready; read line", Stdin: true})
	if err != nil {
		return err
	}
	// A reconnect is over when a new connection has brought a running process's output.
	reconnect := func() error {
		for event, err := range s.client.Output(ctx, sandbox.ID, process.ID, 0, true) {
			if err != nil || event.Type == api.EventStdout {
				return err
			}
		}
		return errors.New("the process's output did not come")
	}
	return s.takeTurns(ctx, s.Samples,
		func() error { return s.time("exec", func() error { return s.exec(ctx, sandbox.ID) }) },
		func() error {
			s.client.CloseIdleConnections()
			return s.time("reconnect", reconnect)
		})
}

func (s *session) pauses(ctx context.Context) error {
	sandbox, err := s.ready(ctx)
	if err != nil {
		return err
	}
	cycle := func(name string, whilePaused func() error) func() error {
		return func() error {
			start := time.Now()
			paused, err := s.client.Pause(ctx, sandbox.ID, api.PauseRequest{})
			if err != nil {
				return err
			}
			s.addPhased("pause", time.Since(start), paused)
			if err := whilePaused(); err != nil {
				return err
			}
			start = time.Now()
			resumed, err := s.client.Resume(ctx, sandbox.ID, api.ResumeRequest{})
			if err != nil {
				return err
			}
			s.addPhased(name, time.Since(start), resumed)
			err = s.exec(ctx, sandbox.ID)
			s.add("first-command-"+name, time.Since(start))
			return err
		}
	}
	stored := func() error {
		_, err := s.client.Pause(ctx, sandbox.ID, api.PauseRequest{Wait: api.DurabilityStored})
		if api.CodeOf(err) == api.CodeInvalidRequest {
			err = nil // the node has no store to upload to
		}
		return cmp.Or(err, s.settle(ctx))
	}
	steps := []func() error{cycle("resume-at-once", func() error { return nil })}
	if s.operator {
		steps = append(steps, cycle("resume-cold", func() error { return cmp.Or(stored(), s.client.DropCache(ctx, sandbox.ID)) }))
	} else {
		s.skip("resume-cold: only an operator's key can empty the node's cache")
	}
	if err := s.takeTurns(ctx, s.Samples, steps...); err != nil {
		return err
	}
	return s.takeTurns(ctx, s.rounds(), cycle("resume-warm", func() error { return cmp.Or(stored(), retry.Sleep(ctx, pastStandby)) }))
}

// pastStandby is longer than any node keeps a paused sandbox's VM.
const pastStandby = 10*time.Second + 500*time.Millisecond

const transferMiB = 16

func (s *session) transfers(ctx context.Context) error {
	const path = "/tmp/kiln-bench"
	sandbox, err := s.ready(ctx)
	if err != nil {
		return err
	}
	sent, received := make([]byte, transferMiB<<20), bytes.NewBuffer(make([]byte, 0, (transferMiB+1)<<20))
	rand.Read(sent)
	transfer := func(name string, move func() error) error {
		start := time.Now()
		err := s.time(name, move)
		s.addRate(name, "MiB/s", transferMiB/time.Since(start).Seconds())
		return err
	}
	return s.takeTurns(ctx, s.rounds(), func() error {
		if err := transfer("upload", func() error { return s.client.WriteFile(ctx, sandbox.ID, path, bytes.NewReader(sent)) }); err != nil {
			return err
		}
		received.Reset()
		err := transfer("download", func() error {
			content, err := s.client.ReadFile(ctx, sandbox.ID, path)
			if err != nil {
				return err
			}
			defer content.Close()
			_, err = received.ReadFrom(io.LimitReader(content, int64(len(sent))+1))
			return err
		})
		if err == nil && !bytes.Equal(sent, received.Bytes()) {
			return errors.New("the file came back changed")
		}
		return err
	})
}

const (
	idleSandboxes = 50
	idleTime      = 30 * time.Second
)

// idleMemory is the fall in the host's available memory, which leaves out what the
// kernel could reclaim. Other work on the host goes into it too.
func (s *session) idleMemory(ctx context.Context) error {
	if !s.operator {
		s.skip("memory: only an operator's key shows the host's memory")
		return nil
	}
	used := func() (int64, error) {
		if err := cmp.Or(retry.Sleep(ctx, idleTime), s.settle(ctx)); err != nil {
			return 0, err
		}
		node, err := s.client.Node(ctx)
		if err != nil {
			return 0, err
		}
		return node.Capacity.Memory.Used, nil
	}
	before, err := used()
	for i := 0; i < idleSandboxes && err == nil; i++ {
		_, err = s.ready(ctx)
	}
	if err != nil {
		return err
	}
	after, err := used()
	s.report.Idle = &Idle{Sandboxes: idleSandboxes, Seconds: idleTime.Seconds(), BytesEach: (after - before) / idleSandboxes}
	return err
}
