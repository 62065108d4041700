package snapshots

import (
	"context"
	"errors"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"sync"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/node/internal/keylock"
)

// A pin is a node's own duplicate, in the store, of a snapshot that its VMs are still fetching. So
// the snapshot can be deleted meanwhile, and every collector spares its packs. A pin does not
// expire: a disk that a power cut has left partial needs it for as long as the host is down.
//
// Each is first noted by an empty file, ID.TENANT, so that a crash leaks none.
type pins struct {
	dir, node string
	chunks    *chunkstore.Store
	changing  keylock.Set // by id

	mu      sync.Mutex
	tenants map[string]string // by id
	going   map[string]bool   // those whose deletion has begun
}

func openPins(config Config) (*pins, error) {
	ps := &pins{dir: config.PinsDir, node: config.Node, chunks: config.Chunks, tenants: map[string]string{}, going: map[string]bool{}}
	entries, err := os.ReadDir(ps.dir)
	for _, entry := range entries {
		id, tenant, _ := strings.Cut(entry.Name(), ".")
		ps.tenants[id] = tenant
	}
	if errors.Is(err, fs.ErrNotExist) {
		return ps, nil
	}
	return ps, err
}

func pinPrefix(node string) string { return "pin-" + node + "-" }

// name is the id that a snapshot's pin has in the store.
func (ps *pins) name(id string) string { return pinPrefix(ps.node) + id }

func (ps *pins) path(tenant, id string) string { return filepath.Join(ps.dir, id+"."+tenant) }

func (ps *pins) has(id string) bool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	return ps.tenants[id] != "" && !ps.going[id]
}

func (ps *pins) add(ctx context.Context, tenant, id string, layout *chunkstore.Layout) error {
	unlock, err := ps.changing.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	ps.mu.Lock()
	ps.tenants[id] = tenant
	delete(ps.going, id)
	ps.mu.Unlock()
	if err := errors.Join(os.MkdirAll(ps.dir, 0o700), os.WriteFile(ps.path(tenant, id), nil, 0o600)); err != nil {
		return err
	}
	if err := durable.SyncAll(ps.dir, filepath.Dir(ps.dir)); err != nil {
		return err
	}
	return ps.chunks.Duplicate(ctx, layout, ps.name(id))
}

// drop removes the pins that are not needed.
func (ps *pins) drop(ctx context.Context, needed func(id string) bool) error {
	ps.mu.Lock()
	all := maps.Clone(ps.tenants)
	ps.mu.Unlock()
	for id, tenant := range all {
		if err := ps.dropOne(ctx, tenant, id, needed); err != nil {
			return err
		}
	}
	return nil
}

func (ps *pins) dropOne(ctx context.Context, tenant, id string, needed func(id string) bool) error {
	if needed(id) {
		return nil
	}
	unlock, err := ps.changing.Lock(ctx, id)
	if err != nil {
		return err
	}
	defer unlock()
	// No fill may find the pin once it has been judged needless.
	ps.mu.Lock()
	doomed := !needed(id)
	if doomed {
		ps.going[id] = true
	}
	ps.mu.Unlock()
	if !doomed {
		return nil
	}
	if err := ps.chunks.Delete(ctx, tenant, ps.name(id)); err != nil {
		return err
	}
	ps.mu.Lock()
	delete(ps.tenants, id)
	delete(ps.going, id)
	ps.mu.Unlock()
	return os.RemoveAll(ps.path(tenant, id))
}

func (c *Cache) needsPin(id string) bool {
	c.mu.Lock()
	held := c.held[id] != nil
	c.mu.Unlock()
	return held && !c.IsWhole(id)
}

// DropPinsOf removes what a node that is gone for good has pinned of a tenant's.
func (c *Cache) DropPinsOf(ctx context.Context, node, tenant string) error {
	return c.Chunks.DeleteAll(ctx, tenant, pinPrefix(node))
}
