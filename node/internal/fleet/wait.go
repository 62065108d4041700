package fleet

import (
	"context"
	"crypto/rand"
	"errors"
	"maps"
	mathrand "math/rand/v2"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
)

// A request that waits for room stands in the queues of several nodes at once. A node that has
// taken room for it asks the request's own node to confirm. Only the first is confirmed, and
// the request leaves the other queues.

const (
	// maxQueues is in how many queues a request stands.
	maxQueues = 8
	// lookEvery is how often it looks at the other nodes.
	lookEvery = time.Second
)

// A turn has a node wait for room, and then ask another to confirm.
type turn struct {
	ID       string        `json:"id"`
	Node     string        `json:"node"`
	Patience time.Duration `json:"patience"`
}

var confirmCall = call[string, struct{}]{"confirm", func(f *Fleet, _ context.Context, id string) (struct{}, error) {
	if confirm, ok := f.turns.Load(id); ok && confirm.(func() bool)() {
		return struct{}{}, nil
	}
	return struct{}{}, api.Errorf(api.CodeHostBusy, "the request no longer waits on this node")
}}

// inTurn has a request wait as t says. If this node is confirmed, begin comes before the start.
func (f *Fleet) inTurn(ctx context.Context, t *turn, begin func() error) context.Context {
	wait := admission.For(t.Patience)
	wait.Confirm = func() error {
		if _, err := confirmCall.on(ctx, f, t.Node, t.ID); err != nil {
			return err
		}
		return begin()
	}
	return admission.WithWait(ctx, wait)
}

// A start is a create or a resume.
type start struct {
	want cluster.Want
	// now tries the fleet once.
	now func(context.Context) (api.Sandbox, error)
	// onlyPrefer, if set, may say that for now no node but want.Prefer can serve it.
	onlyPrefer func(context.Context) bool
	// on puts it to one node, which refuses at once if the turn is nil.
	on func(ctx context.Context, node string, t *turn) (api.Sandbox, error)
}

// startInTurn waits for room as ctx says.
func (f *Fleet) startInTurn(ctx context.Context, s start) (api.Sandbox, error) {
	wait := admission.WaitOf(ctx)
	for ctx = admission.WithWait(ctx, admission.Wait{}); ; {
		started, err := s.now(ctx)
		if !admission.LacksRoom(err) || wait.Left() == 0 {
			return started, err
		}
		w := &waiting{
			fleet: f, start: s, wait: wait, refusal: err, ready: make(chan *place), ended: make(chan *place),
			places: map[string]*place{}, old: map[string]bool{}, skipped: map[string]bool{},
		}
		if started, err = w.run(ctx); !errors.Is(err, errBeginAgain) {
			return started, err
		}
		if err := retry.Sleep(ctx, min(lookEvery, wait.Left()/2)); err != nil {
			return started, err
		}
	}
}

var errBeginAgain = errors.New("the node that had room did not start the sandbox")

// waiting is the state of one request that waits.
type waiting struct {
	start
	fleet   *Fleet
	wait    admission.Wait
	refusal error // the latest for lack of room

	calls        sync.WaitGroup
	ready, ended chan *place
	places       map[string]*place // by node
	old          map[string]bool   // the nodes whose release has no queue
	skipped      map[string]bool   // true for good, and false until the next look
}

// A place is a request's in one node's queue.
type place struct {
	node  string
	leave context.CancelFunc
	// The node's answer is set before the place is sent to ended.
	sandbox api.Sandbox
	err     error
}

func (w *waiting) run(ctx context.Context) (api.Sandbox, error) {
	ctx, cancel := context.WithCancel(ctx)
	defer w.calls.Wait()
	defer cancel()
	over, look := time.After(w.wait.Left()), time.NewTicker(lookEvery)
	defer look.Stop()
	for w.joinQueues(ctx) {
		select {
		case p := <-w.ready:
			if w.places[p.node] == p {
				return w.follow(ctx, p)
			}
		case p := <-w.ended:
			if delete(w.places, p.node); w.isFinal(p.node, p.err) {
				return p.sandbox, p.err
			}
		case <-look.C:
			if s, done, err := w.tryOutside(ctx); done {
				return s, err
			}
		case <-over:
			return api.Sandbox{}, w.timedOut()
		case <-w.fleet.stopping.Done():
			return api.Sandbox{}, admission.ErrStopped
		case <-ctx.Done():
			return api.Sandbox{}, ctx.Err()
		}
	}
	return api.Sandbox{}, w.refusal
}

func (w *waiting) timedOut() error {
	err := coded(admission.TimedOut(w.refusal))
	if err.Retry == api.RetryElsewhere {
		err.Retry = api.RetryHere // the fleet has been tried
	}
	return err
}

// others lists, in random order, the nodes that could serve the request and do not have it.
func (w *waiting) others(ctx context.Context) []cluster.Member {
	want, tied := w.want, w.onlyPrefer != nil && w.onlyPrefer(ctx)
	others := slices.DeleteFunc(w.fleet.Cluster.Members(), func(m cluster.Member) bool {
		suits := !tied && isReady(m) && api.HasLabels(m.Labels, want.Labels) && (want.Platform == nil || m.Fits(*want.Platform))
		own := m.ID == want.Prefer && (tied || w.onlyPrefer != nil && m.ID == w.fleet.self) // even if it is cordoned
		return !suits && !own || w.places[m.ID] != nil || w.skipped[m.ID]
	})
	mathrand.Shuffle(len(others), func(i, j int) { others[i], others[j] = others[j], others[i] })
	return others
}

// joinQueues reports false if every node has refused the request for good.
func (w *waiting) joinQueues(ctx context.Context) bool {
	if len(w.places) >= maxQueues {
		return true
	}
	others := w.others(ctx)
	for _, m := range others {
		if _, resting := w.skipped[m.ID]; !resting && !w.old[m.ID] && (len(w.places) < maxQueues || m.ID == w.want.Prefer) {
			w.join(ctx, m.ID)
		}
	}
	return len(w.places)+len(others) > 0 || len(w.skipped) == 0
}

func (w *waiting) join(ctx context.Context, node string) {
	standing, leave := context.WithCancel(ctx)
	p, t := &place{node: node, leave: leave}, &turn{ID: rand.Text(), Node: w.fleet.self, Patience: w.wait.Left() + lookEvery}
	w.places[node] = p
	w.fleet.turns.Store(t.ID, func() bool {
		select {
		case w.ready <- p:
			return standing.Err() == nil
		case <-standing.Done():
			return false
		}
	})
	w.calls.Go(func() {
		defer w.fleet.turns.Delete(t.ID)
		p.sandbox, p.err = w.on(standing, node, t)
		leave()
		select {
		case w.ended <- p:
		case <-ctx.Done():
		}
	})
}

// follow leaves all other queues, and returns the answer of the node that was confirmed.
func (w *waiting) follow(ctx context.Context, confirmed *place) (api.Sandbox, error) {
	for _, p := range w.places {
		if p != confirmed {
			p.leave()
		}
	}
	for {
		select {
		case p := <-w.ended:
			if p != confirmed {
				continue
			}
			if refused(p.err) || isMove(p.err) {
				return p.sandbox, errBeginAgain
			}
			return p.sandbox, p.err
		case <-ctx.Done():
			return api.Sandbox{}, ctx.Err()
		}
	}
}

// tryOutside puts the request to a node that seems to have room, and in whose queue it does
// not stand. No node is confirmed meanwhile.
func (w *waiting) tryOutside(ctx context.Context) (s api.Sandbox, done bool, err error) {
	maps.DeleteFunc(w.skipped, func(_ string, forGood bool) bool { return !forGood })
	others, size := w.others(ctx), w.want.Size
	i := slices.IndexFunc(others, func(m cluster.Member) bool {
		c := m.Capacity
		return (w.old[m.ID] || len(w.places) >= maxQueues) &&
			c.CPU.Admissible >= int64(size.CPUs) && c.Memory.Admissible >= size.MemoryBytes && c.Disk.Admissible >= size.DiskBytes
	})
	if i < 0 {
		return s, false, nil
	}
	s, err = w.on(ctx, others[i].ID, nil)
	switch lost, _ := errors.AsType[*rpc.Unreachable](err); {
	case lost != nil:
		return s, lost.Sent, err
	case isMove(err):
		return s, true, errBeginAgain
	default:
		return s, !admission.LacksRoom(err) && w.isFinal(others[i].ID, err), err
	}
}

// isFinal reports that the answer of a node which was not confirmed is the request's.
// Otherwise it notes when to ask that node again.
func (w *waiting) isFinal(node string, err error) bool {
	switch code := api.CodeOf(err); {
	case err == nil: // a repeat, or a sandbox that runs already
		return true
	case code == api.CodeNotFound:
		w.old[node] = true
	case admission.LacksRoom(err): // it could never fit there, or the queue is full
		w.skipped[node], w.refusal = true, err
	case isMove(err) && node != w.want.Prefer, code == api.CodeHostBusy, code == api.CodeNodeCordoned,
		code == api.CodeNodeUnreachable, code == api.CodeStoreUnavailable, code == api.CodeInterrupted:
		w.skipped[node] = false
	case refused(err), w.want.Prefer != "" && node != w.want.Prefer: // only Prefer is sure to have the snapshot
		w.skipped[node] = true
	default:
		return true
	}
	return false
}
