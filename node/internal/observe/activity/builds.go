package activity

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/fair"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

const (
	// maxUnderWay bounds a node's builds that have not ended, whether they work or wait.
	maxUnderWay = 1024
	// maxKept bounds the bytes of those that have, each of which counts for at least minCost.
	maxKept, minCost = 64 << 20, 64 << 10
)

// Builds tracks a node's builds and pulls, whichever routes they came by. It is safe for
// concurrent use.
type Builds struct {
	node, dir string
	log       *slog.Logger
	underWay  *fair.Budget

	mu    sync.Mutex
	all   []*Build          // oldest first
	byID  map[string]*Build // and by alias
	ended *fair.Ring[*Build]
}

// Begin notes that a template is being built, unless the tenant has its share of builds under
// way. End must follow.
func (s *Builds) Begin(tenant, template string) (*Build, error) {
	release, ok := s.underWay.Take(tenant, 1)
	if !ok {
		return nil, api.Errorf(api.CodeQuotaExceeded, "the tenant has its share of the %d builds that a node may have under way; let some end first", maxUnderWay)
	}
	b := &Build{builds: s, ended: make(chan struct{}), release: release, record: record{Tenant: tenant, BuildLog: api.BuildLog{
		ID: ids.New(s.node), Node: s.node, Template: fmt.Sprintf("%.256s", template), State: api.BuildRunning, StartedAt: time.Now().UTC(),
	}}}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.all, s.byID[b.record.ID] = append(s.all, b), b
	return b, nil
}

// where lists the builds whose records match, oldest first.
func (s *Builds) where(matches func(record) bool) (found []*Build) {
	s.mu.Lock()
	all := slices.Clone(s.all)
	s.mu.Unlock()
	return slices.DeleteFunc(all, func(b *Build) bool { return !matches(b.read()) })
}

// Find returns one of a tenant's builds, by its id or its alias.
func (s *Builds) Find(t Tenant, id string) (*Build, error) {
	s.mu.Lock()
	b := s.byID[id]
	s.mu.Unlock()
	if b != nil {
		if r := b.read(); t.owns(r.Tenant, r.StartedAt) {
			return b, nil
		}
	}
	return nil, api.Errorf(api.CodeNotFound, "there is no build log %.80q; a node keeps its latest, and /v1/activity lists them", id)
}

// addAlias does nothing for a build that has been dropped.
func (s *Builds) addAlias(b *Build) {
	r := b.read()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.byID[r.ID] == b {
		s.byID[r.Alias] = b
	}
}

// Unfinished lists the builds that have an order, and have not ended.
func (s *Builds) Unfinished() []*Build {
	return s.where(func(r record) bool { return r.Order != nil && r.State == api.BuildRunning })
}

// keepEnded makes room for a build that has ended, at the cost of the tenant that has most.
func (s *Builds) keepEnded(b *Build) {
	r := b.read()
	var dropped []*Build
	s.mu.Lock()
	if s.byID[r.ID] == b { // unless its tenant has been purged
		b.place, dropped = s.ended.Add(r.Tenant, b, int64(max(b.log.bytes()+len(r.Order), minCost)))
	}
	s.mu.Unlock()
	for _, old := range dropped {
		old.warn(s.drop(old))
	}
}

func (s *Builds) drop(b *Build) error {
	r := b.read()
	s.mu.Lock()
	delete(s.byID, r.ID)
	delete(s.byID, r.Alias)
	s.all = slices.DeleteFunc(s.all, func(other *Build) bool { return other == b })
	s.ended.Remove(b.place)
	s.mu.Unlock()
	b.release()
	return b.removeFile()
}

// Purge forgets a tenant's builds.
func (s *Builds) Purge(_ context.Context, tenant string) (err error) {
	for _, b := range s.where(func(r record) bool { return r.Tenant == tenant }) {
		err = errors.Join(err, s.drop(b))
	}
	return err
}
