package usage

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"sync"
	"time"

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
	now := local.Now
	if err := q.resolve(now); err != nil {
		return nil, err
	}
	t := newTally(q)
	if t.From.Before(q.Since) {
		t.From = q.Since.UTC()
	}
	t.add(state.Batch{Spans: slices.Concat(local.Open, local.Ended)})
	for _, batch := range local.Outbox {
		t.add(batch)
	}
	// Another node's clock may be a little ahead.
	for d := t.From.Truncate(day); d.Before(t.To) && d.Before(now.Add(day)); d = d.Add(day) {
		if err := l.addDay(ctx, t, d, local); err != nil {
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

type tally struct {
	Query

	mu    sync.Mutex
	seen  map[string]bool // batches, which can be in both the outbox and the store
	lines map[lineKey]api.Amounts
}

type lineKey struct {
	state.Subject
	label string // the value of the one that was asked for
}

func newTally(q Query) *tally {
	return &tally{Query: q, seen: map[string]bool{}, lines: map[lineKey]api.Amounts{}}
}

// add is safe for concurrent use.
func (t *tally) add(batch state.Batch) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.seen[batch.ID] {
		return
	}
	t.seen[batch.ID] = true
	for _, span := range batch.Spans {
		t.addAmounts(span.Subject, span.Labels[t.ByLabel], within(span, t.From, t.To))
	}
}

func (t *tally) addAmounts(s state.Subject, label string, amounts api.Amounts) {
	if t.Tenant != "" && s.Tenant != t.Tenant || t.Sandbox != "" && s.Sandbox != t.Sandbox || amounts == (api.Amounts{}) {
		return
	}
	key := lineKey{s, label}
	if !t.BySandbox {
		key.Subject = state.Subject{Tenant: s.Tenant}
	}
	t.lines[key] = plus(t.lines[key], amounts)
}

// within is the part of a span that lies in [from, to).
func within(span state.Span, from, to time.Time) (amounts api.Amounts) {
	if !span.End.Before(from) && span.End.Before(to) {
		amounts.EgressBytes = span.EgressBytes
	}
	if length := min(span.End.Sub(from), to.Sub(from)) - max(span.Start.Sub(from), 0); length > 0 {
		asleep := span.AsleepFor(length)
		amounts.CPUSeconds = (length - asleep).Seconds() * float64(span.CPUs)
		amounts.MemoryByteSeconds = (length - asleep).Seconds() * float64(span.MemoryBytes)
		amounts.AsleepSeconds, amounts.AsleepMemoryByteSeconds = asleep.Seconds(), asleep.Seconds()*float64(span.MemoryBytes)
		amounts.StoredByteSeconds = length.Seconds() * float64(span.StoredBytes)
	}
	return amounts
}

func plus(a, b api.Amounts) api.Amounts {
	return api.Amounts{
		CPUSeconds: a.CPUSeconds + b.CPUSeconds, MemoryByteSeconds: a.MemoryByteSeconds + b.MemoryByteSeconds,
		StoredByteSeconds: a.StoredByteSeconds + b.StoredByteSeconds, EgressBytes: a.EgressBytes + b.EgressBytes,
		AsleepSeconds: a.AsleepSeconds + b.AsleepSeconds, AsleepMemoryByteSeconds: a.AsleepMemoryByteSeconds + b.AsleepMemoryByteSeconds,
	}
}

func (t *tally) report() *api.Usage {
	report := &api.Usage{Lines: []api.UsageLine{}}
	for _, s := range slices.SortedFunc(maps.Keys(t.lines), func(a, b lineKey) int {
		return cmp.Or(cmp.Compare(a.Tenant, b.Tenant), cmp.Compare(a.label, b.label), cmp.Compare(a.Volume, b.Volume), cmp.Compare(a.Template, b.Template), cmp.Compare(a.Sandbox, b.Sandbox))
	}) {
		report.Lines = append(report.Lines, api.UsageLine{Tenant: s.Tenant, Sandbox: s.Sandbox, Template: s.Template, Volume: s.Volume, Label: s.label, Amounts: t.lines[s]})
		report.Total = plus(report.Total, t.lines[s])
	}
	return report
}
