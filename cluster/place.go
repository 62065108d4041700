package cluster

import (
	"cmp"
	"context"
	"iter"
	"math/rand/v2"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
)

// Want says what a sandbox needs of a node.
type Want struct {
	Size api.Size
	// Labels must all be among the node's.
	Labels map[string]string
	// Platform, unless nil, is one that the node must fit.
	Platform *api.Platform
	// Warm, unless empty, is a key that the node had better list in Status.Warm.
	Warm string
	// Prefer names a node to try first, if it is fit and seems to have room.
	Prefer string
	// Not names nodes to leave out.
	Not []string
}

const (
	sample      = 4 // nodes compared at a time, of which up to half are drawn from the warm
	maxAttempts = 8
	// warmth is how much fuller, as a share of its capacity, a warm node may be than a
	// cold one and still win. Beyond that the template spreads.
	warmth = 0.15
)

// Place yields the nodes on which to try a sandbox, this one among them: at most eight,
// all alive and ready, the best of a few random ones first. Only a node can admit, so
// those that seem full are yielded too, last. Break out of the loop when one accepts;
// going on means that it refused.
//
// Gossip is too old to steer a burst that enters at many nodes. So Place asks its few
// candidates for their figures, by one datagram each, and waits at most 25 ms. It also
// counts what it has sent to a node until that node's figures show it.
func (c *Cluster) Place(ctx context.Context, want Want) iter.Seq[Member] {
	return func(yield func(Member) bool) {
		ask := func(ids []string) { c.ask(ctx, ids) }
		c.view.place(want, rand.IntN, ask, func(m Member) bool { return ctx.Err() == nil && yield(m) })
	}
}

// An amount is of CPUs, memory and disk.
type amount [3]int64

func (a *amount) add(size api.Size, times int64) {
	a[0] += times * int64(size.CPUs)
	a[1] += times * size.MemoryBytes
	a[2] += times * size.DiskBytes
}

// A search is one placement.
type search struct {
	Want
	platform need
	warm     mark
	drawn    []*entry
}

// place has ask refresh the figures of some members.
func (v *view) place(want Want, random func(int) int, ask func([]string), yield func(Member) bool) {
	s := &search{Want: want, warm: markOf(want.Warm)}
	if want.Platform != nil {
		s.platform = needOf(*want.Platform)
	}
	var waiting []*entry
	for attempts := 0; attempts < maxAttempts; {
		fresh := v.sample(s, random)
		if waiting = append(waiting, fresh...); len(fresh) > 0 && len(waiting) > 1 {
			ask(v.markAsked(fresh))
		}
		// A sample with no room in it costs no attempt, as long as others can be drawn.
		insist := len(fresh) == 0 || len(s.drawn) >= sample*maxAttempts
		best, m, ok := v.take(s, waiting, insist)
		if !ok && insist {
			return
		}
		if ok {
			attempts++
			waiting = slices.DeleteFunc(waiting, func(e *entry) bool { return e == best })
			if v.try(best, want.Size, func() bool { return !yield(m) }) {
				return
			}
		}
	}
}

// sample picks members at random that this search has not seen. Those that seem to have
// room come before the others.
func (v *view) sample(s *search, random func(int) int) []*entry {
	v.mu.Lock()
	defer v.mu.Unlock()
	before := len(s.drawn)
	pick := func(upTo int, good func(*entry) bool) {
		// A shuffle that stops early, so that the usual cost does not grow with the fleet.
		for i := 0; i < len(v.all) && len(s.drawn)-before < upTo; i++ {
			j := i + random(len(v.all)-i)
			v.all[i], v.all[j] = v.all[j], v.all[i]
			if e := v.all[i]; good(e) && s.allows(e) && !slices.Contains(s.drawn, e) {
				s.drawn = append(s.drawn, e)
			}
		}
	}
	if e := v.byID[s.Prefer]; e != nil && before == 0 && s.allows(e) {
		s.drawn = append(s.drawn, e)
	}
	if s.Warm != "" {
		pick(sample/2, func(e *entry) bool { return e.warm.holds(s.warm) && e.hasRoom(s.Size) })
	}
	pick(sample, func(e *entry) bool { return e.hasRoom(s.Size) })
	pick(sample, func(*entry) bool { return true })
	return s.drawn[before:]
}

// markAsked notes that answers are due from some members, and returns their ids.
func (v *view) markAsked(members []*entry) (ids []string) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, e := range members {
		ids, e.unanswered = append(ids, e.ID), cmp.Or(e.unanswered, v.now())
	}
	return ids
}

func (s *search) allows(e *entry) bool {
	if e.Liveness != Alive || e.State != Ready || slices.Contains(s.Not, e.ID) || s.Platform != nil && !e.fits(s.platform) {
		return false
	}
	for name, value := range s.Labels {
		if has, ok := e.Labels[name]; !ok || has != value {
			return false
		}
	}
	return true
}

// take counts the sandbox against the best candidate. Unless told to insist, it takes
// none that seems full.
func (v *view) take(s *search, candidates []*entry, insist bool) (best *entry, m Member, ok bool) {
	v.mu.Lock()
	defer v.mu.Unlock()
	candidates = slices.DeleteFunc(slices.Clone(candidates), func(e *entry) bool { return !s.allows(e) || !insist && !e.hasRoom(s.Size) })
	if len(candidates) == 0 {
		return nil, Member{}, false
	}
	now := v.now()
	best = slices.MinFunc(candidates, func(a, b *entry) int { return cmp.Compare(s.cost(a, now), s.cost(b, now)) })
	best.sending.add(s.Size, 1)
	return best, best.Member, true
}

// cost is a node's fullness, from 0 to 1, with weights that put each rule before the next.
func (s *search) cost(e *entry, now time.Time) float64 {
	cost := e.fullness(s.Size)
	if !e.hasRoom(s.Size) {
		cost += 8
	}
	if e.ID == s.Prefer {
		cost -= 4
	}
	if !e.unanswered.IsZero() {
		// Every entry node has the same old figures, so chance must outweigh small differences.
		cost += 0.01 * float64(1+slices.Index(s.drawn, e)%sample)
		if e.refused || now.Sub(e.unanswered) > time.Second {
			cost += 2 // it may be full, or dead
		}
	}
	if s.Warm != "" && e.warm.holds(s.warm) {
		cost -= warmth
	}
	return cost
}

// try settles take's count, even if offer panics.
func (v *view) try(e *entry, size api.Size, offer func() bool) (accepted bool) {
	defer func() {
		v.mu.Lock()
		defer v.mu.Unlock()
		e.sending.add(size, -1)
		if e.refused = !accepted; accepted {
			e.sent.add(size, 1)
		}
	}()
	return offer()
}

func (e *entry) resources() [3]*api.Resource {
	return [3]*api.Resource{&e.Capacity.CPU, &e.Capacity.Memory, &e.Capacity.Disk}
}

func (e *entry) hasRoom(size api.Size) bool {
	var needed amount
	needed.add(size, 1)
	for i, r := range e.resources() {
		if r.Admissible-e.sending[i]-e.sent[i] < needed[i] {
			return false
		}
	}
	return true
}

// fullness is the share of the scarcest resource that would be promised, with one more sandbox.
func (e *entry) fullness(size api.Size) (most float64) {
	more := e.sending
	more.add(size, 1)
	for i, r := range e.resources() {
		if whole := float64(r.Reserved) + float64(r.Admissible); whole > 0 {
			most = max(most, (float64(r.Reserved)+float64(more[i]+e.sent[i]))/whole)
		}
	}
	return min(most, 1)
}
