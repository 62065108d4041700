package api

import (
	"context"
	"net/http"
	"strconv"
	"time"
)

// The forms of a delivery's body.
const (
	WebhookFormatKiln = "kiln" // a WebhookEvent
	WebhookFormatE2B  = "e2b"
)

// A Webhook has a tenant's events posted to a URL.
type Webhook struct {
	ID        string    `json:"id"`
	Tenant    string    `json:"tenant"`
	Name      string    `json:"name,omitempty"`
	URL       string    `json:"url"`
	Events    []string  `json:"events,omitempty" doc:"The types that it gets. With none, it gets all."`
	Format    string    `json:"format" doc:"kiln or e2b."`
	Disabled  bool      `json:"disabled,omitempty"`
	CreatedAt time.Time `json:"created_at"`
	Secret    string    `json:"secret,omitempty" doc:"What deliveries are signed with. Only the answer that makes it up has this."`
}

// WebhookList lists webhooks, oldest first.
type WebhookList struct {
	Webhooks []Webhook `json:"webhooks"`
}

// CreateWebhookRequest makes a webhook, which gets the events from then on.
type CreateWebhookRequest struct {
	Name     string   `json:"name,omitempty" maxLength:"128"`
	URL      string   `json:"url" maxLength:"2048"`
	Events   []string `json:"events,omitempty" maxItems:"32" doc:"Types such as sandbox.deleted. The default is all."`
	Format   string   `json:"format,omitempty" enum:"kiln,e2b" doc:"The default is kiln."`
	Disabled bool     `json:"disabled,omitempty"`
	Secret   string   `json:"secret,omitempty" maxLength:"256" doc:"Any text, or whsec_ and a key in base64. The default is a random one."`
}

// UpdateWebhookRequest changes the fields that it sets, also for the deliveries that are pending.
type UpdateWebhookRequest struct {
	Name     *string  `json:"name,omitempty" maxLength:"128"`
	URL      *string  `json:"url,omitempty" maxLength:"2048"`
	Events   []string `json:"events,omitzero" required:"false" maxItems:"32" doc:"An empty list means all."`
	Disabled *bool    `json:"disabled,omitempty" doc:"A disabled webhook gets no new events, and its pending ones wait."`
	Secret   *string  `json:"secret,omitempty" maxLength:"256"`
}

// A WebhookEvent is the body of a delivery.
type WebhookEvent struct {
	// ID is the same in each attempt, and for each webhook.
	ID        string      `json:"id"`
	Type      string      `json:"type"`
	Timestamp time.Time   `json:"timestamp"`
	Data      WebhookData `json:"data"`
}

// WebhookData has the fields of an Event, and describes its sandbox as it then was.
type WebhookData struct {
	Tenant     string `json:"tenant"`
	Node       string `json:"node"`
	Sandbox    string `json:"sandbox,omitempty"`
	Volume     string `json:"volume,omitempty"`
	State      State  `json:"state,omitempty"`
	Checkpoint string `json:"checkpoint,omitempty"`
	Reason     string `json:"reason,omitempty"`

	Template string            `json:"template,omitempty"`
	BuildID  string            `json:"build_id,omitempty"`
	Labels   map[string]string `json:"labels,omitempty"`
	Size
	// ExpiresAt is when a running sandbox times out.
	ExpiresAt time.Time `json:"expires_at,omitzero"`
	// Execution names the sandbox's latest run, which began at StartedAt. EndedAt is set once that is over.
	Execution string    `json:"execution_id,omitempty"`
	StartedAt time.Time `json:"started_at,omitzero"`
	EndedAt   time.Time `json:"ended_at,omitzero"`
	// Was is the state that a deleted sandbox was in.
	Was State `json:"was,omitempty"`
}

// A WebhookAttempt is one try at a delivery.
type WebhookAttempt struct {
	ID      string    `json:"id"`
	Time    time.Time `json:"time"`
	Tenant  string    `json:"tenant"`
	Webhook string    `json:"webhook"`
	Node    string    `json:"node"`
	Event   string    `json:"event" doc:"Its id."`
	Type    string    `json:"type"`
	Sandbox string    `json:"sandbox,omitempty"`
	URL     string    `json:"url"`
	Seconds float64   `json:"seconds"`
	Status  int       `json:"status,omitempty" doc:"Of the receiver's answer, if there was one."`
	Failure string    `json:"failure,omitempty" doc:"http_error, dns_error, timeout, request_error or transport_error; absent after a success."`
	Error   string    `json:"error,omitempty"`
	GivenUp bool      `json:"given_up,omitempty" doc:"It failed, and no other follows."`
	Body    string    `json:"body" doc:"The first 4 KiB of what was sent."`
	Answer  string    `json:"answer,omitempty" doc:"The first KiB of the answer."`
}

// The outcomes of an attempt.
const (
	OutcomeSuccess = "success"
	OutcomeFailed  = "failed"
)

// DeliveryOptions select attempts. Zero fields select all.
type DeliveryOptions struct {
	Since       time.Time `query:"since"`
	Until       time.Time `query:"until"`
	Outcome     string    `query:"outcome" enum:"success,failed"`
	Types       []string  `query:"type,explode" maxItems:"32"`
	OldestFirst bool      `query:"oldest_first"`
	Limit       int       `query:"limit" default:"100" minimum:"1" maximum:"1000"`
	Page        string    `query:"page" maxLength:"80" doc:"The next_page of a listing."`
}

// Deliveries is a page of a webhook's history.
type Deliveries struct {
	Attempts []WebhookAttempt `json:"attempts"`
	NextPage string           `json:"next_page,omitempty"`
	Hours    []DeliveryHour   `json:"hours" doc:"Counts of all the selected attempts, on whichever page."`
	Pending  int              `json:"pending" doc:"Events that are still to be delivered."`
	Dropped  int              `json:"dropped" doc:"Events that made way for newer ones while too many were pending."`

	Unanswered []string `json:"unanswered,omitempty" doc:"The nodes of the fleet that did not answer. Their part is missing."`
}

// A DeliveryHour counts the attempts that began in one hour.
type DeliveryHour struct {
	Start      time.Time `json:"start"`
	Attempts   int       `json:"attempts"`
	Failed     int       `json:"failed"`
	Seconds    float64   `json:"seconds" doc:"Of all of them together."`
	MinSeconds float64   `json:"min_seconds"`
	MaxSeconds float64   `json:"max_seconds"`
}

// Plus returns the counts of both, with the start of other.
func (h DeliveryHour) Plus(other DeliveryHour) DeliveryHour {
	if h.Attempts == 0 {
		return other
	}
	return DeliveryHour{
		Start: other.Start, Attempts: h.Attempts + other.Attempts, Failed: h.Failed + other.Failed, Seconds: h.Seconds + other.Seconds,
		MinSeconds: min(h.MinSeconds, other.MinSeconds), MaxSeconds: max(h.MaxSeconds, other.MaxSeconds),
	}
}

// CreateWebhook makes a webhook.
func (c *Client) CreateWebhook(ctx context.Context, r CreateWebhookRequest) (*Webhook, error) {
	return call[Webhook](ctx, c, request{method: http.MethodPost, path: []string{"webhooks"}, value: r})
}

// ListWebhooks returns the tenant's webhooks, oldest first.
func (c *Client) ListWebhooks(ctx context.Context) ([]Webhook, error) {
	list, err := callValue[WebhookList](ctx, c, request{method: http.MethodGet, path: []string{"webhooks"}})
	return list.Webhooks, err
}

// GetWebhook describes a webhook.
func (c *Client) GetWebhook(ctx context.Context, id string) (*Webhook, error) {
	return call[Webhook](ctx, c, request{method: http.MethodGet, path: []string{"webhooks", id}})
}

// UpdateWebhook changes a webhook.
func (c *Client) UpdateWebhook(ctx context.Context, id string, r UpdateWebhookRequest) (*Webhook, error) {
	return call[Webhook](ctx, c, request{method: http.MethodPatch, path: []string{"webhooks", id}, value: r})
}

// DeleteWebhook deletes a webhook, with its pending deliveries.
func (c *Client) DeleteWebhook(ctx context.Context, id string) error {
	return c.do(ctx, request{method: http.MethodDelete, path: []string{"webhooks", id}})
}

// Deliveries returns a page of a webhook's history, by default the newest attempts first.
func (c *Client) Deliveries(ctx context.Context, id string, o DeliveryOptions) (*Deliveries, error) {
	query := queryOf(map[string]string{"outcome": o.Outcome, "page": o.Page, "oldest_first": strconv.FormatBool(o.OldestFirst)}, map[string]time.Time{"since": o.Since, "until": o.Until})
	if query["type"] = o.Types; o.Limit != 0 {
		query.Set("limit", strconv.Itoa(o.Limit))
	}
	return call[Deliveries](ctx, c, request{method: http.MethodGet, path: []string{"webhooks", id, "deliveries"}, query: query})
}
