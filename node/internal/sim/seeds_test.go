package sim

import (
	"context"
	"errors"
	"flag"
	"fmt"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/standintest"
)

var (
	firstSeed = flag.Uint64("seed", 1, "the first seed")
	seedCount = flag.Uint64("seeds", usualSeeds, "how many seeds there are")
	shares    = flag.Uint64("shares", 1, "how many processes share the seeds")
	share     = flag.Uint64("share", 0, "which of those this is, from 0")
)

// TestSeeds mixes every operation with faults, and checks that nothing acknowledged is lost,
// that no sandbox runs twice, and that nothing leaks.
func TestSeeds(t *testing.T) {
	for seed := *firstSeed + *share; seed < *firstSeed+*seedCount; seed += *shares {
		t.Run(fmt.Sprint(seed), func(t *testing.T) {
			defer func() {
				if t.Failed() {
					// At once, since a test's own log waits for the last seed.
					fmt.Printf("seed %d has failed; `make test-sim SEED=%[1]d` replays it\n", seed)
				}
			}()
			p := planOf(seed)
			simulate(t, p.shape, seed, func(w *world) { newRun(w).follow(p) })
		})
	}
}

// A run is a plan under way.
type run struct {
	*world
	places [places]*sandbox
	// shaken means that there has been a fault, a drain or a rival since the last audit, and
	// everShaken that there has been one at all.
	shaken, everShaken bool
	mends              []func() // end the faults
	// templates has the snapshots that the first host had before there was any sandbox.
	templates []string
	// evicted means that a host may lack them: it began so, or its disk has been full.
	evicted bool

	mu  sync.Mutex // guards the rest
	all []*sandbox
	// strays counts the creates that may have made a sandbox which no client knows of.
	strays int
	copies map[string][]guestCopy // by sandbox id, in the order of their starts
}

type guestCopy struct {
	*standintest.VM
	host *host
}

func newRun(w *world) *run {
	r := &run{world: w, copies: map[string][]guestCopy{}, templates: w.hosts[0].disk.names("snapshots"), evicted: w.cold}
	for _, h := range w.hosts {
		h.vms.Woken = func(vm *standintest.VM) { r.woken(guestCopy{vm, h}) }
		h.vms.Reloaded = r.reloaded
		h.vms.Ran = func(vm *standintest.VM) { r.ran(guestCopy{vm, h}) }
	}
	return r
}

// woken holds a sandbox that does not recover to working on one host at a time.
func (r *run) woken(c guestCopy) {
	id := c.Hostname()
	r.mu.Lock()
	defer r.mu.Unlock()
	i := slices.IndexFunc(r.all, func(s *sandbox) bool { return s.id == id })
	for _, other := range r.copies[id] {
		if i >= 0 && !r.all[i].recovers && other.host != c.host && other.Working() && slices.Contains(other.host.vms.VMs(), other.VM) {
			r.failf("%s runs twice: it has started on %s, and works on %s", id, c.host, other.host)
		}
	}
	r.copies[id] = append(r.copies[id], c)
}

// reloaded takes a wake for no new start.
func (r *run) reloaded(before, after *standintest.VM) {
	id := after.Hostname()
	r.mu.Lock()
	defer r.mu.Unlock()
	for i, c := range r.copies[id] {
		if c.VM == before {
			r.copies[id][i].VM = after
		}
	}
}

// ran holds that nothing reaches a sandbox's guest once another host has started one.
func (r *run) ran(c guestCopy) {
	id := c.Hostname()
	r.mu.Lock()
	defer r.mu.Unlock()
	if !r.isSandbox(id) {
		return
	}
	for _, later := range r.copies[id][slices.Index(r.copies[id], c)+1:] {
		if later.host != c.host {
			r.failf("%s runs twice: it has run a command on %s, and had started on %s", id, c.host, later.host)
		}
	}
}

func (r *run) isSandbox(id string) bool {
	return slices.ContainsFunc(r.all, func(s *sandbox) bool { return s.id == id })
}

// hostsOf returns the host of each VM that a sandbox has.
func (r *run) hostsOf(s *sandbox) (hosts []*host) {
	for _, h := range r.hosts {
		if slices.Contains(h.vms.Sleepers(), s.id) {
			hosts = append(hosts, h)
			continue
		}
		for _, vm := range h.vms.VMs() {
			if vm.Hostname() == s.id {
				hosts = append(hosts, h)
			}
		}
	}
	return hosts
}

// entry returns a host that is up, if there is one.
func (r *run) entry(first int) *host {
	for i := range r.hosts {
		if h := r.hosts[(first+i)%r.nodes]; h.up() {
			return h
		}
	}
	return r.hosts[first]
}

func (r *run) follow(p plan) {
	defer r.heal()
	r.logf("%+v, pools: %v, uncached: %v", p.shape, p.pools, p.uncached)
	for _, h := range r.hosts {
		h.uncached = func(string) bool { return p.uncached && !r.oneIn(3) }
	}
	if p.pools {
		r.restartWith(func(c *node.Config) { c.Pool = node.PoolConfig{Slots: 1, BaseMin: 1, BaseMax: 1} })
	}
	for _, s := range p.steps {
		if s.audit || !slices.ContainsFunc(r.hosts, (*host).up) {
			r.audit()
		}
		r.take(s)
		time.Sleep(s.rest)
		r.probe()
		if r.t.Failed() {
			return
		}
	}
	r.audit()
	for _, s := range r.all {
		r.bringOut(s)
	}
	r.clear(p)
}

func (r *run) restartWith(adjust func(*node.Config)) {
	r.stopNodes()
	for _, h := range r.hosts {
		h.adjust = adjust
		h.start()
	}
	r.awaitReady()
}

func (r *run) take(s step) {
	if s.fault.trouble != "" || slices.ContainsFunc(s.calls, func(c call) bool { return c.operation == opDrain || c.rival != "" }) {
		r.shaken, r.everShaken = true, true
	}
	victim := r.victim(s.fault)
	due, strike := context.WithTimeout(context.Background(), s.fault.delay)
	defer strike()
	var points atomic.Int32
	r.onPoint(func(crashpoint.Point) {
		if int(points.Add(1)) == s.fault.points {
			strike()
		}
	})
	var calls sync.WaitGroup
	for _, c := range s.calls {
		calls.Go(func() { r.perform(c) })
	}
	go func() {
		calls.Wait()
		strike()
	}()
	var ended []string
	if s.fault.trouble != "" {
		<-due.Done()
		if i := slices.IndexFunc(r.hosts, func(h *host) bool { return len(h.files(unsettled)) > 0 }); i >= 0 && s.fault.atFetch {
			victim = r.hosts[i]
		}
		ended = r.strike(s.fault, victim)
	}
	calls.Wait()
	for _, sb := range r.all {
		if slices.Contains(ended, sb.id) && (s.fault.trouble != powerCut || !sb.recovers || !sb.recoverable) {
			sb.state.set(pending, api.StateFailed)
		}
	}
}

func (r *run) victim(f fault) *host {
	if s := r.places[f.place]; s != nil {
		if hosts := r.hostsOf(s); len(hosts) > 0 {
			return hosts[0]
		}
		if i := slices.IndexFunc(r.hosts, func(h *host) bool { return h.id == s.node }); i >= 0 {
			return r.hosts[i]
		}
	}
	return r.hosts[f.host]
}

// strike begins a fault, and returns the names of the guests that it has ended.
func (r *run) strike(f fault, h *host) (ended []string) {
	r.logf("FAULT on %s: %s, for %v", h, f.trouble, f.lasts)
	var mends []func()
	store := func(h *host, fault func(storetest.Call, *storetest.Fate)) {
		h.onStore(fault)
		mends = append(mends, func() { h.onStore(nil) })
	}
	cut := func(others ...*host) {
		for _, other := range others {
			if other != h {
				mends = append(mends, r.network.cut(h.address, other.address))
			}
		}
	}
	switch f.trouble {
	case crash, powerCut:
		ended, mends = h.kill(f.trouble == powerCut), append(mends, h.start)
	case restart:
		h.stop()
		mends = append(mends, h.start)
	case deadVMM:
		ended = h.killVMs()
	case deadPager:
		ended = h.vms.KillPager()
	case diskFull:
		h.onCommit(func() error { return syscall.ENOSPC })
		mends = append(mends, func() { h.onCommit(nil) })
	case diskShort:
		h.disk.leaveFree(100 << 20)
		r.evicted = true
		mends = append(mends, func() { h.disk.resize(0) })
	case memoryShort:
		h.memory.set(1<<30, 0)
		mends = append(mends, func() { h.memory.set(memoryTotal, 0) })
	case partition:
		cut(r.hosts...)
	case brokenLink:
		cut(r.hosts[(slices.Index(r.hosts, h)+1)%r.nodes])
	case isolation:
		cut(r.hosts...)
		store(h, refuse)
	case storeDown:
		store(h, refuse)
	case outage:
		for _, h := range r.hosts {
			store(h, refuse)
		}
	case storeSilent:
		store(h, func(_ storetest.Call, fate *storetest.Fate) {
			fate.Back, fate.Outcome = min(f.lasts, 12*time.Second), storetest.Unanswered
		})
	case storeSlow:
		store(h, func(_ storetest.Call, fate *storetest.Fate) {
			fate.Out, fate.Back = r.upTo(400*time.Millisecond), r.upTo(400*time.Millisecond)
		})
	case storeFlaky:
		store(h, func(_ storetest.Call, fate *storetest.Fate) {
			if r.oneIn(6) {
				fate.Outcome = storetest.Refused + storetest.Outcome(r.upTo(3))
			}
		})
	}
	mend := sync.OnceFunc(func() {
		r.logf("MENDED on %s: %s", h, f.trouble)
		for _, mend := range mends {
			mend()
		}
	})
	timer := time.AfterFunc(f.lasts, mend)
	r.mends = append(r.mends, func() {
		timer.Stop()
		mend()
	})
	return ended
}

// probe sends a command to each node that has a VM of a sandbox which has several.
func (r *run) probe() {
	for _, s := range r.all {
		if hosts := r.hostsOf(s); len(hosts) > 1 && !s.wakes {
			for _, h := range hosts {
				_, err := h.itself().Exec(r.within(time.Second), s.id, api.ExecRequest{Shell: ":"})
				r.logf("probe of %s on %s: %v", s.name, h, err)
			}
		}
	}
}

func (r *run) heal() {
	for _, mend := range r.mends {
		mend()
	}
	r.mends = nil
}

// settling is how long a healed world may take to come to rest.
const settling = 2 * time.Minute

// audit heals the world, and waits until every node tells what the model allows.
func (r *run) audit() {
	r.logf("AUDIT")
	if r.heal(); r.shaken {
		for _, h := range r.hosts {
			h.awaitStart()
			if r.inFleet() {
				r.must(h.api().Uncordon(r.ctx(), h.id))
			}
		}
		if r.inFleet() {
			time.Sleep(lease) // in which gossip's suspicions end, and each lease is renewed
		} else if r.evicted {
			time.Sleep(2 * time.Second) // in which the node looks at its disk again
		}
		r.awaitReady()
		for _, s := range r.all {
			r.eventually(s.name+" to be deleted", settling, func() error { return r.repeatDelete(s) })
		}
		r.eventually("the nodes to be done with the store", settling, r.atRest)
	}
	for _, s := range r.all {
		r.eventually(s.name+" to be as acknowledged", settling, func() error { return r.examine(s) })
	}
	if r.shaken {
		// After that, a sandbox no longer needs the store.
		for _, h := range r.hosts {
			r.eventually("the fetches to end", settling, h.fetchesNothing)
		}
	}
	r.shaken = false
}

// repeatDelete does what a client must after a delete that has failed, which may have gone part of the way.
func (r *run) repeatDelete(s *sandbox) error {
	if s.doomed && !s.deleted {
		if err := r.entry(0).api().DeleteSandbox(r.ctx(), s.id); err != nil && api.CodeOf(err) != api.CodeSandboxNotFound {
			return err
		}
		s.deleted = true
	}
	return nil
}

func (r *run) examine(s *sandbox) error {
	ctx, client := r.ctx(), r.entry(0).api()
	if err := r.repeatDelete(s); err != nil {
		return err
	}
	var view *api.Sandbox
	for _, h := range r.hosts {
		seen, err := h.api().GetSandbox(ctx, s.id)
		switch {
		case s.deleted && api.CodeOf(err) == api.CodeSandboxNotFound:
		case err != nil:
			return fmt.Errorf("%s answers: %w", h, err)
		case s.deleted:
			return fmt.Errorf("it was deleted, and %s shows it as %s", h, seen.State)
		case seen.Pressure != nil:
			return fmt.Errorf("it is still %s for lack of %s", seen.Pressure.Action, seen.Pressure.Cause)
		case view != nil && (seen.Node != view.Node || seen.State != view.State):
			return fmt.Errorf("it is both %s on %s and %s on %s", view.State, view.Node, seen.State, seen.Node)
		default:
			view = seen
		}
	}
	running := view != nil && view.State == api.StateRunning
	if hosts := r.hostsOf(s); running && (len(hosts) != 1 || hosts[0].id != view.Node) || !running && len(hosts) > 0 {
		return fmt.Errorf("it has VMs on %v (running: %v)", hosts, running)
	}
	if s.gone = s.deleted; s.gone {
		return nil
	}

	if s.recovers && r.shaken && !s.stored {
		s.state.set(uncertain, api.StateRunning) // a recovery has only what is stored
	}
	checkpoints, err := client.ListCheckpoints(ctx, s.id)
	if err != nil {
		return err
	}
	grant, err := client.Ingress(ctx, s.id, api.IngressRequest{})
	if err != nil {
		return err
	}
	if err := errors.Join(s.state.check("state", view.State), s.checkSettings(view), s.checkCheckpoints(checkpoints), s.checkToken(grant.Token)); err != nil {
		return err
	}
	s.state = holding(view.State)
	if !running {
		s.data.set(acknowledged, s.mayHold(r.shaken)...)
		return nil
	}
	result, err := client.Exec(ctx, s.id, api.ExecRequest{Shell: readScript})
	if err != nil {
		return err
	}
	return s.checkData(result.Stdout, r.shaken)
}

// atRest fails while a node has something to tell the store.
func (r *run) atRest() error {
	for _, h := range r.hosts {
		metrics, err := h.itself().Metrics(r.ctx())
		if err != nil {
			return err
		}
		if !strings.Contains(string(metrics), "\nkiln_unstored_sandboxes 0\n") {
			return fmt.Errorf("%s is not", h)
		}
	}
	return nil
}

// bringOut reads what a sandbox that does not run has kept, and one of its checkpoints.
func (r *run) bringOut(s *sandbox) {
	if s.doomed || r.t.Failed() {
		return
	}
	client := r.entry(int(r.upTo(time.Duration(r.nodes)))).api()
	do := func(c call) {
		r.logf("%v: %s", c, s.name)
		if err := r.operate(client, s, c); err != nil {
			r.failf("%s cannot %v in a sound world: %v", s.name, c, err)
		}
	}
	failed := slices.Contains(s.state.now, api.StateFailed)
	if !failed || !s.recovers { // one that has failed to recover has no disk
		do(call{operation: opResume, boot: failed})
		do(call{operation: opRead, thorough: true})
	}
	if _, c := s.pick(1); !slices.Contains(c.exists.values(), false) {
		do(call{operation: opRollback, choice: 1, boot: s.booted})
		do(call{operation: opRead, thorough: true})
	}
}

// clear deletes all, and checks that nothing is left.
func (r *run) clear(p plan) {
	r.logf("CLEAR")
	client := r.hosts[0].api()
	for s, err := range client.Sandboxes(r.ctx(), api.ListOptions{}) {
		r.must(err)
		if !r.isSandbox(s.ID) {
			if r.strays--; r.strays < 0 {
				r.failf("nobody has asked for %s", s.ID)
			}
		}
		r.must(client.DeleteSandbox(r.ctx(), s.ID))
	}
	for _, h := range r.hosts {
		if p.pools {
			r.must(h.itself().SetPool(r.ctx(), api.PoolRequest{Template: api.DefaultTemplate}))
		}
	}
	// A fetch that has outlasted its caller is kept for ten minutes, for a repeat.
	r.eventually("the hosts to be as they were", 10*time.Minute+settling, func() error {
		for _, h := range r.hosts {
			spares := 0
			if p.pools {
				spares = 1
			}
			snapshots, slots := h.disk.names("snapshots"), h.disk.names("slots")
			if r.evicted && len(snapshots) == 0 {
				snapshots = r.templates
			}
			if vms, machines := len(h.vms.VMs()), h.disk.names("machines"); vms+len(machines) > 0 || len(slots) > spares || !slices.Equal(snapshots, r.templates) {
				return fmt.Errorf("%s has %d VMs, the slots %v, the machines %v and the snapshots %v", h, vms, slots, machines, snapshots)
			}
			if err := h.fetchesNothing(); err != nil {
				return err
			}
		}
		return nil
	})
	if !r.everShaken {
		r.eventually("the store to be as it was", settling, func() error { return r.storeIsClean() })
		return
	}
	// What a fault leaves of an upload is for the hourly collection. An hour with nodes
	// that tick costs as much as dozens of seeds, so it passes with them stopped.
	r.eventually("the store to have no record of a sandbox", 3*time.Hour, func() error {
		return errors.Join(r.atRest(), r.storeIsClean("/snapshots/", "/data/", "/collectors/"))
	})
	r.stopNodes()
	time.Sleep(2 * time.Hour)
	r.must(errorOf(chunkstore.New(r.store, nil).Collect(r.ctx())))
	r.must(r.storeIsClean())
}
