package kv_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/fleet/kv"
	"github.com/kilnvm/kiln/node/internal/fleet/kv/kvtest"
)

const head, never = "fleet/test/head", time.Hour

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func join(t *testing.T, f *kvtest.Fleet) *kv.Map {
	m, _ := f.Open(t, kvtest.DB(t), never)
	return m
}

func set(m *kv.Map, name string, value any) error {
	return m.Change(func() (kv.Changes, error) { return kv.Changes{name: value}, nil })
}

func increment(m *kv.Map) error {
	return m.Change(func() (kv.Changes, error) {
		count, err := kv.Get[int](m, "count")
		if count == nil {
			count = new(0)
		}
		return kv.Changes{"count": *count + 1}, err
	})
}

func want(t *testing.T, m *kv.Map, records string) {
	t.Helper()
	var got []string
	for _, name := range m.Names("") {
		value, err := kv.Get[any](m, name)
		check(t, err)
		got = append(got, fmt.Sprintf("%s=%v", name, *value))
	}
	if strings.Join(got, " ") != records {
		t.Fatalf("the records are %q, want %q", got, records)
	}
}

func TestConcurrentChangesAreAllKeptOnce(t *testing.T) {
	for _, faulty := range []bool{false, true} {
		f := kvtest.New(t)
		f.Mute.Store(faulty)
		f.Stutter.Store(faulty)
		nodes := []*kv.Map{join(t, f), join(t, f), join(t, f)}
		var writers sync.WaitGroup
		for _, m := range nodes {
			writers.Go(func() {
				for range 50 {
					if err := increment(m); err != nil {
						t.Error(err)
					}
				}
			})
		}
		writers.Wait()
		for _, m := range append(nodes, join(t, f)) {
			check(t, m.Sync(t.Context()))
			want(t, m, "count=150")
		}
	}
}

func TestANodeThatWasAwayHearsOfJustWhatChanged(t *testing.T) {
	f, db := kvtest.New(t), kvtest.DB(t)
	writer := join(t, f)
	away, stop := f.Open(t, db, never)
	check(t, errors.Join(set(writer, "kept", 1), set(writer, "deleted", 1)))
	want(t, away, "deleted=1 kept=1")
	stop()

	check(t, set(writer, "deleted", nil))
	for range 200 { // which takes several new bases
		check(t, increment(writer))
	}
	if objects, err := f.List(t.Context(), "fleet/test/"); len(objects) != 2 {
		t.Errorf("the store has %v, %v; want the head and one base", objects, err)
	}

	f.Down.Store(true)
	away, _ = f.Open(t, db, never)
	want(t, away, "deleted=1 kept=1")
	var heard []string
	check(t, away.Follow(func(changed []string) error {
		heard = changed
		return nil
	}))
	if err := increment(away); !errors.Is(err, store.ErrUnavailable) {
		t.Fatalf("a change without the store gave %v", err)
	}
	f.Down.Store(false)
	check(t, away.Sync(t.Context()))
	want(t, away, "count=200 kept=1")
	if fmt.Sprint(heard) != "[count deleted]" {
		t.Errorf("the follower heard of %v", heard)
	}
}

func TestAFollowerThatFailedIsToldAgain(t *testing.T) {
	f := kvtest.New(t)
	writer, reader := join(t, f), join(t, f)
	full := errors.New("the disk is full")
	check(t, reader.Follow(func([]string) error { return full }))
	check(t, set(writer, "a", 1))
	if err := increment(reader); !errors.Is(err, full) {
		t.Fatalf("a change planned on what the follower lacks gave %v", err)
	}
	var heard []string
	check(t, reader.Follow(func(changed []string) error {
		heard = changed
		return nil
	}))
	if fmt.Sprint(heard) != "[a]" {
		t.Errorf("the follower heard of %v", heard)
	}
}

func TestAWriterWithoutTheKeyChangesNothing(t *testing.T) {
	f, other := kvtest.New(t), kvtest.New(t)
	m := join(t, f)
	check(t, set(m, "key", "a revoked one"))
	old, _, err := f.Get(t.Context(), head)
	check(t, err)
	if bytes.Contains(old, []byte("revoked")) {
		t.Error("the head is in the clear")
	}
	check(t, errors.Join(set(m, "key", nil), set(m, "tenant", 1)))
	stranger := join(t, other)
	for range 5 {
		check(t, set(stranger, "key", "a forged one"))
	}
	forged, _, err := other.Get(t.Context(), head)
	check(t, err)

	for content, saying := range map[string]string{
		string(forged): "no node of this fleet", string(old[:len(old)/2]) + "x": "damaged", "junk": "damaged", "kiln journal 2\n": "upgrade Kiln",
	} {
		check(t, f.Put(t.Context(), head, []byte(content)))
		if err := m.Sync(t.Context()); err == nil || !strings.Contains(err.Error(), saying) {
			t.Errorf("got %v, want an error that says %q", err, saying)
		}
		if m.Receive(t.Context(), []byte(content)) == nil {
			t.Error("a forged notice was taken")
		}
		want(t, m, "tenant=1")
	}
	for _, goBack := range []func() error{func() error { return f.Put(t.Context(), head, old) }, func() error { return f.Delete(t.Context(), head) }} {
		check(t, errors.Join(goBack(), m.Sync(t.Context())))
		newcomer, stop := f.Open(t, kvtest.DB(t), never)
		check(t, newcomer.Sync(t.Context()))
		want(t, newcomer, "tenant=1")
		stop()
	}
}

func TestMissesShareTheirLooksAtTheStore(t *testing.T) {
	f := kvtest.New(t)
	f.Mute.Store(true)
	writer, reader := join(t, f), join(t, f)
	check(t, set(writer, "new", 1))
	kvtest.Eventually(t, "a miss finds the record", func() bool {
		reader.CatchUp(t.Context())
		return len(reader.Names("")) == 1
	})
	before, began := f.Reads.Load(), time.Now()
	var misses sync.WaitGroup
	for range 1000 {
		misses.Go(func() { reader.CatchUp(t.Context()) })
	}
	misses.Wait()
	if reads, most := f.Reads.Load()-before, 4+int64(5*time.Since(began).Seconds()); reads > most {
		t.Errorf("1000 misses made %d reads, want at most %d", reads, most)
	}
}

// A busy store lets many changes pass between a write and its repetition.
type busyStore struct {
	store.Store
	meanwhile func()
}

func (s busyStore) PutIf(ctx context.Context, key string, data []byte, version store.Version) (store.Version, error) {
	_, _ = s.Store.PutIf(ctx, key, data, version)
	s.meanwhile()
	return s.Store.PutIf(ctx, key, data, version)
}

func TestALostReplyIsNoticedAfterANewBase(t *testing.T) {
	f := kvtest.New(t)
	other := join(t, f)
	config := other.Config
	config.DB, config.Store = kvtest.DB(t), busyStore{f, sync.OnceFunc(func() {
		check(t, set(other, "large", strings.Repeat("x", 300<<10)))
		check(t, set(other, "large", nil))
	})}
	m, err := kv.Open(config)
	check(t, err)
	check(t, increment(m))
	want(t, m, "count=1")
}
