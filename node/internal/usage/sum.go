package usage

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"maps"
	"path"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

// longestRange bounds the work of one request.
const longestRange = 366 * day

// A Query selects usage.
type Query struct {
	api.UsageOptions
	Tenant string // ignored with AllTenants
	// Since hides what came before it, such as an earlier tenant of the same name.
	Since time.Time
}

// Sum adds up what the store has from every node, and what this node has not yet
// written there. It fails rather than leave anything out.
func (l *Ledger) Sum(ctx context.Context, q Query) (*api.Usage, error) {
	_ = l.saveEgress() // on a full disk, the last of it shows later
	local, err := l.db.LocalUsage()
	if err != nil {
		return nil, err
	}
	now := l.db.Now().UTC()
	if err := q.resolve(now); err != nil {
		return nil, err
	}
	t := &tally{Query: q, seen: map[string]bool{}, lines: map[state.Subject]api.Amounts{}}
	if t.From.Before(q.Since) {
		t.From = q.Since
	}
	for i := range local.Open {
		local.Open[i].End = now
	}
	t.add(state.Batch{Spans: append(local.Open, local.Ended...)})
	for _, batch := range local.Outbox {
		t.add(batch)
	}
	// Another node's clock may be a little ahead.
	for d := t.From.Truncate(day); d.Before(t.To) && d.Before(now.Add(day)); d = d.Add(day) {
		if err := l.addDay(ctx, t, d, local.Round); err != nil {
			return nil, fmt.Errorf("read usage from the store: %w", err)
		}
	}
	report := t.report()
	report.From, report.To = q.From, q.To
	return report, nil
}

func (q *Query) resolve(now time.Time) error {
	if q.AllTenants {
		q.Tenant = ""
	}
	if q.To.IsZero() {
		q.To = now.Add(time.Nanosecond) // so that what was sent at this instant is in
	}
	if q.From.IsZero() {
		year, month, _ := q.To.Add(-time.Nanosecond).UTC().Date()
		q.From = time.Date(year, month, 1, 0, 0, 0, 0, time.UTC)
	}
	q.From, q.To = q.From.UTC(), q.To.UTC()
	if length := q.To.Sub(q.From); length < 0 || length > longestRange {
		return api.Errorf(api.CodeInvalidRequest, "cannot sum from %s to %s; a range runs forwards, for at most %d days",
			q.From.Format(time.RFC3339), q.To.Format(time.RFC3339), longestRange/day)
	}
	return nil
}

// addDay adds a day's batches, but not this node's from after round: their spans
// were counted before they were sealed.
func (l *Ledger) addDay(ctx context.Context, t *tally, d time.Time, round uint64) error {
	objects, err := l.store.List(ctx, folder(d, t.Tenant))
	if err != nil {
		return err
	}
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
			var batch state.Batch
			switch err := json.Unmarshal(content, &batch); {
			case batch.Format > format:
				return fmt.Errorf("%s has format %d and this Kiln reads up to %d; upgrade Kiln", object.Key, batch.Format, format)
			case err != nil || batch.ID == "":
				return fmt.Errorf("%s is damaged; put back a copy, or delete it to sum without it", object.Key)
			case batch.Node != l.db.NodeID || batch.Round <= round:
				t.add(batch)
			}
			return nil
		})
	}
	return group.Wait()
}

type tally struct {
	Query

	mu    sync.Mutex
	seen  map[string]bool // batches, which can be in both the outbox and the store
	lines map[state.Subject]api.Amounts
}

func (t *tally) add(batch state.Batch) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.seen[batch.ID] {
		return
	}
	t.seen[batch.ID] = true
	for _, span := range batch.Spans {
		if t.Tenant != "" && span.Tenant != t.Tenant || t.Sandbox != "" && span.Sandbox != t.Sandbox {
			continue
		}
		line := span.Subject
		if !t.BySandbox {
			line = state.Subject{Tenant: span.Tenant}
		}
		if amounts := within(span, t.From, t.To); amounts != (api.Amounts{}) {
			t.lines[line] = plus(t.lines[line], amounts)
		}
	}
}

// within is the part of a span that lies in [from, to).
func within(span state.Span, from, to time.Time) (amounts api.Amounts) {
	if !span.End.Before(from) && span.End.Before(to) {
		amounts.EgressBytes = span.EgressBytes
	}
	if length := min(span.End.Sub(from), to.Sub(from)) - max(span.Start.Sub(from), 0); length > 0 {
		amounts.CPUSeconds = length.Seconds() * float64(span.CPUs)
		amounts.MemoryByteSeconds = length.Seconds() * float64(span.MemoryBytes)
		amounts.StoredByteSeconds = length.Seconds() * float64(span.StoredBytes)
	}
	return amounts
}

func plus(a, b api.Amounts) api.Amounts {
	return api.Amounts{
		CPUSeconds: a.CPUSeconds + b.CPUSeconds, MemoryByteSeconds: a.MemoryByteSeconds + b.MemoryByteSeconds,
		StoredByteSeconds: a.StoredByteSeconds + b.StoredByteSeconds, EgressBytes: a.EgressBytes + b.EgressBytes,
	}
}

func (t *tally) report() *api.Usage {
	report := &api.Usage{Lines: []api.UsageLine{}}
	for _, s := range slices.SortedFunc(maps.Keys(t.lines), func(a, b state.Subject) int {
		return cmp.Or(cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.Template, b.Template), cmp.Compare(a.Sandbox, b.Sandbox))
	}) {
		report.Lines = append(report.Lines, api.UsageLine{Tenant: s.Tenant, Sandbox: s.Sandbox, Template: s.Template, Amounts: t.lines[s]})
		report.Total = plus(report.Total, t.lines[s])
	}
	return report
}
