package chunkstore

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

const tenant = "acme"

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func expect(t testing.TB, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

func folderStore(t testing.TB) store.Store {
	return must(store.Open("file://"+t.TempDir(), store.S3Options{}))
}

func keysFor(config keyring.Config) *keyring.Keyring {
	return must(keyring.New(map[string]keyring.Config{tenant: config}))
}

func ageKeys(t testing.TB) *keyring.Keyring {
	return keysFor(keyring.Config{AgeIdentity: storetest.AgeIdentity(t)})
}

// small returns a Store in which a few chunks already make several packs.
func small(s store.Store, keys *keyring.Keyring) *Store {
	a := New(s, keys)
	a.packBytes = 3 * chunkSize
	return a
}

// impatient returns a keyless Store that takes every upload for abandoned.
func impatient(s store.Store) *Store {
	a := New(s, nil)
	a.AbandonAfter = -time.Hour
	return a
}

func noise(seed uint64, size int) []byte {
	data := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte(fmt.Appendf(nil, "%32d", seed))).Read(data)
	return data
}

// content is the files of a snapshot.
type content map[string][]byte

func sample(seed uint64) content {
	return content{"memory": noise(seed, 7*chunkSize), "state": noise(seed+1<<40, 100)}
}

// changed returns a copy with one chunk of the memory replaced.
func (c content) changed(seed uint64) content {
	next := maps.Clone(c)
	next["memory"] = bytes.Clone(c["memory"])
	copy(next["memory"][int(seed%7)*chunkSize:], noise(seed+1<<41, chunkSize))
	return next
}

func (c content) write(t testing.TB) string {
	dir := t.TempDir()
	for name, data := range c {
		expect(t, os.WriteFile(filepath.Join(dir, name), data, 0o600), nil)
	}
	return dir
}

func (c content) upload(t testing.TB, a *Store, id string, bases ...Base) Stats {
	t.Helper()
	stats, err := a.Upload(t.Context(), tenant, id, c.write(t), bases...)
	expect(t, err, nil)
	return stats
}

// check downloads a snapshot, and fails the test if that succeeds with other
// content or fails and leaves files.
func (c content) check(t testing.TB, a *Store, id string, bases ...Base) error {
	t.Helper()
	dir, got := t.TempDir(), content{}
	err := a.Download(t.Context(), tenant, id, dir, bases...)
	for _, entry := range must(os.ReadDir(dir)) {
		got[entry.Name()] = must(os.ReadFile(filepath.Join(dir, entry.Name())))
	}
	if err == nil && !maps.EqualFunc(got, c, bytes.Equal) {
		t.Errorf("%s came back with other content", id)
	}
	if err != nil && len(got) > 0 {
		t.Errorf("a failed download of %s left files", id)
	}
	return err
}

func objects(s store.Store) []string {
	var keys []string
	for _, object := range must(s.List(context.Background(), "")) {
		keys = append(keys, object.Key)
	}
	return keys
}

func read(s store.Store, object string) []byte {
	data, _, err := s.Get(context.Background(), object)
	return must(data, err)
}

// expectEmptied deletes snapshots and checks that one collection leaves nothing.
func expectEmptied(t testing.TB, s store.Store, ids ...string) {
	t.Helper()
	for _, id := range ids {
		expect(t, impatient(s).Delete(t.Context(), tenant, id), nil)
	}
	_, err := impatient(s).Collect(t.Context())
	expect(t, err, nil)
	if left := objects(s); len(left) > 0 {
		t.Fatalf("left in the store: %q", left)
	}
}

// hooked runs every call of a store through around, which may delay it, repeat
// it, skip it or hide its result.
type hooked struct {
	store.Store
	around func(op, key string, call func() error) error
}

func (h hooked) Get(ctx context.Context, key string) (data []byte, v store.Version, err error) {
	err = h.around("get", key, func() (err error) { data, v, err = h.Store.Get(ctx, key); return err })
	return data, v, err
}

func (h hooked) GetRange(ctx context.Context, key string, offset, length int64) (data []byte, err error) {
	err = h.around("range", key, func() (err error) { data, err = h.Store.GetRange(ctx, key, offset, length); return err })
	return data, err
}

func (h hooked) Put(ctx context.Context, key string, data []byte) error {
	return h.around("put", key, func() error { return h.Store.Put(ctx, key, data) })
}

func (h hooked) PutIf(ctx context.Context, key string, data []byte, from store.Version) (v store.Version, err error) {
	err = h.around("swap", key, func() (err error) { v, err = h.Store.PutIf(ctx, key, data, from); return err })
	return v, err
}

func (h hooked) Delete(ctx context.Context, key string) error {
	return h.around("delete", key, func() error { return h.Store.Delete(ctx, key) })
}

// List is the worst that the contract allows: it has only the objects that exist
// at both ends of the call, and a "relist" step lies between them.
func (h hooked) List(ctx context.Context, prefix string) ([]store.Object, error) {
	var before, after []store.Object
	err := h.around("list", prefix, func() (err error) { before, err = h.Store.List(ctx, prefix); return err })
	if err == nil {
		err = h.around("relist", prefix, func() (err error) { after, err = h.Store.List(ctx, prefix); return err })
	}
	return slices.DeleteFunc(after, func(o store.Object) bool {
		return !slices.ContainsFunc(before, func(b store.Object) bool { return b.Key == o.Key })
	}), err
}

// memoryStore spares the tests that take thousands of steps a sync at each.
type memoryStore struct {
	mu      sync.Mutex
	objects map[string][]byte
}

func newMemoryStore() *memoryStore { return &memoryStore{objects: map[string][]byte{}} }

func (m *memoryStore) clone() *memoryStore { return &memoryStore{objects: maps.Clone(m.objects)} }

func (m *memoryStore) Get(_ context.Context, key string) ([]byte, store.Version, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	data, ok := m.objects[key]
	if !ok {
		return nil, store.Absent, store.ErrNotFound
	}
	return bytes.Clone(data), store.Version(data), nil
}

func (m *memoryStore) GetRange(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	data, _, err := m.Get(ctx, key)
	return data[min(offset, int64(len(data))):min(offset+length, int64(len(data)))], err
}

func (m *memoryStore) Put(_ context.Context, key string, data []byte) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.objects[key] = data
	return nil
}

func (m *memoryStore) PutIf(_ context.Context, key string, data []byte, from store.Version) (store.Version, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if store.Version(m.objects[key]) != from {
		return store.Absent, store.ErrConflict
	}
	m.objects[key] = data
	return store.Version(data), nil
}

func (m *memoryStore) Delete(_ context.Context, key string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	delete(m.objects, key)
	return nil
}

func (m *memoryStore) List(_ context.Context, prefix string) (list []store.Object, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(m.objects)) {
		if strings.HasPrefix(key, prefix) {
			list = append(list, store.Object{Key: key, Size: int64(len(m.objects[key])), Modified: time.Now()})
		}
	}
	return list, nil
}
