package storetest

import (
	"context"
	"crypto/sha256"
	"fmt"
	"maps"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/store"
)

// Memory is a store.Store that needs no disk or socket. The zero value is empty.
type Memory struct {
	mu      sync.Mutex
	objects map[string]object
}

type object struct {
	data     []byte
	version  store.Version
	modified time.Time
}

// Clone returns a store with the same objects.
func (m *Memory) Clone() *Memory {
	m.mu.Lock()
	defer m.mu.Unlock()
	return &Memory{objects: maps.Clone(m.objects)}
}

// Get implements store.Store.
func (m *Memory) Get(ctx context.Context, key string) ([]byte, store.Version, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	o, found := m.objects[key]
	if err := ctx.Err(); err != nil {
		return nil, store.Absent, err
	} else if !found {
		return nil, store.Absent, fmt.Errorf("%s: %w", key, store.ErrNotFound)
	}
	return slices.Clone(o.data), o.version, nil
}

// GetRange implements store.Store.
func (m *Memory) GetRange(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	data, _, err := m.Get(ctx, key)
	return data[min(offset, int64(len(data))):min(offset+length, int64(len(data)))], err
}

// Put implements store.Store.
func (m *Memory) Put(ctx context.Context, key string, data []byte) error {
	_, err := m.put(ctx, key, data, nil)
	return err
}

// PutIf implements store.Store.
func (m *Memory) PutIf(ctx context.Context, key string, data []byte, version store.Version) (store.Version, error) {
	return m.put(ctx, key, data, &version)
}

func (m *Memory) put(ctx context.Context, key string, data []byte, at *store.Version) (store.Version, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	if err := ctx.Err(); err != nil {
		return store.Absent, err
	} else if at != nil && m.objects[key].version != *at {
		return store.Absent, fmt.Errorf("%s: %w", key, store.ErrConflict)
	}
	if m.objects == nil {
		m.objects = map[string]object{}
	}
	m.objects[key] = object{slices.Clone(data), store.Version(fmt.Sprintf("%x", sha256.Sum256(data))), time.Now()}
	return m.objects[key].version, nil
}

// Delete implements store.Store.
func (m *Memory) Delete(ctx context.Context, key string) error {
	m.mu.Lock()
	defer m.mu.Unlock()
	if ctx.Err() == nil {
		delete(m.objects, key)
	}
	return ctx.Err()
}

// List implements store.Store.
func (m *Memory) List(ctx context.Context, prefix string) (listed []store.Object, err error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	for key, o := range m.objects {
		if strings.HasPrefix(key, prefix) {
			listed = append(listed, store.Object{Key: key, Size: int64(len(o.data)), Modified: o.modified})
		}
	}
	slices.SortFunc(listed, func(a, b store.Object) int { return strings.Compare(a.Key, b.Key) })
	return listed, ctx.Err()
}
