package worklock_test

import (
	"context"
	"errors"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/fleet/kv/kvtest"
	"github.com/kilnvm/kiln/node/internal/fleet/worklock"
)

func never() bool { return false }

func TestConcurrentNodesDoTheWorkOnce(t *testing.T) {
	f := kvtest.New(t)
	f.Stutter.Store(true)
	var begun atomic.Int32
	var done atomic.Bool
	var nodes sync.WaitGroup
	for range 5 {
		nodes.Go(func() {
			err := worklock.Locks{Store: f, Lapse: 30 * time.Second}.Do(t.Context(), "work", done.Load, func(context.Context) error {
				if !done.Load() {
					begun.Add(1)
					time.Sleep(100 * time.Millisecond)
					done.Store(true)
				}
				return nil
			})
			if err != nil || !done.Load() {
				t.Errorf("a node returned %v, with the work done: %t", err, done.Load())
			}
		})
	}
	nodes.Wait()
	if left, _ := f.List(t.Context(), "fleet/claims/"); begun.Load() != 1 || len(left) > 0 {
		t.Errorf("the work was begun %d times, and left %v", begun.Load(), left)
	}
}

func TestADeadNodesLockLapses(t *testing.T) {
	f := kvtest.New(t)
	locks := worklock.Locks{Store: f, Lapse: 300 * time.Millisecond}
	if err := f.Put(t.Context(), "fleet/claims/work", []byte(`{"node":"dead"}`)); err != nil {
		t.Fatal(err)
	}
	began, waited := time.Now(), time.Duration(0)
	err := locks.Do(t.Context(), "work", never, func(context.Context) error {
		waited = time.Since(began)
		return nil
	})
	if err != nil || waited < locks.Lapse {
		t.Errorf("the work began after %v, and gave %v", waited, err)
	}
}

func TestWorkEndsWithItsLock(t *testing.T) {
	for name, lose := range map[string]func(*kvtest.Fleet) error{
		"taken over": func(f *kvtest.Fleet) error { return f.Put(t.Context(), "fleet/claims/work", []byte("another's")) },
		"cut off": func(f *kvtest.Fleet) error {
			f.Down.Store(true)
			return nil
		},
	} {
		f := kvtest.New(t)
		err := worklock.Locks{Store: f, Lapse: 200 * time.Millisecond}.Do(t.Context(), "work", never, func(ctx context.Context) error {
			if err := lose(f); err != nil {
				return err
			}
			<-ctx.Done()
			return ctx.Err()
		})
		if left, _ := f.List(t.Context(), "fleet/claims/"); !errors.Is(err, store.ErrUnavailable) || len(left) != 1 {
			t.Errorf("%s: got %v, and the locks %v", name, err, left)
		}
	}
}
