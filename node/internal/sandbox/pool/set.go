// Package pool holds halted guests ahead of the creates and resumes that will want them.
//
// A pooled guest is nobody's. It has no record, no egress, and no share of a quota or
// of the node's promised capacity, so it can be dropped at any time, and the next start
// of the node sweeps it away. Guests are found by their snapshot, so a create gets one
// only if it could have restored the very same.
package pool

import (
	"cmp"
	"context"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/sandbox/disks"
	"github.com/kilnvm/kiln/node/internal/sandbox/teardown"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
)

// Config is what the pools work with.
type Config struct {
	DB       *state.DB
	Host     *microvm.Host
	Catalog  *templates.Catalog
	Disks    *disks.Set
	Teardown *teardown.Queue
	Gate     *admission.Gate
	Log      *slog.Logger
	// Base is the pool of the default template, unless an operator sets another.
	Base state.Pool
	// Standby is how long a paused sandbox's VM is kept.
	Standby time.Duration
	// CA returns a tenant's certificate authority.
	CA func(ctx context.Context, tenant string) (string, error)
}

// A Set is all of a node's pools. It is safe for concurrent use.
type Set struct {
	Config
	Standbys *Standbys

	// changing keeps the records and the running pools alike.
	changing sync.Mutex
	held     func() error

	mu    sync.Mutex
	pools map[string]*pool // by key
}

// New returns a set that holds nothing until Start.
func New(config Config) *Set {
	return &Set{Config: config, Standbys: &Standbys{config: &config}, pools: map[string]*pool{}}
}

// Start begins to fill the pools, whenever held returns nil. What an earlier node left
// must have been swept away first.
func (s *Set) Start(held func() error) error {
	records, err := s.DB.Pools()
	s.changing.Lock()
	defer s.changing.Unlock()
	s.held = held
	if !slices.ContainsFunc(records, s.isBase) {
		records = append(records, s.Base)
	}
	for _, record := range records {
		s.apply(record)
	}
	return err
}

func (s *Set) isBase(record state.Pool) bool { return record.Key() == s.Base.Key() }

// Close drops every guest.
func (s *Set) Close() {
	s.changing.Lock()
	defer s.changing.Unlock()
	for _, p := range s.all() {
		s.remove(p)
	}
	s.Standbys.shed()
}

// Put makes, changes or removes a pool.
func (s *Set) Put(tenant string, request api.PoolRequest) error {
	if request.Min > request.Max {
		return api.Errorf(api.CodeInvalidRequest, "the pool's min, %d, is above its max, %d", request.Min, request.Max)
	}
	const usual = 1 << 30 // stands in for the template's own
	if err := templates.CheckSize(api.Size{CPUs: cmp.Or(request.CPUs, 1), MemoryBytes: cmp.Or(request.MemoryBytes, usual), DiskBytes: cmp.Or(request.DiskBytes, usual)}); err != nil {
		return api.Errorf(api.CodeInvalidRequest, "%v", err)
	}
	record := state.Pool{PoolRequest: request, Tenant: tenant}
	s.changing.Lock()
	defer s.changing.Unlock()
	// With no record, the default pool would be back at the next start.
	if err := s.DB.SetPool(record, record.Max > 0 || s.isBase(record)); err != nil {
		return err
	}
	s.apply(record)
	return nil
}

func (s *Set) apply(record state.Pool) {
	s.mu.Lock()
	p := s.pools[record.Key()]
	if p == nil && record.Max > 0 {
		s.pools[record.Key()] = s.open(record)
	}
	s.mu.Unlock()
	if p != nil && record.Max > 0 {
		p.resize(record.Min, record.Max)
	} else if p != nil {
		s.remove(p)
	}
}

func (s *Set) remove(p *pool) {
	s.mu.Lock()
	delete(s.pools, p.key)
	s.mu.Unlock()
	p.close()
}

func (s *Set) all() (pools []*pool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, key := range slices.Sorted(maps.Keys(s.pools)) {
		pools = append(pools, s.pools[key])
	}
	return pools
}

// List describes the pools, by tenant and template.
func (s *Set) List() []api.Pool {
	list := []api.Pool{}
	for _, p := range s.all() {
		list = append(list, p.view())
	}
	return list
}

// Take hands out a guest of a snapshot, for good, or returns nil. It has the size that is wanted, or
// else the snapshot's own.
func (s *Set) Take(from *snapshot.Snapshot, wanted api.Size) *Guest {
	for _, size := range slices.Compact([]api.Size{wanted, templates.SizeOf(from)}) {
		for _, p := range s.all() {
			if guest := p.take(kind{from.Dir, size}); guest != nil {
				return guest
			}
		}
	}
	return nil
}

// shedEvery is how often the host's room is looked at.
const shedEvery = 250 * time.Millisecond

// Shed drops all guests whenever the host's reserves are near, until ctx ends.
func (s *Set) Shed(ctx context.Context) {
	for retry.Sleep(ctx, shedEvery) == nil {
		if s.Standbys.MakeRoom(); !s.Gate.Short() {
			continue
		}
		s.Standbys.shed()
		stocked := slices.DeleteFunc(s.all(), func(p *pool) bool { return p.view().Ready == 0 })
		for _, p := range stocked {
			p.trim(0)
		}
		if len(stocked) > 0 {
			s.Log.Warn("the pools were emptied, because the host is short of memory or disk")
		}
	}
}

// Purge removes a tenant's pools.
func (s *Set) Purge(_ context.Context, tenant string) error {
	for _, p := range s.List() {
		if p.Min, p.Max = 0, 0; p.Tenant == tenant {
			if err := s.Put(tenant, p.PoolRequest); err != nil {
				return err
			}
		}
	}
	return nil
}
