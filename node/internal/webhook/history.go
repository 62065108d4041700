package webhook

import (
	"context"
	"maps"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/observe/linelog"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A Query asks for a page of one webhook's history.
type Query struct {
	Outbox  state.Outbox
	Options api.DeliveryOptions
}

// History puts together every node's part.
func (s *Service) History(ctx context.Context, tenant, id string, options api.DeliveryOptions) (api.Deliveries, error) {
	if _, err := s.Get(tenant, id); err != nil {
		return api.Deliveries{}, err
	}
	q := Query{state.Outbox{Tenant: tenant, Webhook: id}, options}
	if s.Gather == nil {
		return s.HistoryHere(ctx, q)
	}
	parts, unanswered := s.Gather(ctx, q)
	p := newPage(options)
	for _, part := range parts {
		for _, a := range part.Attempts {
			p.add(a)
		}
		for _, h := range part.Hours {
			p.count(h)
		}
		p.Pending, p.Dropped, p.more = p.Pending+part.Pending, p.Dropped+part.Dropped, p.more || part.NextPage != ""
	}
	p.Unanswered = unanswered
	return p.done(), nil
}

// HistoryHere is this node's part.
func (s *Service) HistoryHere(ctx context.Context, q Query) (api.Deliveries, error) {
	p := newPage(q.Options)
	err := linelog.Each(ctx, q.Outbox.Tenant, func(a api.WebhookAttempt) bool {
		if a.Webhook == q.Outbox.Webhook && p.selects(a) {
			p.add(a)
			p.count(api.DeliveryHour{Start: a.Time.Truncate(time.Hour), Attempts: 1, Failed: min(len(a.Failure), 1), Seconds: a.Seconds, MinSeconds: a.Seconds, MaxSeconds: a.Seconds})
		}
		return true
	}, s.history)
	if err == nil {
		p.Pending, p.Dropped, err = s.DB.Outboxes().Count(q.Outbox)
	}
	return p.done(), err
}

// A page keeps the first attempts of those that it is given in any order.
type page struct {
	api.Deliveries
	options api.DeliveryOptions
	hours   map[int64]api.DeliveryHour
	more    bool
}

func newPage(options api.DeliveryOptions) *page {
	return &page{Deliveries: api.Deliveries{Attempts: []api.WebhookAttempt{}}, options: options, hours: map[int64]api.DeliveryHour{}}
}

func (p *page) selects(a api.WebhookAttempt) bool {
	o := p.options
	return !a.Time.Before(o.Since) && (o.Until.IsZero() || a.Time.Before(o.Until)) &&
		(o.Outcome == "" || (o.Outcome == api.OutcomeSuccess) == (a.Failure == "")) && (len(o.Types) == 0 || slices.Contains(o.Types, a.Type))
}

// placeOf sorts as the attempts' times do.
func placeOf(a api.WebhookAttempt) string {
	return a.Time.UTC().Format("20060102150405.000000000") + a.ID
}

func (p *page) compare(a, b string) int {
	if p.options.OldestFirst {
		return strings.Compare(a, b)
	}
	return strings.Compare(b, a)
}

func (p *page) add(a api.WebhookAttempt) {
	if p.options.Page != "" && p.compare(placeOf(a), p.options.Page) <= 0 {
		return
	}
	if p.Attempts = append(p.Attempts, a); len(p.Attempts) > 2*p.options.Limit {
		p.trim()
	}
}

func (p *page) trim() {
	slices.SortFunc(p.Attempts, func(a, b api.WebhookAttempt) int { return p.compare(placeOf(a), placeOf(b)) })
	if len(p.Attempts) > p.options.Limit {
		p.Attempts, p.more = p.Attempts[:p.options.Limit], true
	}
}

func (p *page) count(h api.DeliveryHour) { p.hours[h.Start.Unix()] = p.hours[h.Start.Unix()].Plus(h) }

func (p *page) done() api.Deliveries {
	if p.trim(); p.more {
		p.NextPage = placeOf(p.Attempts[len(p.Attempts)-1])
	}
	p.Hours = []api.DeliveryHour{}
	for _, start := range slices.Sorted(maps.Keys(p.hours)) {
		p.Hours = append(p.Hours, p.hours[start])
	}
	return p.Deliveries
}
