package supervisor

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	corev1 "k8s.io/api/core/v1"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
)

// The pause before a restart doubles between these, as a kubelet's does, unless the run was long.
const firstBackoff, lastBackoff, longRun = time.Second, 5 * time.Minute, 10 * time.Minute

type supervisor struct {
	Task
	terminates  bool
	stop        func()
	backoff     time.Duration
	justStarted bool

	mu    sync.Mutex
	state State
}

func (s *supervisor) get() State {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

func (s *supervisor) update(change func(*State)) {
	s.mu.Lock()
	before := s.state
	change(&s.state)
	changed := s.state != before
	s.mu.Unlock()
	if changed {
		s.Changed()
	}
}

func (s *supervisor) notReady(message string) {
	s.update(func(state *State) { state.Ready, state.Message = false, message })
}

func (s *supervisor) run(ctx context.Context) {
	for delay := firstBackoff; !s.get().Ended && ctx.Err() == nil; {
		if err := s.step(ctx); err == nil {
			delay = firstBackoff
		} else if ctx.Err() == nil {
			s.Changed() // it may have been paused, or have failed
			backend.Sleep(ctx, delay)
			delay = min(2*delay, 15*time.Second)
		}
	}
}

// The first run is the one that a template may have started.
func runName(number int) string {
	if number == 0 {
		return api.StartProcessID
	}
	return fmt.Sprint(api.StartProcessID, "-", number)
}

// latest returns the last run that the guest remembers, or nil.
func (s *supervisor) latest(ctx context.Context) (run *api.Process, number int, _ error) {
	if s.Baked {
		s.Baked = false
		return &api.Process{ID: runName(0)}, 0, nil
	}
	processes, err := s.Kiln.ListProcesses(ctx, s.Sandbox)
	for _, p := range slices.Backward(processes) {
		if number, _ = strconv.Atoi(strings.TrimPrefix(p.ID, api.StartProcessID+"-")); p.ID == runName(number) {
			return &p, number, nil
		}
	}
	return nil, -1, err
}

// step follows the latest run to its end, and starts the next if there is to be one.
func (s *supervisor) step(ctx context.Context) error {
	run, number, err := s.latest(ctx)
	switch {
	case err != nil:
		return err
	case s.terminates:
		if run != nil && run.Exit == nil {
			err = s.end(ctx, run.ID, "TERM")
		}
		s.update(func(state *State) { state.Ended = err == nil })
		return err
	case run == nil && s.get().Started && s.Restart == corev1.RestartPolicyNever:
		s.ended(ctx, true, "the command has ended, and the sandbox no longer knows how")
		return nil
	case run == nil && s.justStarted:
		s.justStarted = false
		return errors.New("the guest does not list the command") // and must not keep this loop spinning
	case run == nil:
		argv, err := s.Argv(ctx)
		if err != nil {
			s.notReady(err.Error())
			return err
		}
		return s.start(ctx, 0, argv)
	}
	s.justStarted = false
	began := time.Now()
	exit, unhealthy, err := s.follow(ctx, run)
	if err != nil {
		return err
	}
	if run.Command == nil {
		if run, err = s.Kiln.GetProcess(ctx, s.Sandbox, run.ID); err != nil {
			return err
		}
	}
	if time.Since(began) > longRun {
		s.backoff = 0
	}
	message := fmt.Sprint("the command exited with status ", exit.Code)
	if exit.OutOfMemory {
		message += ", out of memory"
	}
	if s.ended(ctx, exit.Code != 0 || unhealthy, message) {
		return nil
	}
	return s.start(ctx, number+1, run.Command)
}

// ended deals with the end of a run. If another is to follow, it waits for that and returns false.
func (s *supervisor) ended(ctx context.Context, failed bool, message string) (final bool) {
	if s.Restart == corev1.RestartPolicyNever || s.Restart == corev1.RestartPolicyOnFailure && !failed {
		s.update(func(state *State) { *state = State{Started: true, Ended: true, Failed: failed, Message: message} })
		return true
	}
	s.backoff = min(max(2*s.backoff, firstBackoff), lastBackoff)
	s.Warn("BackOff", message+", and is restarted")
	// An image's own command is often a shell, which ends at once. Its sandbox is of use all the same.
	if failed || s.Readiness != nil || s.Startup != nil {
		s.notReady(message)
	} else {
		s.update(func(state *State) { *state = State{Started: true, Ready: true} })
	}
	return !backend.Sleep(ctx, s.backoff)
}

func (s *supervisor) start(ctx context.Context, number int, argv []string) error {
	_, err := s.Kiln.StartProcess(ctx, s.Sandbox, api.ExecRequest{Name: runName(number), Command: argv})
	if code := api.CodeOf(err); code == api.CodeProgramNotFound || code == api.CodeProgramNotExecutable || code == api.CodeInvalidRequest {
		s.ended(ctx, true, "the command cannot start: "+err.Error())
		return nil
	}
	s.justStarted = err == nil
	return err
}

// follow probes a run until it ends. It is unhealthy if a probe had it ended.
func (s *supervisor) follow(ctx context.Context, run *api.Process) (exit *api.Exit, unhealthy bool, err error) {
	if run.Exit != nil {
		return run.Exit, false, nil
	}
	var probing sync.WaitGroup
	running, stop := context.WithCancel(ctx)
	probing.Go(func() {
		if message := s.probe(running, run.StartedAt); message != "" {
			unhealthy = true
			s.notReady(message)
			s.Warn("Unhealthy", message)
			grace, cancel := context.WithTimeout(running, s.Grace)
			defer cancel()
			for err := s.end(grace, run.ID, "TERM"); err != nil && backend.Sleep(running, time.Second); {
				err = s.end(running, run.ID, "KILL")
			}
		}
	})
	exit, err = s.Kiln.Wait(ctx, s.Sandbox, run.ID)
	stop()
	probing.Wait()
	return exit, unhealthy, err
}

// end signals a run, and waits for it.
func (s *supervisor) end(ctx context.Context, run, signal string) error {
	err := s.Kiln.Signal(ctx, s.Sandbox, run, api.SignalRequest{Signal: signal, Group: signal == "KILL"})
	if err == nil {
		_, err = s.Kiln.Wait(ctx, s.Sandbox, run)
	}
	return err
}
