package fair

import (
	"context"
	"math/rand/v2"
	"slices"
	"strconv"
	"testing"
	"testing/synctest"
)

func TestABudgetAlwaysLeavesAQuarter(t *testing.T) {
	type holding struct {
		party   string
		n       int64
		release func()
	}
	for seed := range uint64(200) {
		random := rand.New(rand.NewPCG(seed, 0))
		size := 1 + random.Int64N(500)
		b, free, held := NewBudget(size), size, map[string]int64{}
		var all []holding
		for range 500 {
			if len(all) > 0 && random.IntN(3) == 0 {
				i := random.IntN(len(all))
				h := all[i]
				all = slices.Delete(all, i, i+1)
				h.release()
				h.release()
				held[h.party], free = held[h.party]-h.n, free+h.n
				continue
			}
			party, n := strconv.Itoa(random.IntN(4)), 1+random.Int64N(8)
			release, ok := b.Take(party, n)
			last := held[party] == 0 && n == 1 && free > 0
			if want := last || held[party]+n <= 3*(free-n); ok != want {
				t.Fatalf("seed %d: with %d held and %d free, taking %d gave %v", seed, held[party], free, n, ok)
			}
			if ok {
				all = append(all, holding{party, n, release})
				held[party], free = held[party]+n, free-n
			}
		}
		for _, h := range all {
			h.release()
		}
		if b.free != size || len(b.held) != 0 {
			t.Fatalf("seed %d: %d of %d are free at the end, and %v held", seed, b.free, size, b.held)
		}
	}
}

func TestGreedyPartiesComeToEqualShares(t *testing.T) {
	for seed := range uint64(20) {
		random := rand.New(rand.NewPCG(seed, 0))
		b, held := NewBudget(1000), make([][]func(), 2+random.IntN(5))
		fill := func(party int) {
			for {
				release, ok := b.Take(strconv.Itoa(party), 1)
				if !ok {
					return
				}
				held[party] = append(held[party], release)
			}
		}
		fill(0)
		for range 10_000 {
			if party := random.IntN(len(held)); len(held[party]) > 0 {
				held[party][0]()
				held[party] = held[party][1:]
			}
			fill(random.IntN(len(held)))
		}
		for party, want := range slices.Repeat([]int{3000 / (1 + 3*len(held))}, len(held)) {
			if got := len(held[party]); got < want*8/10 || got > want*12/10 {
				t.Errorf("seed %d: party %d of %d holds %d, want about %d", seed, party, len(held), got, want)
			}
		}
	}
}

// A caller is one call of Wait.
type caller struct {
	party  string
	cancel func()
	done   func() // nil until its turn has come
	known  bool   // the test has seen that it came
}

func call(turns *Turns, party string) *caller {
	ctx, cancel := context.WithCancel(context.Background())
	c := &caller{party: party, cancel: cancel}
	go func() { c.done, _ = turns.Wait(ctx, party) }()
	synctest.Wait()
	return c
}

func (c *caller) end() {
	if c.done != nil {
		c.done()
	}
	c.cancel()
	synctest.Wait()
}

func TestATurnGoesToThePartyWithTheFewest(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		for seed := range uint64(100) {
			random := rand.New(rand.NewPCG(seed, 0))
			width := 1 + random.IntN(5)
			turns := NewTurns(width)
			var callers []*caller
			for step := 0; step < 200 || len(callers) > 0; step++ {
				if step < 200 && (len(callers) == 0 || random.IntN(5) < 3) {
					callers = append(callers, call(turns, strconv.Itoa(random.IntN(1+random.IntN(4)))))
				} else {
					i := random.IntN(1 + random.IntN(len(callers)))
					callers[i].end()
					callers = slices.Delete(callers, i, i+1)
				}
				has, served := map[string]int{}, 0
				for _, c := range callers {
					if c.known {
						has[c.party]++
					}
				}
				for i, c := range callers {
					if c.done == nil {
						continue
					}
					served++
					for j, other := range callers {
						if !c.known && other.done == nil && (has[other.party] < has[c.party] || other.party == c.party && j < i) {
							t.Fatalf("seed %d: %s went before %s, with %v", seed, c.party, other.party, has)
						}
					}
					c.known = true
				}
				if served != min(width, len(callers)) {
					t.Fatalf("seed %d: %d of %d callers have one of %d turns", seed, served, len(callers), width)
				}
			}
			if turns.free != width || len(turns.parties)+len(turns.waiting) != 0 {
				t.Fatalf("seed %d: something is left: %+v", seed, turns)
			}
		}
	})
}

func TestEqualPartiesAlternate(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		turns, order := NewTurns(1), ""
		var callers []*caller
		for _, party := range "aaaaabbcc" {
			callers = append(callers, call(turns, string(party)))
		}
		for len(callers) > 0 {
			i := slices.IndexFunc(callers, func(c *caller) bool { return c.done != nil })
			order += callers[i].party
			callers[i].end()
			callers = slices.Delete(callers, i, i+1)
		}
		if want := "aabcabcaa"; order != want {
			t.Errorf("served in the order %s, want %s", order, want)
		}
	})
}

func TestARingDropsTheOldestOfTheLargestParty(t *testing.T) {
	type entry struct {
		item  *Item[int]
		party string
		size  int64
	}
	for seed := range uint64(100) {
		random := rand.New(rand.NewPCG(seed, 0))
		size := 1 + random.Int64N(100)
		ring := NewRing[int](size)
		var model []entry // oldest first
		for value := range 300 {
			var dropped, want []int
			party, n := strconv.Itoa(random.IntN(1+random.IntN(12))), 1+random.Int64N(1+int64(seed%4))
			switch i, action := random.IntN(max(len(model), 1)), random.IntN(5); {
			case action > 1 || len(model) == 0:
				var item *Item[int]
				item, dropped = ring.Add(party, value, n)
				model = append(model, entry{item, party, n})
			case action == 1:
				dropped, model[i].size = ring.Grow(model[i].item, n), model[i].size+n
			default:
				ring.Remove(model[i].item)
				ring.Remove(model[i].item)
				model = slices.Delete(model, i, i+1)
			}
			for {
				has, total, most := map[string]int64{}, int64(0), int64(0)
				for _, e := range model {
					has[e.party] += e.size
					total, most = total+e.size, max(most, has[e.party])
				}
				if total <= size {
					break
				}
				i := slices.IndexFunc(model, func(e entry) bool { return has[e.party] == most })
				want = append(want, model[i].item.Value)
				model = slices.Delete(model, i, i+1)
			}
			var kept []int
			for _, e := range model {
				if e.party == party {
					kept = append(kept, e.item.Value)
				}
			}
			if got := slices.Collect(ring.Of(party)); !slices.Equal(dropped, want) || !slices.Equal(got, kept) {
				t.Fatalf("seed %d: dropped %v and kept %v, want %v and %v", seed, dropped, got, want, kept)
			}
		}
		for _, e := range model {
			ring.Remove(e.item)
		}
		if ring.free != size || len(ring.shares)+len(ring.largest) != 0 {
			t.Fatalf("seed %d: something is left: %+v", seed, ring)
		}
	}
}
