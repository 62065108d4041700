package chunkstore

import (
	"context"
	"slices"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

// watched notes the keys and prefixes that are read.
type watched struct {
	store.Store
	listing func(prefix string)

	mu   sync.Mutex
	read []string
}

func (w *watched) note(key string) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.read = append(w.read, key)
}

func (w *watched) Get(ctx context.Context, key string) ([]byte, store.Version, error) {
	w.note(key)
	return w.Store.Get(ctx, key)
}

func (w *watched) List(ctx context.Context, prefix string) ([]store.Object, error) {
	if w.note(prefix); w.listing != nil {
		w.listing(prefix)
	}
	return w.Store.List(ctx, prefix)
}

func TestADeletionHasOneNodeReadOneTenant(t *testing.T) {
	ctx, s := t.Context(), folderStore(t)
	sample(1).upload(t, New(s, nil), "doomed")
	must(New(s, nil).Upload(ctx, tenant+"2", "kept", sample(2).write(t)))
	here, there := &watched{Store: s}, &watched{Store: s}
	a := New(here, nil)
	sweeper := NewSweeper(a)
	expect(t, a.Delete(ctx, tenant, "doomed"), nil)

	// A rival takes down the first collector's flag, and then dies.
	here.listing = func(prefix string) {
		if strings.Contains(prefix, collectorsFolder) {
			here.listing = nil
			expect(t, s.Delete(ctx, must(s.List(ctx, prefix))[0].Key), nil)
		}
	}
	for range 2 {
		expect(t, sweeper.Sweep(ctx), nil)
	}
	if left := must(s.List(ctx, tenantsPrefix+tenant+"/")); len(left) > 0 {
		t.Errorf("the store still has %v", left)
	}
	for _, key := range here.read {
		if !strings.HasPrefix(key, tenantsPrefix+tenant+"/") {
			t.Errorf("it read %s", key)
		}
	}
	here.read = nil
	expect(t, sweeper.Sweep(ctx), nil)
	expect(t, NewSweeper(New(there, nil)).Sweep(ctx), nil)
	if idle := append(here.read, there.read...); len(idle) > 0 {
		t.Errorf("with nothing to do, the nodes read %v", idle)
	}
}

func TestOneNodeSweepsTheWholeStore(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		s := &watched{Store: folderStore(t)}
		nodes := []*Sweeper{NewSweeper(New(s, nil)), NewSweeper(New(s, nil)), NewSweeper(New(s, nil))}
		passesIn := func(hours int) int {
			s.read = nil
			for range hours {
				time.Sleep(time.Hour)
				for _, node := range nodes {
					expect(t, node.Sweep(t.Context()), nil)
				}
			}
			return len(slices.DeleteFunc(s.read, func(key string) bool { return key != tenantsPrefix }))
		}
		if passes := passesIn(3); passes != 3 {
			t.Errorf("three hours had %d passes", passes)
		}
		nodes = nodes[1:]
		if passes := passesIn(3); passes != 3 {
			t.Errorf("three hours without the first node had %d passes", passes)
		}
	})
}

func TestAVersionedBucket(t *testing.T) {
	ctx := t.Context()
	_, options := storetest.S3(t)
	url, versions := storetest.Versioned(t, options, "versioned")
	s := must(store.Open(url, options))
	a := New(s, nil)
	sample(1).upload(t, a, "collected")
	sample(2).upload(t, a, "purged")
	for _, beat := range []string{"1", "2", "3"} {
		expect(t, s.Put(ctx, "leases/node", []byte(beat)), nil)
	}
	expect(t, a.Delete(ctx, tenant, "collected"), nil)
	sweeper := NewSweeper(a)
	sweeper.Every = 0
	expect(t, sweeper.Sweep(ctx), nil)
	expect(t, a.Purge(ctx, tenant), nil)
	if left := versions(""); !slices.Equal(left, []string{"leases/node", sweepObject}) {
		t.Errorf("the bucket has versions of %v", left)
	}
}
