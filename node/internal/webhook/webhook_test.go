package webhook

import (
	"cmp"
	"context"
	"encoding/json"
	"fmt"
	"io"
	"log/slog"
	"net/http"
	"net/http/httptest"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

const tenant = state.DefaultTenant

func must[T any](value T, err error) T {
	ok(err)
	return value
}

func ok(err error) {
	if err != nil {
		panic(err)
	}
}

func eventually(t *testing.T, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(time.Minute); !holds(); time.Sleep(10 * time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatal("gave up waiting until " + what)
		}
	}
}

// A rig is a node's service, and a receiver that answers with status, or else takes the event.
type rig struct {
	*Service
	t      *testing.T
	url    string
	stop   func()
	ahead  atomic.Int64
	status atomic.Int32

	mu     sync.Mutex
	bodies map[string]string // by the event's id
}

func newRig(t *testing.T) *rig {
	r, dir, log := &rig{t: t, bodies: map[string]string{}}, t.TempDir(), slog.New(slog.DiscardHandler)
	receiver := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		body, _ := io.ReadAll(request.Body)
		status := int(r.status.Load())
		if strings.Contains(string(body), "poison") {
			status = http.StatusBadRequest
		}
		if status != 0 {
			http.Redirect(w, request, "/elsewhere", status)
			return
		}
		r.mu.Lock()
		defer r.mu.Unlock()
		r.bodies[request.Header.Get("Webhook-Id")] = string(body)
	}))
	t.Cleanup(receiver.Close)
	db := must(state.Open(filepath.Join(dir, "db")))
	db.Now = func() time.Time { return time.Now().Add(time.Duration(r.ahead.Load())) }
	t.Cleanup(func() { _ = db.Close() })
	way := must(egress.Open(egress.Config{Ceiling: policy.CeilingConfig{Open: []string{"127.0.0.1"}}, DNS: []string{"127.0.0.1:1"}, Flows: 1000, LogDir: t.TempDir(), Log: log}))
	t.Cleanup(way.Close)
	r.url, r.Service = receiver.URL, must(Open(Config{DB: db, Tenants: must(tenancy.Open(db)), Egress: way, Dir: filepath.Join(dir, "history"), Log: log, HoldNewFormats: func() error { return nil }}))
	return r
}

func (r *rig) start() {
	ctx, cancel := context.WithCancel(context.Background())
	var work sync.WaitGroup
	work.Go(func() { r.Run(ctx) })
	r.stop = func() {
		cancel()
		work.Wait()
	}
	r.t.Cleanup(r.stop)
}

func (r *rig) hook(request api.CreateWebhookRequest) string {
	request.URL = cmp.Or(request.URL, r.url)
	return must(r.Create(r.t.Context(), tenant, request)).ID
}

func (r *rig) save(s *state.Sandbox, eventType string, count int) {
	events := make([]api.Event, count)
	for i := range events {
		events[i] = api.Event{Type: eventType, Sandbox: s.ID, Time: r.DB.Now()}
	}
	s.Tenant = tenant
	ok(r.DB.Save([]*state.Sandbox{s}, events...))
}

func (r *rig) received() int {
	r.mu.Lock()
	defer r.mu.Unlock()
	return len(r.bodies)
}

func (r *rig) past(id string, o api.DeliveryOptions) api.Deliveries {
	o.Limit = cmp.Or(o.Limit, 1000)
	return must(r.History(r.t.Context(), tenant, id, o))
}

func TestEveryEventArrivesThroughAnOutageAndARestart(t *testing.T) {
	r := newRig(t)
	id := r.hook(api.CreateWebhookRequest{Events: []string{api.EventCreated}})
	r.status.Store(http.StatusTemporaryRedirect)
	r.start()
	r.save(&state.Sandbox{ID: "poison"}, api.EventCreated, 1)
	r.save(&state.Sandbox{ID: "a"}, api.EventCreated, 200)
	r.save(&state.Sandbox{ID: "a"}, api.EventPaused, 1)
	eventually(t, "an attempt fails", func() bool { return len(r.past(id, api.DeliveryOptions{Outcome: api.OutcomeFailed}).Attempts) > 0 })
	r.stop()
	if down := r.past(id, api.DeliveryOptions{}); down.Pending != 201 || len(down.Attempts) > 3*atOnce {
		t.Errorf("a receiver that is down got %d attempts, and %d events are pending", len(down.Attempts), down.Pending)
	}

	r.status.Store(0)
	r.start()
	eventually(t, "only the poison is left", func() bool { return r.past(id, api.DeliveryOptions{}).Pending == 1 })
	r.ahead.Store(int64(giveUpAfter + time.Hour))
	eventually(t, "that is given up", func() bool { return r.past(id, api.DeliveryOptions{}).Pending == 0 })
	if last := r.past(id, api.DeliveryOptions{}).Attempts[0]; r.received() != 200 || !last.GivenUp || last.Status != http.StatusBadRequest {
		t.Errorf("%d events have arrived, and the last attempt is %+v", r.received(), last)
	}

	// In a fleet, the pages are put together from those of each node.
	r.Gather = func(ctx context.Context, q Query) ([]api.Deliveries, []string) {
		return []api.Deliveries{must(r.HistoryHere(ctx, q)), {Pending: 3}}, []string{"gone"}
	}
	for _, oldestFirst := range []bool{false, true} {
		seen, o := map[string]bool{}, api.DeliveryOptions{Outcome: api.OutcomeSuccess, Limit: 7, OldestFirst: oldestFirst}
		for more := true; more; {
			page := r.past(id, o)
			for _, a := range page.Attempts {
				seen[a.Event] = true
			}
			var all api.DeliveryHour
			for _, h := range page.Hours {
				all = all.Plus(h)
			}
			if o.Page, more = page.NextPage, page.NextPage != ""; all.Attempts != 200 || all.Failed != 0 || page.Pending != 3 || len(page.Unanswered) != 1 {
				t.Fatalf("a page counts %+v, with %d pending", all, page.Pending)
			}
		}
		if len(seen) != 200 {
			t.Errorf("the pages have %d events", len(seen))
		}
	}
}

func TestASilentReceiverHoldsUpNoOther(t *testing.T) {
	r, release := newRig(t), make(chan struct{})
	silent := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { <-release }))
	defer silent.Close()
	defer close(release)
	id := r.hook(api.CreateWebhookRequest{URL: silent.URL})
	r.hook(api.CreateWebhookRequest{})
	r.start()
	r.save(&state.Sandbox{ID: "a"}, api.EventCreated, 50)
	eventually(t, "the other has all", func() bool { return r.received() == 50 })
	ok(r.Delete(tenant, id))
	eventually(t, "the deleted webhook's outbox is gone", func() bool { return len(must(r.DB.Outboxes().Next())) == 1 })
}

func TestAnOutboxIsBounded(t *testing.T) {
	r := newRig(t)
	id := r.hook(api.CreateWebhookRequest{})
	r.save(&state.Sandbox{ID: "a", Labels: map[string]string{"a": strings.Repeat("b", 1<<20)}}, api.EventUpdated, 40)
	if got := r.past(id, api.DeliveryOptions{}); got.Pending != state.MaxOutbox>>20-1 || got.Pending+got.Dropped != 40 {
		t.Errorf("%d are pending, and %d dropped", got.Pending, got.Dropped)
	}
}

func TestE2BHearsOfEachRunOnce(t *testing.T) {
	r := newRig(t)
	r.hook(api.CreateWebhookRequest{Format: api.WebhookFormatE2B})
	r.start()
	began := time.Now().Add(-time.Hour)
	for _, s := range []*state.Sandbox{
		{ID: "ran", State: api.StateRunning, CreatedAt: began.Add(-time.Hour), RestartedAt: began},
		{ID: "paused", State: api.StatePaused, CreatedAt: began, Pause: &state.Snapshot{Taken: began.Add(time.Minute)}},
		{ID: "failed", State: api.StateFailed, CreatedAt: began, Failure: &api.Failure{At: began.Add(2 * time.Minute)}},
	} {
		s.CPUs, s.Labels = 2, map[string]string{"team": "a"}
		r.save(s, "sandbox."+string(s.State), 1)
		r.save(&state.Sandbox{ID: s.ID, State: state.Deleted, Sequence: s.Sequence}, api.EventDeleted, 1)
	}
	eventually(t, "all have arrived", func() bool { return r.received() == 4 })
	minutes := map[string]int{}
	for _, body := range r.bodies {
		var e struct {
			ID   string `json:"sandbox_id"`
			Data struct {
				Labels    map[string]string `json:"sandbox_metadata"`
				Execution struct {
					CPUs         int `json:"vcpu_count"`
					Milliseconds int `json:"execution_time"`
				}
			} `json:"event_data"`
		}
		ok(json.Unmarshal([]byte(body), &e))
		minutes[e.Data.Labels["team"]+"/"+e.ID] += e.Data.Execution.CPUs * (e.Data.Execution.Milliseconds / 60_000)
	}
	if got := fmt.Sprint(minutes); got != "map[a/failed:4 a/paused:2 a/ran:120]" {
		t.Errorf("the minutes of CPU are %s", got)
	}
}

func TestBadWebhooks(t *testing.T) {
	r := newRig(t)
	id := r.hook(api.CreateWebhookRequest{})
	for saying, request := range map[string]api.CreateWebhookRequest{
		"a loopback address": {URL: "http://127.0.0.2/"},
		"only what a":        {URL: "http://10.0.0.1/"},
		"no user name":       {URL: "http://me:secret@127.0.0.1/"},
		"is written":         {URL: "file:///etc/passwd"},
		"no type of event":   {URL: r.url, Events: []string{"sandbox.killed"}},
		"base64":             {URL: r.url, Secret: "whsec_!"},
	} {
		_, created := r.Create(t.Context(), tenant, request)
		_, updated := r.Update(t.Context(), tenant, id, api.UpdateWebhookRequest{URL: &request.URL, Events: request.Events, Secret: new(cmp.Or(request.Secret, "s"))})
		for _, err := range []error{created, updated} {
			if api.CodeOf(err) != api.CodeInvalidRequest || !strings.Contains(err.Error(), saying) {
				t.Errorf("%+v: got %v, want %q", request, err, saying)
			}
		}
	}
	if list := r.List(tenant); len(list) != 1 || list[0].URL != r.url || list[0].Events != nil || list[0].Secret != "" {
		t.Errorf("the webhooks are %+v", list)
	}
}
