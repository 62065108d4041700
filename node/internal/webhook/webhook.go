// Package webhook posts a tenant's events to its URLs, each at least once.
//
// The webhooks are part of the tenant's record, and so the same on every node. Each node delivers
// its own events, from the outboxes in its database, and keeps its own part of the history.
package webhook

import (
	"cmp"
	"context"
	"crypto/x509"
	"log/slog"
	"net"
	"net/url"
	"slices"
	"strings"
	"time"

	"github.com/google/uuid"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/observe/linelog"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

const (
	maxWebhooks = 10 // of a tenant
	historySize = 64 << 20
)

// Config is what a service works with.
type Config struct {
	DB      *state.DB
	Tenants *tenancy.Registry
	Egress  *egress.Service
	// Roots verify receivers. Nil means the system's.
	Roots *x509.CertPool
	// Dir is for the history.
	Dir string
	Log *slog.Logger
	// HoldNewFormats says why nothing may be stored that an earlier release would drop.
	HoldNewFormats func() error
}

// Service is safe for concurrent use.
type Service struct {
	Config
	// Gather, which a fleet sets, is HistoryHere on every node.
	Gather func(context.Context, Query) (parts []api.Deliveries, unanswered []string)

	history *linelog.Log[api.WebhookAttempt]
}

// Open takes up the history. Run delivers.
func Open(config Config) (*Service, error) {
	history, err := linelog.Open(config.Dir, historySize, func(a api.WebhookAttempt) time.Time { return a.Time })
	return &Service{Config: config, history: history}, err
}

// Close follows the end of Run.
func (s *Service) Close() { s.history.Close() }

// List returns a tenant's, oldest first.
func (s *Service) List(tenant string) []api.Webhook {
	list := []api.Webhook{}
	for _, w := range s.Tenants.Record(tenant).Webhooks {
		list = append(list, w.View(tenant))
	}
	return list
}

// Get describes one.
func (s *Service) Get(tenant, id string) (api.Webhook, error) {
	if w := s.Tenants.Record(tenant).Webhook(id); w != nil {
		return w.View(tenant), nil
	}
	return api.Webhook{}, notFound(id)
}

func notFound(id string) error {
	return api.Errorf(api.CodeWebhookNotFound, "there is no webhook %.80q; `kiln webhook ls` lists them", id)
}

func invalid(format string, args ...any) error {
	return api.Errorf(api.CodeInvalidRequest, format, args...)
}

// Create makes one.
func (s *Service) Create(ctx context.Context, tenant string, r api.CreateWebhookRequest) (api.Webhook, error) {
	if err := s.HoldNewFormats(); err != nil {
		return api.Webhook{}, invalid("webhooks: %v", err)
	}
	w := state.Webhook{
		ID: uuid.NewString(), Name: r.Name, URL: strings.TrimSpace(r.URL), Events: r.Events, Format: cmp.Or(r.Format, api.WebhookFormatKiln),
		Disabled: r.Disabled, CreatedAt: s.DB.Now().UTC(), Secret: cmp.Or(r.Secret, newSecret()),
	}
	if err := cmp.Or(check(&w), s.checkURL(ctx, tenant, w.URL)); err != nil {
		return api.Webhook{}, err
	}
	view := w.View(tenant)
	if r.Secret == "" {
		view.Secret = w.Secret
	}
	return view, s.Tenants.EditWebhooks(tenant, func(t *state.Tenant) error {
		if len(t.Webhooks) >= maxWebhooks {
			return api.Errorf(api.CodeLimitReached, "a tenant has at most %d webhooks; delete one first", maxWebhooks)
		}
		t.Webhooks = append(t.Webhooks, w)
		return nil
	})
}

// Update changes one.
func (s *Service) Update(ctx context.Context, tenant, id string, r api.UpdateWebhookRequest) (view api.Webhook, err error) {
	if r.URL != nil {
		r.URL = new(strings.TrimSpace(*r.URL))
		if err := s.checkURL(ctx, tenant, *r.URL); err != nil {
			return view, err
		}
	}
	err = s.Tenants.EditWebhooks(tenant, func(t *state.Tenant) error {
		w := t.Webhook(id)
		if w == nil {
			return notFound(id)
		}
		w.Name, w.URL, w.Secret, w.Disabled = *cmp.Or(r.Name, &w.Name), *cmp.Or(r.URL, &w.URL), *cmp.Or(r.Secret, &w.Secret), *cmp.Or(r.Disabled, &w.Disabled)
		if r.Events != nil {
			w.Events = r.Events
		}
		err := check(w)
		view = w.View(tenant)
		return err
	})
	return view, err
}

// Delete removes one. Each node then drops its pending deliveries.
func (s *Service) Delete(tenant, id string) error {
	return s.Tenants.EditWebhooks(tenant, func(t *state.Tenant) error {
		if t.Webhook(id) == nil {
			return notFound(id)
		}
		t.Webhooks = slices.DeleteFunc(t.Webhooks, func(w state.Webhook) bool { return w.ID == id })
		return nil
	})
}

var eventTypes = []string{
	api.EventCreated, api.EventUpdated, api.EventResized, api.EventPaused, api.EventStored, api.EventResumed, api.EventSlowed, api.EventHeld,
	api.EventReleased, api.EventRolledBack, api.EventFailed, api.EventDeleted, api.EventMoved, api.EventRecovered, api.EventCheckpointCreated,
	api.EventCheckpointStored, api.EventCheckpointDeleted, api.EventVolumeCreated, api.EventVolumeSaved, api.EventVolumeDeleted,
}

// check also names all of E2B's types for a webhook of its format that names none.
func check(w *state.Webhook) error {
	known := eventTypes
	if w.Format == api.WebhookFormatE2B {
		if known = e2bEvents; len(w.Events) == 0 {
			w.Events = known
		}
	}
	for _, t := range w.Events {
		if !slices.Contains(known, t) {
			return invalid("%.80q is no type of event that this webhook can get; choose among %s", t, strings.Join(known, ", "))
		}
	}
	if key, err := signingKey(w.Secret); err != nil || len(key) == 0 {
		return invalid("a webhook's secret cannot be empty, and one that starts with %s goes on in base64", secretPrefix)
	}
	return nil
}

// checkURL asks what each delivery will ask again.
func (s *Service) checkURL(ctx context.Context, tenant, text string) error {
	u, err := url.Parse(text)
	if err != nil || u.Hostname() == "" || u.User != nil || u.Scheme != "http" && u.Scheme != "https" {
		return invalid("a webhook's URL is written https://HOST/PATH or http://HOST/PATH, with no user name")
	}
	port := cmp.Or(u.Port(), map[string]string{"http": "80", "https": "443"}[u.Scheme])
	verdict, err := s.Egress.Check(ctx, tenant, nil, net.JoinHostPort(u.Hostname(), port))
	if err == nil && !verdict.Allowed {
		err = invalid("a webhook can reach only what a sandbox can: %s", verdict.Reason)
	}
	return err
}
