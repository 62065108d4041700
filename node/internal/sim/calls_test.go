package sim

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/standintest"
)

// perform makes a call, and tells the model of its outcome. No other call of the step is
// for the same sandbox.
func (r *run) perform(c call) {
	h := r.entry(c.via)
	client, s := h.api(), r.places[c.place]
	if c.pinned {
		client = h.itself()
	}
	var err error
	switch {
	case c.operation == opDrain:
		r.logf("%v %s", c, h)
		err = errors.Join(client.Drain(r.ctx(), h.id, nil), client.Uncordon(r.ctx(), h.id))
	case c.operation == opCreate:
		r.logf("%v, through %s", c, h)
		request := api.CreateRequest{Lifecycle: api.Lifecycle{Recover: c.recovers, AutoResume: c.wakes}}
		if c.sleeps() {
			request.SleepAfterSeconds = 1
		}
		if c.recovers {
			request.CheckpointIntervalSeconds = 10
		}
		var view *api.Sandbox
		view, err = client.CreateSandbox(r.ctx(), request)
		r.born(c.place, view, []int{0}, false, err)
	case s == nil:
		return
	default:
		r.logf("%v: %s, through %s", c, s.name, h)
		if c.rival != "" {
			defer r.contest(s, c)()
		}
		if err = r.operate(client, s, c); err == nil && s.gone && c.operation != opDelete {
			r.failf("%s was deleted, and %v has succeeded", s.name, c)
		}
	}
	if r.judge(s, c, err); c.onward && err == nil {
		last := slices.IndexFunc(r.hosts, func(h *host) bool { return h.id == s.node })
		r.perform(call{operation: opResume, place: c.place, via: (last + 1) % r.nodes, pinned: true, serial: c.serial})
	}
}

// contest starts a call's rival, and returns the function that waits for it.
func (r *run) contest(s *sandbox, c call) (wait func()) {
	client, done := r.entry((c.via+1)%r.nodes).api(), make(chan error)
	go func() {
		time.Sleep(c.rivalDelay)
		if c.rival == opPause {
			done <- errorOf(client.Pause(r.ctx(), s.id, api.PauseRequest{}))
		} else {
			done <- errorOf(client.OnNode(api.ThisNode).Resume(r.ctx(), s.id, api.ResumeRequest{}))
		}
	}()
	s.stored = s.stored && c.rival == opPause
	return func() {
		err := <-done
		r.logf("#%d's rival: %v", c.serial, err)
		if c.rival == opPause {
			s.state.set(outcomeOf(err), api.StatePaused)
		} else {
			s.started(outcomeOf(err), false)
		}
	}
}

// judge fails on an error that nothing explains.
func (r *run) judge(s *sandbox, c call, err error) {
	if err == nil {
		r.logf("#%d ok", c.serial)
		return
	}
	code := api.CodeOf(err)
	r.logf("#%d %s: %v", c.serial, cmp.Or(code, "no answer"), err)
	switch living := s != nil && !s.doomed && c.operation != opCreate && c.operation != opDrain; {
	case strings.Contains(err.Error(), standintest.Corrupt), living && code == api.CodeSnapshotDamaged:
		r.failf("%v has met damage: %v", c, err)
	case code == api.CodeInvalidRequest:
		r.failf("%v tests nothing: %v", c, err)
	case r.shaken:
	case living && code == api.CodeSandboxNotFound && !c.pinned, outcomeOf(err) != refused && code != api.CodeSandboxElsewhere:
		r.failf("%v has failed in a sound world: %v", c, err)
	}
}

func (r *run) born(place int, view *api.Sandbox, data []int, booted bool, err error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if err != nil {
		if outcomeOf(err) != refused {
			r.strays++
		}
		return
	}
	s := newSandbox(fmt.Sprint("s", len(r.all)+1), view, data)
	s.booted, r.places[place], r.all = booted, s, append(r.all, s)
	r.alias(s.id, s.name)
}

func (r *run) operate(client *api.Client, s *sandbox, c call) error {
	ctx, held := r.ctx(), s.mayHold(r.shaken)
	wait := api.DurabilityStored
	if c.local {
		wait = api.DurabilityLocal
	}
	switch c.operation {
	case opWrite:
		script := writeScript(c.serial)
		if c.bulky != "" {
			script += fmt.Sprintf("; head -c%d /dev/urandom >%s", bulk, c.bulky)
		}
		_, err := client.Exec(ctx, s.id, api.ExecRequest{Shell: script})
		o := outcomeOf(err)
		if o == refused && r.shaken {
			o = uncertain // a pause or the VM's end may have cut off only its answer
		}
		s.wrote(o, c.serial)
		r.used(s, o)
		return err

	case opRead:
		script := readScript
		if c.thorough {
			script = "fsck; " + script
		}
		result, err := client.Exec(ctx, s.id, api.ExecRequest{Shell: script})
		if r.used(s, outcomeOf(err)); err == nil {
			r.holds(s, s.checkData(result.Stdout, r.shaken))
		}
		return err

	case opPause:
		view, err := client.Pause(ctx, s.id, api.PauseRequest{Wait: wait, DiskOnly: c.boot})
		s.state.set(outcomeOf(err), api.StatePaused)
		s.booted = s.booted || c.boot
		if err == nil && !c.local {
			s.stored = len(s.state.late) == 0
			s.data.set(acknowledged, held...)
			s.secured(held)
			r.holds(s, s.checkSettings(view))
		}
		return err

	case opResume:
		view, err := client.Resume(ctx, s.id, api.ResumeRequest{Boot: c.boot})
		if s.started(outcomeOf(err), c.boot); err == nil {
			r.holds(s, s.checkSettings(view))
		}
		return err

	case opRace:
		failures := make([]error, len(r.hosts))
		var racing sync.WaitGroup
		for i, h := range r.hosts {
			racing.Go(func() { _, failures[i] = h.itself().Resume(ctx, s.id, api.ResumeRequest{Boot: c.boot}) })
		}
		racing.Wait()
		best := failures[0]
		for _, err := range failures {
			if s.started(outcomeOf(err), c.boot); err == nil {
				best = nil
			}
		}
		return best

	case opCheckpoint:
		name := fmt.Sprint("c", c.serial)
		_, err := client.CreateCheckpoint(ctx, s.id, api.CheckpointRequest{Name: name, Wait: wait})
		made, o := &checkpoint{exists: holding(false), stored: err == nil && !c.local, data: held}, outcomeOf(err)
		if o == pending {
			made.data = nil // it may be of any later instant
		} else if err == nil && c.local && s.recovers {
			o = uncertain // a recovery has only what is stored
		}
		made.exists.set(o, true)
		if s.checkpoints[name] = made; made.stored {
			s.secured(held)
		}
		return err

	case opRollback:
		name, to := s.pick(c.choice)
		view, err := client.Rollback(ctx, s.id, api.RollbackRequest{Checkpoint: name, Boot: c.boot})
		o := outcomeOf(err)
		s.started(o, c.boot)
		s.wrote(o, s.dataOf(to)...)
		if err == nil && to.stored && len(to.exists.values()) == 1 {
			s.secured(to.data)
		} else if o != refused {
			s.unsecured()
		}
		if err == nil {
			r.holds(s, errors.Join(to.exists.check("having the checkpoint "+name, true), s.checkSettings(view)))
		}
		return err

	case opDeleteCheckpoint:
		name, doomed := s.pick(c.choice)
		err := client.DeleteCheckpoint(ctx, s.id, name)
		if err == nil {
			r.holds(s, doomed.exists.check("having the checkpoint "+name, true))
		}
		doomed.exists.set(outcomeOf(err), false)
		s.unsecured()
		if s.recovers && r.shaken && outcomeOf(err) != refused {
			s.state.set(pending, api.StateFailed) // it may have been about to recover from that
		}
		return err

	case opFork:
		forks, err := client.Fork(ctx, s.id, api.ForkRequest{})
		forks = append(forks, api.Sandbox{})
		r.born(c.into, &forks[0], held, s.booted, err)
		return err

	case opClone:
		name, from := s.pick(c.choice)
		view, err := client.CreateSandbox(ctx, api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: s.id, Checkpoint: name}})
		r.born(c.into, view, s.dataOf(from), s.booted, err)
		return err

	case opUpdate:
		return r.update(client, s, c)

	case opRotate:
		grant, err := client.Ingress(ctx, s.id, api.IngressRequest{Rotate: true})
		if err == nil {
			s.rotated(grant.Token)
		} else {
			s.token.set(outcomeOf(err), unseen)
		}
		return err

	default:
		err := client.DeleteSandbox(ctx, s.id)
		s.doomed, s.deleted = true, s.deleted || err == nil
		// Any other may run on a node that is cut off, until that returns.
		s.gone = s.gone || err == nil && (s.recovers || s.stored || !r.shaken || !r.inFleet())
		return err
	}
}

// used notes a command, which resumes a sandbox that wakes.
func (r *run) used(s *sandbox, o outcome) {
	if s.wakes {
		s.started(o, false)
	} else if o == acknowledged && s.stored {
		r.failf("%s is paused, and has run a command", s.name)
	}
}

func (r *run) update(client *api.Client, s *sandbox, c call) error {
	var request api.UpdateRequest
	var note func(outcome)
	switch c.choice % 3 {
	case 0:
		request.Labels = map[string]string{"serial": strconv.Itoa(c.serial)}
		note = func(o outcome) { s.label.set(o, request.Labels["serial"]) }
	case 1:
		request.Egress = &api.EgressPolicy{Allow: []string{fmt.Sprintf("n%d.example", c.serial)}}
		note = func(o outcome) { s.egress.set(o, fmt.Sprint(request.Egress.Allow)) }
	default:
		request.TimeoutSeconds = new(int64(1_000_000 + c.serial))
		note = func(o outcome) { s.timeout.set(o, *request.TimeoutSeconds) }
	}
	view, err := client.UpdateSandbox(r.ctx(), s.id, request)
	if note(outcomeOf(err)); err == nil {
		r.holds(s, s.checkSettings(view))
	}
	return err
}

func (r *run) holds(s *sandbox, err error) {
	if err != nil {
		r.failf("%s has lost what was acknowledged: %v", s.name, err)
	}
}
