package usage

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"path"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/state"
)

// addDay adds what the store has of one day, and local has not.
func (l *Ledger) addDay(ctx context.Context, t *tally, d time.Time, local state.LocalUsage) error {
	objects, err := l.store.List(ctx, folder(d, t.Tenant))
	if err != nil || len(objects) == 0 {
		return err
	}
	if end := d.Add(day); d.Before(t.From) || t.To.Before(end) || !isShipped(local, end) {
		return l.addBatches(ctx, t, objects, local.Round)
	}
	if t.ByLabel == "" {
		return l.addWholeDay(ctx, t, t.Tenant, d, objects, local.Round)
	}
	byTenant := map[string][]store.Object{}
	for _, object := range objects {
		byTenant[tenantOf(object.Key)] = append(byTenant[tenantOf(object.Key)], object)
	}
	for tenant, objects := range byTenant {
		if err := l.addWholeDay(ctx, t, tenant, d, objects, local.Round); err != nil {
			return err
		}
	}
	return nil
}

func (l *Ledger) addWholeDay(ctx context.Context, t *tally, tenant string, d time.Time, objects []store.Object, round uint64) error {
	lines, err := l.wholeDay(ctx, Query{Tenant: tenant, UsageOptions: api.UsageOptions{From: d, To: d.Add(day), BySandbox: true, ByLabel: t.ByLabel}}, objects, round)
	for _, line := range lines {
		t.addAmounts(state.Subject{Tenant: line.Tenant, Sandbox: line.Sandbox, Template: line.Template, Volume: line.Volume}, line.Label, line.Amounts)
	}
	return err
}

// isShipped reports that the store has all of this node's usage from before end.
func isShipped(local state.LocalUsage, end time.Time) bool {
	earlier := func(spans []state.Span) bool {
		return slices.ContainsFunc(spans, func(span state.Span) bool { return span.Start.Before(end) })
	}
	return int64(local.Round) >= end.Unix() && !earlier(local.Open) && !earlier(local.Ended) &&
		!slices.ContainsFunc(local.Outbox, func(batch state.Batch) bool { return earlier(batch.Spans) })
}

// A summary spares reading a day's batches again. It is only a cache, and holds as
// long as the day has exactly the batches that it was made of.
type summary struct {
	Format  int             `json:"format"`
	Batches string          `json:"batches"` // a hash of their keys
	Lines   []api.UsageLine `json:"lines"`
	// ByLabel has the lines of a sum by label, which each tenant has one summary for: the last asked.
	ByLabel *secret `json:"by_label,omitempty"`
}

// wholeDay sums a day's batches for each sandbox and template.
func (l *Ledger) wholeDay(ctx context.Context, q Query, objects []store.Object, round uint64) ([]api.UsageLine, error) {
	hash := sha256.New()
	for _, object := range objects {
		fmt.Fprintln(hash, object.Key)
	}
	batches := fmt.Sprintf("%x", hash.Sum(nil))
	key := "usage-sums/" + q.From.Format(time.DateOnly) + "/" + cmp.Or(q.Tenant, "_all")
	if q.ByLabel != "" {
		key += ".by-label"
	}
	var s summary
	if content, _, err := l.store.Get(ctx, key); err == nil && json.Unmarshal(content, &s) == nil && s.Format == format && s.Batches == batches {
		if q.ByLabel == "" {
			return s.Lines, nil
		}
		var byKey map[string][]api.UsageLine
		if l.reveal(ctx, q.Tenant, key, s.ByLabel, &byKey) == nil && byKey[q.ByLabel] != nil {
			return byKey[q.ByLabel], nil
		}
	}
	t := newTally(q)
	if err := l.addBatches(ctx, t, objects, round); err != nil {
		return nil, err
	}
	lines := t.report().Lines
	// Without a summary, the next sum is only slower.
	if s = (summary{Format: format, Batches: batches}); q.ByLabel == "" {
		s.Lines = lines
	} else {
		s.ByLabel, _ = l.hide(ctx, q.Tenant, key, map[string][]api.UsageLine{q.ByLabel: lines})
	}
	if content, err := json.Marshal(s); err == nil && len(t.seen) == len(objects) {
		_ = l.store.Put(ctx, key, content)
	}
	return lines, nil
}

// addBatches leaves out this node's batches from after round: their spans were
// counted before they were sealed.
func (l *Ledger) addBatches(ctx context.Context, t *tally, objects []store.Object, round uint64) error {
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallel)
	for _, object := range objects {
		var first, last int64
		var id string
		if _, err := fmt.Sscanf(path.Base(object.Key), nameFormat, &first, &last, &id); err != nil || last < t.From.Unix() || first > t.To.Unix() {
			continue
		}
		group.Go(func() error {
			content, _, err := l.store.Get(ctx, object.Key)
			if err != nil {
				return err
			}
			var batch storedBatch
			switch err := json.Unmarshal(content, &batch); {
			case batch.Format > format:
				return fmt.Errorf("%s has format %d and this Kiln reads up to %d; upgrade Kiln", object.Key, batch.Format, format)
			case err != nil || batch.ID == "":
				return fmt.Errorf("%s is damaged; put back a copy, or delete it to sum without it", object.Key)
			case batch.Node == l.db.NodeID && batch.Round > round:
				return nil
			}
			if t.ByLabel != "" {
				err = l.putLabelsBack(ctx, object.Key, &batch)
			}
			t.add(batch.Batch)
			return err
		})
	}
	return group.Wait()
}
