package webhook

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"time"

	"github.com/google/uuid"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/state"
)

const (
	atOnce         = 16 // attempts, to one webhook
	attemptTimeout = 15 * time.Second
	// A delivery waits twice as long after each failure, up to maxDelay, and is given up at its
	// first failure after giveUpAfter.
	maxDelay, giveUpAfter = 5 * time.Minute, 7 * 24 * time.Hour
	// linger is how long a sender keeps its connections for the next event.
	linger = 30 * time.Second
)

// probing paces a sender whose receiver takes nothing. It then makes one attempt at a time.
var probing = retry.Backoff{Next: time.Second, Max: 30 * time.Second}

// Run delivers until ctx ends. Each webhook that has something due has a sender of its own, so a
// slow receiver holds up no other.
func (s *Service) Run(ctx context.Context) {
	var work sync.WaitGroup
	defer work.Wait()
	var senders sync.Map // has the channel that wakes each, by its outbox
	outboxes := s.DB.Outboxes()
	// The pause keeps a burst of events from costing a look each.
	for ; ctx.Err() == nil; _ = retry.Sleep(ctx, 50*time.Millisecond) {
		next, err := outboxes.Next()
		pending := false
		for box, due := range next {
			w := s.webhookOf(box)
			if w == nil {
				err = errors.Join(err, outboxes.Remove(box))
				continue
			}
			if pending = pending || !due.IsZero(); !due.IsZero() && !due.After(s.DB.Now()) && !w.Disabled {
				wake, running := senders.LoadOrStore(box, make(chan struct{}, 1))
				if !running {
					work.Go(func() {
						defer senders.Delete(box)
						s.send(ctx, box, wake.(chan struct{}))
					})
				}
				select {
				case wake.(chan struct{}) <- struct{}{}:
				default:
				}
			}
		}
		var later <-chan time.Time
		if err != nil {
			s.Log.Error("cannot look after the webhooks' outboxes", "error", err)
		}
		if pending || err != nil {
			later = time.After(time.Second)
		}
		select {
		case <-outboxes.Posted():
		case <-later:
		case <-ctx.Done():
		}
	}
}

func (s *Service) webhookOf(box state.Outbox) *state.Webhook {
	return s.Tenants.Record(box.Tenant).Webhook(box.Webhook)
}

// send empties an outbox of what is due, until it has been idle for a while.
func (s *Service) send(ctx context.Context, box state.Outbox, wake <-chan struct{}) {
	way, err := s.Egress.Fetcher(egress.Guest{Tenant: box.Tenant, ID: box.Webhook})
	if err != nil {
		s.Log.Error("cannot deliver to a webhook", "webhook", box.Webhook, "error", err)
		return
	}
	defer way.Close()
	client, width, backoff := way.Caller(s.Roots), atOnce, probing
	for ctx.Err() == nil {
		w := s.webhookOf(box)
		if w == nil || w.Disabled {
			return
		}
		switch tried, delivered, err := s.sendDue(ctx, client, box, w, width); {
		case err != nil:
			s.Log.Error("cannot keep a webhook's outbox", "webhook", box.Webhook, "error", err)
			fallthrough
		case tried && !delivered:
			width, _ = 1, backoff.Wait(ctx)
		case tried:
			width, backoff = atOnce, probing
		default:
			select {
			case <-wake:
			case <-ctx.Done():
			case <-time.After(linger):
				return
			}
		}
	}
}

// sendDue makes up to width attempts side by side, and reports whether any has succeeded.
func (s *Service) sendDue(ctx context.Context, client *http.Client, box state.Outbox, w *state.Webhook, width int) (tried, delivered bool, err error) {
	due, err := s.DB.Outboxes().Due(box, width)
	if len(due) == 0 {
		return false, false, err
	}
	attempts := make([]api.WebhookAttempt, len(due))
	var all sync.WaitGroup
	for i, d := range due {
		all.Go(func() { attempts[i] = s.attempt(ctx, client, w, d.Event) })
	}
	all.Wait()
	for i, a := range attempts {
		switch d, now := &due[i], s.DB.Now(); {
		case a.Failure == "":
			delivered = true
		case ctx.Err() != nil:
			d.Again = now // the node is stopping, which is no fault of the receiver's
			continue
		case now.Sub(d.Event.Timestamp) > giveUpAfter:
			a.GivenUp = true
		default:
			d.Again, d.Attempts = now.Add(min(time.Second<<min(d.Attempts, 20), maxDelay)), d.Attempts+1
		}
		if err := s.history.Append(a.Tenant, a); err != nil {
			s.Log.Error("cannot write a webhook's history", "error", err)
		}
	}
	return true, delivered, s.DB.Outboxes().Settle(box, due)
}

func (s *Service) attempt(ctx context.Context, client *http.Client, w *state.Webhook, e api.WebhookEvent) (a api.WebhookAttempt) {
	ctx, cancel := context.WithTimeout(ctx, attemptTimeout)
	defer cancel()
	body, began := bodyOf(w, e), time.Now()
	a = api.WebhookAttempt{
		ID: uuid.NewString(), Time: s.DB.Now().UTC(), Tenant: e.Data.Tenant, Webhook: w.ID, Node: s.DB.NodeID,
		Event: e.ID, Type: e.Type, Sandbox: e.Data.Sandbox, URL: w.URL, Body: excerpt(body, 4<<10),
	}
	defer func() { a.Seconds = time.Since(began).Round(time.Microsecond).Seconds() }()
	request, _ := http.NewRequestWithContext(ctx, http.MethodPost, w.URL, bytes.NewReader(body)) // the URL has been checked
	request.Header = headersOf(w, a, body)
	response, err := client.Do(request)
	if err != nil {
		a.Failure, a.Error = classify(err)
		return a
	}
	defer response.Body.Close()
	answer, _ := io.ReadAll(response.Body)
	if a.Status, a.Answer = response.StatusCode, excerpt(answer, 1<<10); a.Status/100 != 2 {
		a.Failure, a.Error = "http_error", fmt.Sprintf("the receiver answered %d, and only 200 to 299 is a success", a.Status)
	}
	return a
}

func excerpt(content []byte, most int) string {
	return strings.ToValidUTF8(string(content[:min(len(content), most)]), "")
}

// classify uses E2B's words for the kinds of failure.
func classify(err error) (failure, text string) {
	if wrapped, ok := errors.AsType[*url.Error](err); ok {
		err = wrapped.Err
	}
	_, unresolved := errors.AsType[*net.DNSError](err)
	switch text = excerpt([]byte(err.Error()), 1<<10); {
	case unresolved:
		return "dns_error", text
	case errors.Is(err, context.DeadlineExceeded):
		return "timeout", fmt.Sprintf("there was no answer within %v", attemptTimeout)
	case errors.Is(err, fs.ErrPermission):
		return "request_error", text
	}
	return "transport_error", text
}
