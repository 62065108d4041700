// Package usage counts what tenants use, for billing.
//
// The database notes each change of what a sandbox holds in the transaction that
// saves the change, so a crash can neither lose nor repeat one. Every minute the
// spans between changes are sealed into batches, which wait in an outbox until the
// store has them. A batch's name and amounts are fixed before its first write, so
// writing it again changes nothing.
package usage

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"log/slog"
	"path"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

const (
	// format is the version of a batch in the store.
	format = 1
	// sealEvery goes by the database's clock.
	sealEvery = time.Minute
	// saveEvery bounds the egress that a crash can leave uncounted.
	saveEvery  = time.Second
	retryAfter = 5 * time.Second
	// lastShipment bounds the wait for the store when the node stops.
	lastShipment = 3 * time.Second
	// parallel bounds the requests to the store.
	parallel = 16
	day      = 24 * time.Hour
)

// A Ledger is safe for concurrent use.
type Ledger struct {
	db    *state.DB
	store store.Store
	keys  *keyring.Keyring
	log   *slog.Logger

	saving sync.Mutex // held while egress is in neither sent nor the database
	mu     sync.Mutex
	sent   map[state.Subject]int64
}

// New returns a ledger that writes nothing to the store until Run.
func New(db *state.DB, objects store.Store, keys *keyring.Keyring, log *slog.Logger) *Ledger {
	return &Ledger{db: db, store: objects, keys: keys, log: log, sent: map[state.Subject]int64{}}
}

// Egress counts bytes that a guest has sent: a sandbox by its id, or a bake as
// template:NAME. It never waits for the disk.
func (l *Ledger) Egress(tenant, guest string, bytes int64) {
	if name, baking := strings.CutPrefix(guest, "template:"); baking {
		l.addSent(state.Subject{Tenant: tenant, Template: name}, bytes)
	} else {
		l.addSent(state.Subject{Tenant: tenant, Sandbox: guest}, bytes)
	}
}

func (l *Ledger) addSent(subject state.Subject, bytes int64) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.sent[subject] += bytes
}

func (l *Ledger) saveEgress() error {
	l.saving.Lock()
	defer l.saving.Unlock()
	l.mu.Lock()
	sent := l.sent
	l.sent = map[state.Subject]int64{}
	l.mu.Unlock()
	if len(sent) == 0 {
		return nil
	}
	err := l.db.AddEgress(sent)
	if err != nil {
		for subject, bytes := range sent {
			l.addSent(subject, bytes)
		}
	}
	return err
}

// Run keeps the ledger until ctx ends. It takes every sandbox that the database
// calls running to be so, and must therefore start after their adoption.
func (l *Ledger) Run(ctx context.Context) {
	sealed := make(chan struct{}, 1)
	var shipping sync.WaitGroup
	shipping.Go(func() { l.keepShipping(ctx, sealed) })

	ticker := time.NewTicker(saveEvery)
	defer ticker.Stop()
	var last time.Time
	for stopping := false; !stopping; {
		select {
		case <-ticker.C:
		case <-ctx.Done():
			stopping = true
		}
		now := l.db.Now().Truncate(sealEvery)
		if now.Equal(last) && !stopping {
			_ = l.saveEgress() // it is kept, and seal reports a lasting fault
			continue
		}
		last = now
		if err := l.seal(); err != nil {
			l.log.Error("cannot seal usage; it goes into a later batch", "error", err)
		}
		select {
		case sealed <- struct{}{}:
		default:
		}
	}
	// A node that is being retired has no next start at which to empty its outbox.
	shipping.Wait()
	brief, cancel := context.WithTimeout(context.WithoutCancel(ctx), lastShipment)
	defer cancel()
	if err := l.ship(brief); err != nil {
		l.log.Warn("the last usage is not in the store, and waits for the next start", "error", err)
	}
}

func (l *Ledger) seal() error { return errors.Join(l.saveEgress(), l.db.SealUsage(l.group)) }

// group cuts spans at midnight, so that a reader need list only the days it wants.
func (l *Ledger) group(spans []state.Span) (batches []state.Batch) {
	index := map[string]int{}
	add := func(span state.Span) {
		folder := folder(span.Start, span.Tenant)
		if _, ok := index[folder]; !ok {
			index[folder] = len(batches)
			batches = append(batches, state.Batch{Format: format, ID: ids.New(l.db.NodeID), Node: l.db.NodeID})
		}
		batch := &batches[index[folder]]
		batch.Spans = append(batch.Spans, span)
	}
	for _, span := range spans {
		for midnight := span.Start.Truncate(day).Add(day); midnight.Before(span.End); midnight = midnight.Add(day) {
			head := span
			head.End, head.Asleep = midnight, span.AsleepFor(midnight.Sub(span.Start))
			span.Start, span.Asleep = midnight, span.Asleep-head.Asleep
			add(head)
		}
		add(span)
	}
	return batches
}

// folder is the prefix of a day's batches: a tenant's, or with none everyone's. It
// is outside the tenant's own prefix, so that a deleted tenant can still be billed.
func folder(t time.Time, tenant string) string {
	prefix := "usage/" + t.UTC().Format(time.DateOnly) + "/"
	if tenant != "" {
		prefix += tenant + "/"
	}
	return prefix
}

func tenantOf(object string) string { return path.Base(path.Dir(object)) }

// nameFormat has the Unix seconds of a batch's first and last instants, and its id.
const nameFormat = "%d-%d-%s"

func objectKey(batch state.Batch) string {
	one := batch.Spans[0]
	first, last := one.Start.Unix(), one.End.Unix()
	for _, span := range batch.Spans {
		first, last = min(first, span.Start.Unix()), max(last, span.End.Unix())
	}
	return folder(one.Start, one.Tenant) + fmt.Sprintf(nameFormat, first, last, batch.ID)
}

func (l *Ledger) keepShipping(ctx context.Context, sealed <-chan struct{}) {
	for {
		var retry <-chan time.Time
		if err := l.ship(ctx); err != nil && ctx.Err() == nil {
			l.log.Warn("cannot write usage to the store; trying again", "error", err)
			retry = time.After(retryAfter)
		}
		select {
		case <-sealed:
		case <-retry:
		case <-ctx.Done():
			return
		}
	}
}

// ship empties the outbox.
func (l *Ledger) ship(ctx context.Context) error {
	for {
		batches, err := l.db.Outbox(parallel)
		if err != nil || len(batches) == 0 {
			return err
		}
		var group errgroup.Group
		for _, batch := range batches {
			group.Go(func() error {
				stored, err := l.toStore(ctx, batch)
				if err != nil {
					return err
				}
				content, err := json.Marshal(stored)
				if err == nil {
					err = l.store.Put(ctx, objectKey(batch), content)
				}
				if err != nil {
					return err
				}
				return l.db.Shipped(batch.ID)
			})
		}
		if err := group.Wait(); err != nil {
			return err
		}
	}
}
