package rollout

import (
	"context"
	"errors"
	"fmt"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/hostwait"
)

// Run carries out a plan. After a failure it starts on no further host, and lets those
// that are under way finish.
func (u *Update) Run(ctx context.Context, p *Plan) error {
	if err := u.allow(p.Stranded); err != nil {
		return err
	}
	var finish, canary, rest, entry []Step
	for _, s := range p.Steps {
		switch {
		case s.Action == Finish:
			finish = append(finish, s)
		case s.Canary:
			canary = append(canary, s)
		case s.reboots() && s.Node == p.entry:
			entry = append(entry, s)
		case s.reboots():
			rest = append(rest, s)
		}
	}
	for _, wave := range [][]Step{finish, canary, rest, entry} {
		err := u.each(wave, func(s Step) error { return u.host(ctx, p, s, s.Canary && len(rest)+len(entry) > 0) })
		if err != nil {
			return fmt.Errorf("%w\nThe update has stopped. The same command goes on from here, and lifts the cordons that it has left", err)
		}
	}
	if i := slices.IndexFunc(p.Steps, func(s Step) bool { return s.Action == Down }); i >= 0 {
		return fmt.Errorf("the node %s is down, and was not updated; run this again when it is back, or remove it", p.Steps[i].Node)
	}
	return nil
}

func (u *Update) allow(count Stranded) error {
	if count.Total() == 0 || u.Force {
		return nil
	}
	return api.Errorf(api.CodePlatformMismatch, "%v. The release has another host kernel, so they would keep only their disks; "+
		"delete them, leave a host out with --node-label, or go on with --force", count)
}

func (u *Update) each(steps []Step, do func(Step) error) (err error) {
	var (
		mu      sync.Mutex // guards steps and err
		workers sync.WaitGroup
	)
	next := func(last error) (s Step, ok bool) {
		mu.Lock()
		defer mu.Unlock()
		if err = errors.Join(err, last); err != nil || len(steps) == 0 {
			return s, false
		}
		s, steps = steps[0], steps[1:]
		return s, true
	}
	for range min(max(u.AtOnce, 1), len(steps)) {
		workers.Go(func() {
			for s, ok := next(nil); ok; {
				failure := do(s)
				if failure != nil {
					failure = fmt.Errorf("node %s: %w", s.Node, failure)
				}
				s, ok = next(failure)
			}
		})
	}
	workers.Wait()
	return err
}

// host takes one host from wherever it is to serving on the new release.
func (u *Update) host(ctx context.Context, p *Plan, s Step, soak bool) error {
	c, say := u.Client.OnNode(s.Node), func(line string) { u.Say(s.Node + ": " + line) }
	before := &api.Host{}
	if s.reboots() {
		var err error
		if before, err = u.reboot(ctx, p, s, say); err != nil {
			return err
		}
	}
	after, err := hostwait.Rebooted(ctx, c, before, say)
	if err != nil {
		return err
	}
	if after.Running.Version != p.Version {
		return fmt.Errorf("it has returned to %s; see `KILN_NODE=%s kiln host logs --previous`", after.Running.Version, s.Node)
	}
	if u.marked(s.Node) {
		if err := hostwait.Uncordon(ctx, u.Client, s.Node); err != nil {
			return err
		}
		if err := os.Remove(u.mark(s.Node)); err != nil {
			return err
		}
	}
	say("runs " + p.Version)
	if soak && u.Soak > 0 {
		say(fmt.Sprintf("watching the canary for %v", u.Soak))
		return hostwait.Stays(ctx, c, after, u.Soak)
	}
	return nil
}

// reboot sends the bundle first, so that a host which refuses it is not disturbed.
func (u *Update) reboot(ctx context.Context, p *Plan, s Step, say func(string)) (*api.Host, error) {
	if !u.Force { // sandboxes may have been made since the plan counted them
		count, err := u.countStranded(ctx, p)
		if err := errors.Join(err, u.allow(count)); err != nil {
			return nil, err
		}
	}
	bundle, err := os.Open(u.Bundle)
	if err != nil {
		return nil, err
	}
	defer bundle.Close()
	say("sending " + p.Version)
	// A host counts only itself as compatible, so the fleet's count overrules it. But force also
	// waives the sentinel, and so is given only where the host would refuse.
	c, overrule := u.Client.OnNode(s.Node), !s.after.restores(s.before.own) && !p.strands(s.before.own)
	if _, err := c.UpdateHost(ctx, bundle, u.Force || overrule); err != nil {
		return nil, err
	}
	if !s.cordoned {
		if err := errors.Join(os.MkdirAll(u.MarkDir, 0o700), os.WriteFile(u.mark(s.Node), nil, 0o600)); err != nil {
			return nil, err
		}
	}
	if err := u.Client.Cordon(ctx, s.Node); err != nil {
		return nil, err
	}
	if s.Action == DrainFirst {
		say("draining")
		err := u.Client.Drain(ctx, s.Node, func(e api.DrainEvent) {
			if e.Error != nil {
				say(fmt.Sprintf("%s stays: %v", e.Sandbox, e.Error))
			}
		})
		if err != nil {
			return nil, fmt.Errorf("drain: %w; make room, lower --at-once, or pause sandboxes on their hosts with --no-drain", err)
		}
	}
	say("rebooting")
	return c.RebootHost(ctx, api.ForceRequest{})
}

func (u *Update) mark(node string) string {
	return filepath.Join(u.MarkDir, "node-"+url.PathEscape(node))
}

func (u *Update) marked(node string) bool {
	_, err := os.Stat(u.mark(node))
	return err == nil
}
