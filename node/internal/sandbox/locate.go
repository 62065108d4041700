package sandbox

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/network/ingress"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// A Place is a kind of Whereabouts.
type Place int

// The places.
const (
	Here        Place = iota // this node has it
	Elsewhere                // Node has it, and alone can answer for it
	Stored                   // any node may take it; Node has the local copy
	Unavailable              // Node has it, and is absent
)

// Whereabouts says where a sandbox is.
type Whereabouts struct {
	Place   Place
	Node    string
	Sandbox api.Sandbox
}

// doubtPatience is how long Locate waits for the store to speak of a local sandbox.
const doubtPatience = 3 * time.Second

// Has reports that this node has a record of a sandbox, which may be stale.
func (m *Manager) Has(id string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.sandboxes[id] != nil
}

// Locate finds a sandbox. For one of this node's it asks the store only if another node
// could have taken it, and then forgets a stale copy.
func (m *Manager) Locate(ctx context.Context, tenant, id string) (Whereabouts, error) {
	sb, err := m.local(tenant, id)
	if err == nil && m.inDoubt(sb.get()) {
		limited, cancel := context.WithTimeout(ctx, doubtPatience)
		defer cancel()
		// Without an answer it counts as here: nothing runs it until there is one.
		_ = m.recheck(limited, sb)
		sb, err = m.local(tenant, id)
	}
	if err == nil {
		return Whereabouts{Here, m.DB.NodeID, m.view(sb.get())}, nil
	} else if !errors.Is(err, errNotHere) {
		return Whereabouts{}, err
	}
	record, owner, err := m.remote(ctx, tenant, id)
	if err != nil {
		return Whereabouts{}, err
	}
	w := Whereabouts{Elsewhere, owner.Node, m.view(m.fromAfar(record, owner))}
	if owner.State == ownedPaused {
		w.Place = Stored
	} else if m.isOrphan(owner) {
		w.Place = Unavailable
	}
	return w, nil
}

func (m *Manager) inDoubt(record *state.Sandbox) bool {
	if !m.inFleet() || !record.Store.Offered && !m.isFenced(record) {
		return false
	}
	_, held := m.Lease.Held()
	return held || record.Store.Offered
}

// isOrphan holds for a sandbox that is not on this node, and that no node answers for. The
// store names this node itself if a take was cut short.
func (m *Manager) isOrphan(owner *chunkstore.Ownership) bool {
	return owner.State != ownedPaused && (m.isAbsent(owner.Node) || m.inFleet() && owner.Node == m.DB.NodeID)
}

// fromAfar makes a record from the store say what this node knows of its owner.
func (m *Manager) fromAfar(record *state.Sandbox, owner *chunkstore.Ownership) *state.Sandbox {
	if m.isOrphan(owner) {
		record.State, record.ExpiresAt = api.StateUnavailable, time.Time{}
	}
	return record
}

// ListAbsent returns a page of a tenant's sandboxes on a node that cannot be asked, as
// the store has them. Each page costs a read of them all.
func (m *Manager) ListAbsent(ctx context.Context, tenant, node string, options api.ListOptions) (*api.SandboxList, error) {
	holdings, err := m.Chunks.Holdings(ctx, node, tenant)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	var records []*state.Sandbox
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(4 * storeReaders)
	for _, h := range holdings {
		group.Go(func() error {
			record, owner, err := m.remote(ctx, tenant, h.Sandbox)
			if err == nil && owner.Node == node && owner.Epoch == h.Epoch {
				mu.Lock()
				defer mu.Unlock()
				records = append(records, m.fromAfar(record, owner))
			}
			return unlessGone(err)
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	slices.SortFunc(records, func(a, b *state.Sandbox) int { return cmp.Compare(a.Sequence, b.Sequence) })
	return m.DB.PageOf(records, options), nil
}

// TenantOf returns the tenant of any sandbox that the store knows, for a request that
// comes with no key. Such requests share a limit.
func (m *Manager) TenantOf(ctx context.Context, id string) (string, error) {
	if !ids.Valid(id) {
		return "", notFound(id)
	}
	if !m.fleet.strangers.Allow() {
		return "", api.Errorf(api.CodeRateLimited, "this node is asked for too many sandboxes that it has not heard of; try again")
	}
	tenant, err := m.Chunks.TenantOf(ctx, id)
	if errors.Is(err, store.ErrNotFound) {
		return "", notFound(id)
	}
	return tenant, err
}

// AuthorizeStored is Authorize for a sandbox that may be only in the store.
func (m *Manager) AuthorizeStored(ctx context.Context, tenant, id string, port int, proof ingress.Proof) error {
	record, err := m.lookup(ctx, tenant, id)
	if unlessGone(err) != nil {
		return err
	}
	if err != nil || !opens(record, port, proof) {
		return errShut
	}
	return nil
}
