package sandbox

import (
	"context"
	"maps"
	"slices"
	"sync"

	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A table finds the node's sandboxes. It includes those that are deleted or taken, until the
// store is rid of them.
type table struct {
	// saving has the id of each new sandbox, from before its record is saved until it is here.
	saving keylock.Set

	mu        sync.Mutex
	byID      map[string]*sandbox
	byRequest map[string][]*sandbox // by idempotency key
	changed   map[*sandbox]bool     // those that the housekeeper's next tick must look at
}

func newTable() *table {
	return &table{byID: map[string]*sandbox{}, byRequest: map[string][]*sandbox{}, changed: map[*sandbox]bool{}}
}

func (t *table) add(sb *sandbox) {
	key := sb.get().Request.Key
	t.mu.Lock()
	defer t.mu.Unlock()
	t.byID[sb.id], t.changed[sb] = sb, true
	if key != "" {
		t.byRequest[key] = append(t.byRequest[key], sb)
	}
}

func (t *table) remove(sb *sandbox) {
	key := sb.get().Request.Key
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.byID[sb.id] == sb {
		delete(t.byID, sb.id)
	}
	if t.byRequest[key] = slices.DeleteFunc(t.byRequest[key], func(other *sandbox) bool { return other == sb }); len(t.byRequest[key]) == 0 {
		delete(t.byRequest, key)
	}
}

// get returns nil if there is none.
func (t *table) get(id string) *sandbox {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.byID[id]
}

func (t *table) all() []*sandbox {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Collect(maps.Values(t.byID))
}

// madeWith returns the sandboxes of an idempotency key.
func (t *table) madeWith(key string) []*sandbox {
	t.mu.Lock()
	defer t.mu.Unlock()
	return slices.Clone(t.byRequest[key])
}

// find returns a tenant's sandbox, or errNotHere, or the API's error for one that is deleted.
func (t *table) find(ctx context.Context, tenant, id string) (*sandbox, error) {
	sb := t.get(id)
	if sb == nil {
		// Whoever has learnt of a sandbox from a listing or an event must find it.
		unlock, err := t.saving.Lock(ctx, id)
		if err != nil {
			return nil, err
		}
		unlock()
		sb = t.get(id)
	}
	switch {
	case sb == nil || sb.get().Tenant != tenant: // another tenant's takes the same path, to the same answer
		return nil, errNotHere
	case sb.get().State != state.Deleted:
		return sb, nil
	case sb.owner.IsTaken():
		return nil, errNotHere
	default:
		return nil, notFound(id)
	}
}

func (t *table) markChanged(sb *sandbox) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.changed[sb] = true
}

// takeChanged returns the sandboxes that have been marked since its last call.
func (t *table) takeChanged() []*sandbox {
	t.mu.Lock()
	defer t.mu.Unlock()
	maps.DeleteFunc(t.changed, func(sb *sandbox, _ bool) bool { return t.byID[sb.id] != sb })
	changed := slices.Collect(maps.Keys(t.changed))
	clear(t.changed)
	return changed
}
