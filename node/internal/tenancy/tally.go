package tenancy

import (
	"context"
	"maps"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A Report is what tenants hold on one node, less their templates.
type Report struct {
	Node string                  `json:"node"`
	Held map[string]api.Holdings `json:"held"`
	// Reservation, if set, makes the report one of its tenant alone.
	Reservation *ReportedReservation `json:"claim,omitempty"`
}

// A ReportedReservation is what a node will hold if the quota has room for it.
type ReportedReservation struct {
	Tenant string       `json:"tenant"`
	Next   api.Holdings `json:"next"`
	Quota  api.Holdings `json:"quota"`
}

// Totals is the answer to a Report.
type Totals struct {
	// Elsewhere is what tenants hold on the other nodes.
	Elsewhere map[string]api.Holdings `json:"elsewhere"`
	// Whole means that the tally has been kept for long enough to have heard from all.
	Whole bool `json:"whole"`
}

// A report is forgotten after lapse times the time between reports, and a tally is whole
// after warmUp times that.
const lapse, warmUp = 5, 2

// A Tally adds up a fleet's reports. It is only in memory: each node reports all that it
// holds again and again, so any other node can take the job over.
type Tally struct {
	// Every is the nodes' ReportEvery.
	Every time.Duration

	mu                 sync.Mutex
	nodes              map[string]*reported
	sums               map[string]api.Holdings
	since, last, swept time.Time
}

type reported struct {
	at   time.Time
	held map[string]api.Holdings
}

// Take records a report. It counts a reservation only if that fits, so of two that race for the
// last of a quota, one gets it.
func (t *Tally) Take(r Report) Totals {
	t.mu.Lock()
	defer t.mu.Unlock()
	now := time.Now()
	t.expire(now)
	node := t.nodes[r.Node]
	if node == nil {
		node = &reported{held: map[string]api.Holdings{}}
		t.nodes[r.Node] = node
	}
	node.at = now
	totals := Totals{Elsewhere: map[string]api.Holdings{}, Whole: now.Sub(t.since) >= warmUp*t.Every}
	if want := r.Reservation; want != nil {
		others, held := minus(t.sums[want.Tenant], node.held[want.Tenant]), r.Held[want.Tenant]
		if checkQuota(want.Quota, plus(held, others), plus(want.Next, others)) == nil {
			held = want.Next
		}
		t.set(node, want.Tenant, held)
		totals.Elsewhere[want.Tenant] = others
		return totals
	}
	t.clear(node)
	maps.Copy(totals.Elsewhere, t.sums)
	for tenant, held := range r.Held {
		t.set(node, tenant, held)
	}
	return totals
}

func (t *Tally) expire(now time.Time) {
	if now.Sub(t.last) > lapse*t.Every { // another node has had the job meanwhile
		t.nodes, t.sums, t.since = map[string]*reported{}, map[string]api.Holdings{}, now
	}
	if t.last = now; now.Sub(t.swept) < t.Every/2 {
		return
	}
	t.swept = now
	for id, node := range t.nodes {
		if now.Sub(node.at) > lapse*t.Every {
			t.clear(node)
			delete(t.nodes, id)
		}
	}
}

func (t *Tally) clear(node *reported) {
	for tenant := range node.held {
		t.set(node, tenant, api.Holdings{})
	}
}

func (t *Tally) set(node *reported, tenant string, held api.Holdings) {
	t.sums[tenant], node.held[tenant] = plus(minus(t.sums[tenant], node.held[tenant]), held), held
	for _, figures := range []map[string]api.Holdings{t.sums, node.held} {
		if figures[tenant] == (api.Holdings{}) {
			delete(figures, tenant)
		}
	}
}

// reportTimeout is the longest that a create waits for the tally, once.
const reportTimeout = time.Second

// own is what a node reports of a tenant.
func (a *account) own() api.Holdings { return minus(a.used, api.Holdings{StoredBytes: a.templates}) }

func (a *account) isBounded() bool { return a.record.Quota.Holdings != api.Holdings{} }

// KeepTally reports what tenants hold here, and learns what they hold elsewhere, until ctx
// ends. It must start after the node's sandboxes have been counted.
func (r *Registry) KeepTally(ctx context.Context) {
	for f := r.fleet; ctx.Err() == nil; {
		due := time.After(f.ReportEvery)
		r.reportAll(ctx)
		select {
		case <-f.wake:
		case <-due:
		case <-ctx.Done():
		}
	}
}

func (r *Registry) reportAll(ctx context.Context) {
	if r.fleet.reporting.Lock(ctx) != nil {
		return
	}
	defer r.fleet.reporting.Unlock()
	report := Report{Held: map[string]api.Holdings{}}
	r.mu.Lock()
	for name, a := range r.accounts {
		if held := a.own(); held != (api.Holdings{}) {
			report.Held[name] = held
		}
	}
	r.mu.Unlock()
	r.report(ctx, report)
}

// reserveInFleet gets the latest figures for a reservation that a quota bounds, and has the
// reservation counted if it fits. The caller decides by those figures, and then calls
// done.
func (r *Registry) reserveInFleet(want Reservation) (done func()) {
	f := r.fleet
	if f == nil || f.unheard.Load() || r.Record(want.Tenant).Quota.Holdings == (api.Holdings{}) {
		return func() {}
	}
	_ = f.reporting.Lock(context.Background())
	r.mu.Lock()
	a, err := r.active(want.Tenant)
	if err != nil || f.unheard.Load() {
		r.mu.Unlock()
		return f.reporting.Unlock
	}
	report := Report{Held: map[string]api.Holdings{want.Tenant: a.own()}, Reservation: &ReportedReservation{want.Tenant, want.addTo(a.own(), 1), a.record.Quota.Holdings}}
	r.mu.Unlock()
	r.report(context.Background(), report)
	return f.reporting.Unlock
}

// report keeps the last figures if there is no answer.
func (r *Registry) report(ctx context.Context, report Report) {
	f := r.fleet
	brief, cancel := context.WithTimeout(ctx, reportTimeout)
	defer cancel()
	report.Node = r.db.NodeID
	totals, err := f.Report(brief, report)
	if was := f.unheard.Swap(err != nil); err != nil {
		if !was && ctx.Err() == nil {
			f.Log.Warn("cannot learn what tenants hold on other nodes; quotas go by the last figures", "error", err)
		}
		return
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	take := func(a *account) {
		if others := totals.Elsewhere[a.record.Name]; totals.Whole {
			a.elsewhere = others
		} else {
			a.elsewhere = combine(a.elsewhere, others, func(a, b int64) int64 { return max(a, b) })
		}
	}
	if report.Reservation == nil {
		for _, a := range r.accounts {
			take(a)
		}
	} else if a := r.accounts[report.Reservation.Tenant]; a != nil {
		take(a)
	}
}

// The caller of these holds the registry's mu. They do nothing outside a fleet.

func (f *fleet) reportSoon(a *account) {
	if f != nil && a.isBounded() {
		signal(f.wake)
	}
}

func (f *fleet) noteTemplate(subject state.Subject, bytes int64) {
	if f == nil || subject.Template == "" {
		return
	}
	if f.templates[subject.Tenant] == nil {
		f.templates[subject.Tenant] = map[state.Subject]int64{}
	}
	if f.templates[subject.Tenant][subject] = bytes; bytes == 0 {
		delete(f.templates[subject.Tenant], subject)
	}
}

func (f *fleet) chargeTemplates(a *account) {
	if f != nil {
		for subject, bytes := range f.templates[a.record.Name] {
			a.store(subject, bytes)
		}
	}
}
