package e2b

import (
	"cmp"
	"encoding/json"
	"math"
	"net/http"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/webhook"
)

func (s *Server) webhookRoutes() {
	const all, one = "/events/webhooks", "/events/webhooks/{id}"
	s.handle("POST "+all, http.StatusCreated, withBody(createWebhook))
	s.handle("GET "+all, http.StatusOK, func(c *call) (any, error) {
		webhooks, err := c.v1.ListWebhooks(c.ctx)
		shown := []object{}
		for _, w := range webhooks {
			if w.Format == api.WebhookFormatE2B {
				shown = append(shown, showWebhook(w))
			}
		}
		return shown, err
	})
	s.handle("GET "+one, http.StatusOK, withWebhook(func(_ *call, w api.Webhook) (any, error) { return showWebhook(w), nil }))
	s.handle("PATCH "+one, http.StatusOK, withWebhook(updateWebhook))
	s.handle("DELETE "+one, http.StatusOK, withWebhook(func(c *call, w api.Webhook) (any, error) { return nil, c.v1.DeleteWebhook(c.ctx, w.ID) }))
	s.handle("GET "+one+"/deliveries", http.StatusOK, withWebhook(listDeliveries))
	s.handle("GET "+one+"/stats", http.StatusOK, withWebhook(countDeliveries))
}

// withWebhook finds only those of E2B's format.
func withWebhook(do func(*call, api.Webhook) (any, error)) func(*call) (any, error) {
	return func(c *call) (any, error) {
		w, err := c.v1.GetWebhook(c.ctx, c.id())
		if err != nil {
			return nil, err
		}
		if w.Format != api.WebhookFormatE2B {
			return nil, api.Errorf(api.CodeWebhookNotFound, "the webhook %s has Kiln's own format; use /v1/webhooks", w.ID)
		}
		return do(c, *w)
	}
}

type webhookSettings struct {
	Name, URL, SignatureSecret *string
	Events                     []string
	Enabled                    *bool
}

func fromE2BTypes(names []string) (types []string, _ error) {
	for _, name := range names {
		eventType, err := webhook.FromE2B(name)
		if err != nil {
			return nil, err
		}
		types = append(types, eventType)
	}
	return types, nil
}

// eventTypes refuses an empty list, which to /v1 means all.
func (w webhookSettings) eventTypes() ([]string, error) {
	if w.Events != nil && len(w.Events) == 0 {
		return nil, invalid("events needs at least one type")
	}
	return fromE2BTypes(w.Events)
}

func createWebhook(c *call, asked webhookSettings) (any, error) {
	events, err := asked.eventTypes()
	if err != nil {
		return nil, err
	}
	if asked.URL == nil || asked.SignatureSecret == nil || *asked.SignatureSecret == "" {
		return nil, invalid("a webhook needs url and signatureSecret")
	}
	w, err := c.v1.CreateWebhook(c.ctx, api.CreateWebhookRequest{
		Name: *cmp.Or(asked.Name, new("")), URL: *asked.URL, Events: events, Format: api.WebhookFormatE2B, Disabled: isFalse(asked.Enabled), Secret: *asked.SignatureSecret,
	})
	if err != nil {
		return nil, err
	}
	return showWebhook(*w), nil
}

func updateWebhook(c *call, w api.Webhook) (any, error) {
	asked, err := decode[webhookSettings](c)
	if err != nil {
		return nil, err
	}
	request := api.UpdateWebhookRequest{Name: asked.Name, URL: asked.URL, Secret: asked.SignatureSecret}
	if request.Events, err = asked.eventTypes(); err != nil {
		return nil, err
	}
	if asked.Enabled != nil {
		request.Disabled = new(!*asked.Enabled)
	}
	updated, err := c.v1.UpdateWebhook(c.ctx, w.ID, request)
	if err != nil {
		return nil, err
	}
	return showWebhook(*updated), nil
}

func showWebhook(w api.Webhook) object {
	events := []string{}
	for _, eventType := range w.Events {
		events = append(events, webhook.ToE2B(eventType))
	}
	return object{"id": w.ID, "teamId": w.Tenant, "name": w.Name, "createdAt": w.CreatedAt, "url": w.URL, "enabled": !w.Disabled, "events": events}
}

// list reads a parameter that is repeated, or has commas.
func (c *call) list(name string) []string {
	return strings.FieldsFunc(strings.Join(c.URL.Query()[name], ","), func(r rune) bool { return r == ',' })
}

func (c *call) timeRange() (o api.DeliveryOptions, err error) {
	for name, to := range map[string]*time.Time{"start": &o.Since, "end": &o.Until} {
		if text := c.URL.Query().Get(name); text != "" {
			if *to, err = time.Parse(time.RFC3339, text); err != nil {
				return o, invalid("%s: write a time such as 2026-01-31T14:00:00Z", name)
			}
		}
	}
	return o, nil
}

// listDeliveries groups a page's attempts by their events.
func listDeliveries(c *call, w api.Webhook) (any, error) {
	options, rangeErr := c.timeRange()
	limit, limitErr := c.number("limit", 25)
	types, typesErr := fromE2BTypes(c.list("eventType"))
	if err := cmp.Or(rangeErr, limitErr, typesErr); err != nil {
		return nil, err
	}
	options.Limit, options.Types, options.Page, options.OldestFirst = int(limit), types, c.URL.Query().Get("cursor"), c.URL.Query().Get("orderAsc") == "true"
	if outcomes := slices.Compact(slices.Sorted(slices.Values(c.list("deliveryStatus")))); len(outcomes) == 1 {
		options.Outcome = outcomes[0]
	}
	page, err := c.v1.Deliveries(c.ctx, w.ID, options)
	if err != nil {
		return nil, err
	}
	groups, byEvent := []object{}, map[string]object{}
	for _, a := range page.Attempts {
		if byEvent[a.Event] == nil {
			byEvent[a.Event] = object{"eventId": a.Event, "eventType": webhook.ToE2B(a.Type), "sandboxId": a.Sandbox, "attempts": []object{}}
			groups = append(groups, byEvent[a.Event])
		}
		byEvent[a.Event]["attempts"] = append(byEvent[a.Event]["attempts"].([]object), showAttempt(a))
	}
	return object{"data": groups, "nextCursor": orNull(page.NextPage)}, nil
}

func showAttempt(a api.WebhookAttempt) object {
	status := api.OutcomeSuccess
	if a.Failure != "" {
		status = api.OutcomeFailed
	}
	headers, _ := json.Marshal(object{"e2b-webhook-id": a.Webhook, "e2b-delivery-id": a.ID})
	return object{
		"id": a.ID, "teamId": a.Tenant, "webhookId": a.Webhook, "eventId": a.Event, "sandboxId": a.Sandbox, "eventType": webhook.ToE2B(a.Type),
		"status": status, "durationMs": math.Round(a.Seconds * 1000), "timestamp": a.Time, "requestUrl": a.URL, "requestHeaders": string(headers), "requestBody": a.Body,
		"responseHttpStatusCode": orNull(a.Status), "responseBody": orNull(a.Answer), "errorClass": orNull(a.Failure), "errorMessage": orNull(a.Error),
	}
}

func orNull[T comparable](value T) *T {
	if value == *new(T) {
		return nil
	}
	return &value
}

// countDeliveries is for the last day, unless the call has a start.
func countDeliveries(c *call, w api.Webhook) (any, error) {
	options, err := c.timeRange()
	if err != nil {
		return nil, err
	}
	if options.Limit = 1; options.Since.IsZero() {
		options.Since = cmp.Or(options.Until, time.Now()).Add(-24 * time.Hour)
	}
	page, err := c.v1.Deliveries(c.ctx, w.ID, options)
	if err != nil {
		return nil, err
	}
	var all api.DeliveryHour
	buckets := []object{}
	for _, h := range page.Hours {
		bucket := showCounts(h)
		bucket["timestamp"], buckets, all = h.Start, append(buckets, bucket), all.Plus(h)
	}
	shown := showCounts(all)
	shown["buckets"] = buckets
	return shown, nil
}

func showCounts(h api.DeliveryHour) object {
	return object{"total": h.Attempts, "failed": h.Failed, "durationMs": object{
		"minimum": h.MinSeconds * 1000, "average": h.Seconds * 1000 / float64(max(h.Attempts, 1)), "maximum": h.MaxSeconds * 1000,
	}}
}
