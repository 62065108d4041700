package chunkstore

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"runtime"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
)

// A history starts with a stored parent and a deleted snapshot, and goes on with
// one operation that a test interrupts.
type history struct {
	t     *testing.T
	store *memoryStore
	files map[string]content
	dirs  map[string]string
}

func newHistory(t *testing.T) history {
	h := history{t, newMemoryStore(), map[string]content{}, map[string]string{}}
	for i, id := range []string{"parent", "child", "heir1", "heir2", "old"} {
		h.files[id] = sample(1).changed(uint64(i))
		h.dirs[id] = h.files[id].write(t)
	}
	expect(t, errors.Join(h.upload(h.store, "parent", "none"), h.upload(h.store, "old", "none"), h.delete(h.store, "old")), nil)
	return h
}

func (h history) upload(s store.Store, id, base string) error {
	_, err := small(s, nil).Upload(h.t.Context(), tenant, id, h.dirs[id], Base{ID: base})
	return err
}

func (h history) delete(s store.Store, id string) error {
	return New(s, nil).Delete(h.t.Context(), tenant, id)
}

func (h history) collect(s store.Store) error {
	_, err := impatient(s).Collect(h.t.Context())
	return err
}

func (h history) operations() map[string]func(store.Store) error {
	return map[string]func(store.Store) error{
		"upload":   func(s store.Store) error { return h.upload(s, "child", "parent") },
		"download": func(s store.Store) error { return h.files["parent"].check(h.t, New(s, nil), "parent") },
		"delete":   func(s store.Store) error { return h.delete(s, "parent") },
		"collect":  h.collect,
	}
}

// verify checks that the named snapshots exist and that all that exist are whole.
func (h history) verify(s store.Store, what string, present ...string) {
	h.t.Helper()
	expect(h.t, h.collect(s), nil)
	for id, files := range h.files {
		if must(New(s, nil).Has(h.t.Context(), tenant, id)) || slices.Contains(present, id) {
			if err := files.check(h.t, New(s, nil), id); err != nil {
				h.t.Fatalf("%s: %s: %v", what, id, err)
			}
		}
	}
	expectEmptied(h.t, s, "parent", "child", "heir1", "heir2")
}

func TestFaultAtEveryStep(t *testing.T) {
	h := newHistory(t)
	for name, operation := range h.operations() {
		for _, fault := range []string{"crash before", "crash after", "fail", "lose reply", "repeat"} {
			for at, reached := int64(1), true; reached; at++ {
				var step atomic.Int64
				s := h.store.clone()
				err := operation(hooked{s, func(_, _ string, call func() error) error {
					switch n := step.Add(1); {
					case n < at, n > at && !strings.HasPrefix(fault, "crash"):
						return call()
					case fault == "repeat":
						_ = call()
						return call()
					case n == at && (fault == "crash after" || fault == "lose reply"):
						_ = call()
					}
					return store.ErrUnavailable
				}})
				reached = step.Load() >= at
				what := fmt.Sprintf("%s, %s at step %d", name, fault, at)
				if err != nil && (fault == "repeat" || !errors.Is(err, store.ErrUnavailable)) {
					t.Fatalf("%s: %v", what, err)
				}
				present := map[string][]string{"upload": {"parent", "child"}, "collect": {"parent"}}[name]
				if err != nil {
					h.verify(s.clone(), what)
					expect(t, operation(s), nil)
				}
				h.verify(s, what+", then again", present...)
			}
		}
	}
}

// Between any two steps of an operation, other processes hand the parent's chunks
// to an heir and delete the parent, and between any later two do so once more.
func TestRivalsAtEveryStep(t *testing.T) {
	h := newHistory(t)
	for name, operation := range h.operations() {
		for _, collecting := range []int{0, 1, 2, 3} {
			for first, steps := 1, 1; first <= steps; first++ {
				for second := first + 1; second <= first+3 || (name == "collect" && second <= first+6); second++ {
					var mu sync.Mutex
					s, step, heir := h.store.clone(), 0, "parent"
					inherit := func(next string, collect bool) {
						err := errors.Join(h.upload(s, next, heir), h.delete(s, heir))
						if heir = next; collect {
							err = errors.Join(err, h.collect(s))
						}
						if err != nil {
							t.Error(err)
						}
					}
					err := operation(hooked{s, func(_, _ string, call func() error) error {
						mu.Lock()
						defer mu.Unlock()
						switch step++; step {
						case first:
							inherit("heir1", collecting&1 != 0)
						case second:
							inherit("heir2", collecting&2 != 0)
						}
						return call()
					}})
					steps = max(steps, step)
					what := fmt.Sprintf("%s, rivals at steps %d and %d, collecting %b", name, first, second, collecting)
					var present []string
					switch {
					case err == nil && name == "upload":
						present = []string{"child"}
					case err == nil, name == "upload" && errors.Is(err, store.ErrConflict), name == "download" && errors.Is(err, store.ErrNotFound):
					default:
						t.Fatalf("%s: %v", what, err)
					}
					if heir != "parent" {
						present = append(present, heir)
					}
					h.verify(s, what, present...)
				}
			}
		}
	}
}

// A collector decides that the parent is garbage, but its deletions arrive only
// after an upload, which had already chosen that parent, has finished.
func TestStalledCollector(t *testing.T) {
	h := newHistory(t)
	for at, reached := int64(1), true; reached; at++ {
		var step atomic.Int64
		var late sync.Map
		s := h.store.clone()
		stalled := hooked{s, func(op, key string, call func() error) error {
			if op != "delete" {
				return call()
			}
			late.Store(key, true)
			return nil
		}}
		expect(t, h.upload(hooked{s, func(_, _ string, call func() error) error {
			if step.Add(1) == at {
				must(0, h.delete(s, "parent"))
				must(New(stalled, nil).Collect(t.Context()))
			}
			return call()
		}}, "child", "parent"), nil)
		for key := range late.Range {
			expect(t, s.Delete(t.Context(), key.(string)), nil)
		}
		reached = step.Load() >= at
		h.verify(s, fmt.Sprintf("a collector that stalls at step %d", at), "child")
	}
}

func TestCollectSparesLivingUpload(t *testing.T) {
	h := newHistory(t)
	var mu sync.Mutex
	expect(t, h.upload(hooked{h.store, func(op, _ string, call func() error) error {
		mu.Lock()
		defer mu.Unlock()
		if op == "put" {
			must(0, h.delete(h.store, "parent"))
		}
		must(New(h.store, nil).Collect(t.Context()))
		return call()
	}}, "child", "parent"), nil)
	h.verify(h.store, "after collections at every step", "child")
}

// chaos runs workers that each keep a line of snapshots, built on their own and
// each other's, while calls fail and processes die. The seed fixes what they do,
// and the scheduler how they interleave.
func chaos(t *testing.T, s store.Store, keys *keyring.Keyring, seed uint64, rounds int) {
	const workers = 4
	var latest [workers]atomic.Value
	var all sync.Map
	var group sync.WaitGroup
	for w := range workers {
		latest[w].Store("none")
	}
	for w := range workers {
		group.Go(func() {
			random := rand.New(rand.NewPCG(seed, uint64(w)))
			faulty := func() store.Store {
				var step atomic.Int64
				at, dies, lands := random.Int64N(60), random.IntN(2) == 0, random.IntN(2) == 0
				return hooked{s, func(_, _ string, call func() error) error {
					runtime.Gosched()
					if n := step.Add(1); n < at || (n > at && !dies) {
						return call()
					} else if n == at && lands {
						_ = call()
					}
					return store.ErrUnavailable
				}}
			}
			tolerate := func(err error) bool {
				if err != nil && !errors.Is(err, store.ErrUnavailable) && !errors.Is(err, store.ErrConflict) {
					t.Errorf("seed %d: %v", seed, err)
				}
				return err == nil
			}
			files, kept := sample(1), "none"
			for round := range rounds {
				id, next := fmt.Sprintf("w%dr%d", w, round), files.changed(random.Uint64N(20))
				all.Store(id, true)
				bases := []Base{{ID: latest[random.IntN(workers)].Load().(string)}, {ID: kept}}
				if _, err := small(faulty(), keys).Upload(t.Context(), tenant, id, next.write(t), bases...); tolerate(err) {
					latest[w].Store(id)
					tolerate(New(faulty(), nil).Delete(t.Context(), tenant, kept))
					files, kept = next, id
				}
				collector := New(faulty(), nil)
				if random.IntN(8) == 0 {
					collector = impatient(faulty())
				}
				_, err := collector.Collect(t.Context())
				tolerate(err)
				if err := files.check(t, New(s, keys), kept); err != nil && kept != "none" {
					t.Errorf("seed %d: %s: %v", seed, kept, err)
				}
			}
		})
	}
	group.Wait()
	var ids []string
	for id := range all.Range {
		ids = append(ids, id.(string))
	}
	expectEmptied(t, s, ids...)
}

func TestChaos(t *testing.T) {
	keys := ageKeys(t)
	for seed := range uint64(5) {
		chaos(t, newMemoryStore(), keys, seed, 20)
	}
	chaos(t, folderStore(t), nil, 5, 10)
}
