// Package kvtest gives several nodes in one process a shared map on a folder store.
package kvtest

import (
	"context"
	"log/slog"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/fleet/kv"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A Fleet is what the nodes share. It is also their store.
type Fleet struct {
	store.Store
	Key *keyring.FleetKey
	// Down fails reads and conditional writes. Mute keeps nodes from telling each other.
	// Stutter has each conditional write made twice, as when its first reply is lost.
	Down, Mute, Stutter atomic.Bool
	// Reads counts them.
	Reads atomic.Int64

	mu   sync.Mutex
	maps []*kv.Map
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// New returns a fleet with no nodes.
func New(t testing.TB) *Fleet {
	folder, err := store.Open("file://"+t.TempDir(), store.S3Options{})
	check(t, err)
	key, err := keyring.AgreeOnFleetKey(t.Context(), folder, [][]byte{[]byte("a secret")}, nil)
	check(t, err)
	return &Fleet{Store: folder, Key: key}
}

// Get implements store.Store.
func (f *Fleet) Get(ctx context.Context, key string) ([]byte, store.Version, error) {
	if f.Reads.Add(1); f.Down.Load() {
		return nil, store.Absent, store.ErrUnavailable
	}
	return f.Store.Get(ctx, key)
}

// GetRange implements store.Store.
func (f *Fleet) GetRange(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	if f.Reads.Add(1); f.Down.Load() {
		return nil, store.ErrUnavailable
	}
	return f.Store.GetRange(ctx, key, offset, length)
}

// PutIf implements store.Store.
func (f *Fleet) PutIf(ctx context.Context, key string, data []byte, version store.Version) (store.Version, error) {
	if f.Down.Load() {
		return store.Absent, store.ErrUnavailable
	}
	if f.Stutter.Load() {
		_, _ = f.Store.PutIf(ctx, key, data, version)
	}
	return f.Store.PutIf(ctx, key, data, version)
}

// DB returns the database of a new node.
func DB(t testing.TB) *state.DB {
	db, err := state.Open(filepath.Join(t.TempDir(), "kiln.db"))
	check(t, err)
	t.Cleanup(func() { _ = db.Close() })
	return db
}

// Open starts a node's map. It looks at the store unasked as often as every says,
// until stop is called or the test ends.
func (f *Fleet) Open(t testing.TB, db *state.DB, every time.Duration) (m *kv.Map, stop func()) {
	m, err := kv.Open(kv.Config{
		Name: "test", Store: f, Key: f.Key.Own(), DB: db, Log: slog.New(slog.DiscardHandler), Every: every, Tell: f.tell,
	})
	check(t, err)
	f.mu.Lock()
	defer f.mu.Unlock()
	f.maps = append(f.maps, m)
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() { m.Run(ctx) })
	stop = func() {
		f.mu.Lock()
		f.maps = slices.DeleteFunc(f.maps, func(other *kv.Map) bool { return other == m })
		f.mu.Unlock()
		cancel()
		m.Close()
		running.Wait()
	}
	t.Cleanup(stop)
	return m, stop
}

func (f *Fleet) tell(ctx context.Context, notice []byte) {
	f.mu.Lock()
	maps := slices.Clone(f.maps)
	f.mu.Unlock()
	for _, m := range maps {
		if !f.Mute.Load() {
			_ = m.Receive(ctx, notice)
		}
	}
}

// Eventually waits until holds reports true.
func Eventually(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(5 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until " + what)
		}
	}
}
