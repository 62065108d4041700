package state

import (
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
)

// A Webhook is part of its tenant's record. Its fields are those of api.Webhook.
type Webhook struct {
	ID        string    `json:"id"`
	Name      string    `json:"name,omitempty"`
	URL       string    `json:"url"`
	Events    []string  `json:"events,omitempty"`
	Format    string    `json:"format"`
	Disabled  bool      `json:"disabled,omitempty"`
	CreatedAt time.Time `json:"created_at"`
	Secret    string    `json:"secret"`
}

// View has no secret.
func (w Webhook) View(tenant string) api.Webhook {
	return api.Webhook{ID: w.ID, Tenant: tenant, Name: w.Name, URL: w.URL, Events: w.Events, Format: w.Format, Disabled: w.Disabled, CreatedAt: w.CreatedAt}
}

func (w Webhook) wants(eventType string) bool {
	return !w.Disabled && (len(w.Events) == 0 || slices.Contains(w.Events, eventType))
}

// Webhook returns nil if the tenant has none with that id. The pointer leads into t.
func (t Tenant) Webhook(id string) *Webhook {
	if i := slices.IndexFunc(t.Webhooks, func(w Webhook) bool { return w.ID == id }); i >= 0 {
		return &t.Webhooks[i]
	}
	return nil
}

// describe adds to an event's data what its sandbox's record says.
func (s *Sandbox) describe(e *api.WebhookEvent) {
	d := &e.Data
	d.Template, d.BuildID, d.Labels, d.Size = s.Template, s.BuildID, s.Labels, s.Size
	d.ExpiresAt, d.Execution, d.StartedAt, d.EndedAt = s.View().ExpiresAt, s.Execution(), s.StartedAt(), s.StoppedAt()
	if e.Type == api.EventDeleted {
		if d.Was, d.ExpiresAt = s.State, (time.Time{}); d.EndedAt.IsZero() {
			d.EndedAt = e.Timestamp
		}
	}
}
