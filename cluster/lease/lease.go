// Package lease lets a node prove that it is in touch with the store, and lets others
// prove that it no longer is.
//
// Each node rewrites one object, on condition that nobody else has. A write lets it act
// for a fixed time, counted from before the write was sent. Another node that sees one
// version stand for that time and a margin, counted from after it was read, may end the
// lease by a conditional write of its own. So no two clocks are ever compared: they need
// only run at nearly the same rate.
//
// A term is one unbroken stretch of a lease, and its number only grows. Whatever a node
// holds under its lease must name the term, and be taken afresh in the next.
package lease

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/uptime"
)

const (
	format = 1
	prefix = "leases/"
)

// A record is a lease as the store has it.
type record struct {
	Format int    `json:"format"`
	Term   uint64 `json:"term"`
	// Milliseconds is how long the holder acts on this write.
	Milliseconds int64 `json:"milliseconds"`
	// EndedBy is the node that has waited the lease out, if one has.
	EndedBy string `json:"ended_by,omitempty"`
	// Nonce makes every version different.
	Nonce string `json:"nonce"`
}

// Config describes one node's lease.
type Config struct {
	Store store.Store
	Node  string
	// Duration is how long a renewal lasts. Three are made in that time.
	Duration time.Duration
	// Margin is how much longer than another node's Duration this one waits for it.
	Margin time.Duration
	Log    *slog.Logger
}

// A Lease is one node's own, and its view of the others'. It is safe for concurrent use.
type Lease struct {
	config Config
	now    func() time.Duration

	grant atomic.Pointer[grant]

	mu       sync.Mutex
	renewed  chan struct{} // closed and replaced by each renewal
	sighting map[string]sighting
}

// A grant is what the last renewal allows.
type grant struct {
	term  uint64
	until time.Duration
	// steady is since when every renewal has succeeded, or never if the last did not.
	steady time.Duration
}

const never = time.Duration(1<<63 - 1)

// New returns a lease that is not held until Run has reached the store.
func New(config Config) *Lease {
	l := &Lease{config: config, now: uptime.Now, renewed: make(chan struct{}), sighting: map[string]sighting{}}
	l.grant.Store(&grant{steady: never})
	return l
}

// Period is the time between renewals.
func (l *Lease) Period() time.Duration { return l.config.Duration / 3 }

// Held returns the latest term, or 0 before the first, and whether it lasts at this
// instant. It reads the clock and takes no lock, so it may be asked for every packet.
func (l *Lease) Held() (term uint64, held bool) {
	g := l.grant.Load()
	return g.term, l.now() < g.until
}

// Await is Held, but waits for the lease until ctx ends.
func (l *Lease) Await(ctx context.Context) (term uint64, held bool) {
	for {
		l.mu.Lock()
		renewed := l.renewed
		l.mu.Unlock()
		if term, held = l.Held(); held {
			return term, true
		}
		select {
		case <-renewed:
		case <-ctx.Done():
			return term, false
		}
	}
}

// Run keeps the lease until ctx ends, and then lets it run out. Only one may run for a node.
func (l *Lease) Run(ctx context.Context) {
	var version store.Version // Absent also when the last write's fate is unknown
	for failing := false; ; {
		var err error
		began, wait := l.now(), l.Period()
		if version, err = l.renew(ctx, version); err != nil {
			g := *l.grant.Load()
			g.steady, wait = never, wait/4
			l.grant.Store(&g)
			if !failing && ctx.Err() == nil {
				l.config.Log.Warn("cannot renew the node's lease; trying again", "error", err)
			}
		}
		failing = err != nil
		if retry.Sleep(ctx, wait-(l.now()-began)) != nil {
			return
		}
	}
}

func (l *Lease) renew(ctx context.Context, from store.Version) (store.Version, error) {
	// A call that hangs must leave time for another.
	ctx, cancel := context.WithTimeout(ctx, l.Period())
	defer cancel()
	g := *l.grant.Load()
	latest := g.term
	if from == store.Absent {
		found, version, err := l.read(ctx, l.config.Node)
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return store.Absent, err
		}
		if from, latest = version, max(latest, found.Term); found.EndedBy != "" || found.Term != g.term {
			l.grant.Store(&grant{term: g.term, steady: never})
			g.until = 0
		}
	}
	began := l.now()
	lapsed := began >= g.until
	if lapsed {
		g.term, g.steady = latest+1, never
	}
	version, err := l.write(ctx, l.config.Node, record{Term: g.term, Milliseconds: l.config.Duration.Milliseconds()}, from)
	if err != nil {
		return store.Absent, err
	}
	l.grant.Store(&grant{term: g.term, until: began + l.config.Duration.Truncate(time.Millisecond), steady: min(g.steady, l.now())})
	if lapsed {
		l.config.Log.Info("the node holds its lease", "term", g.term)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	close(l.renewed)
	l.renewed = make(chan struct{})
	return version, nil
}

func (l *Lease) read(ctx context.Context, node string) (r record, version store.Version, err error) {
	data, version, err := l.config.Store.Get(ctx, prefix+node)
	switch {
	case err != nil:
		return record{}, store.Absent, err
	case json.Unmarshal(data, &r) != nil || r.Term == 0 || r.Milliseconds <= 0:
		return record{}, store.Absent, fmt.Errorf("%s%s in the store is damaged; delete it", prefix, node)
	case r.Format > format:
		return record{}, store.Absent, fmt.Errorf("%s%s has format %d and this Kiln reads up to %d; upgrade Kiln", prefix, node, r.Format, format)
	}
	return r, version, nil
}

func (l *Lease) write(ctx context.Context, node string, r record, from store.Version) (store.Version, error) {
	r.Format, r.Nonce = format, rand.Text()
	data, err := json.Marshal(r)
	if err != nil {
		return store.Absent, err
	}
	return l.config.Store.PutIf(ctx, prefix+node, data, from)
}

// Nodes lists every node that has ever held a lease.
func (l *Lease) Nodes(ctx context.Context) ([]string, error) {
	objects, err := l.config.Store.List(ctx, prefix)
	nodes := make([]string, len(objects))
	for i, object := range objects {
		nodes[i] = strings.TrimPrefix(object.Key, prefix)
	}
	return nodes, err
}
