package sim

import (
	"io"
	"net/http"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

func (w *world) stepsOf(client *api.Client, id string) (steps []string, unanswered []string) {
	w.t.Helper()
	history, err := client.History(w.ctx(), id)
	w.must(err)
	for _, e := range history.Events {
		if e.Type != api.EventMoved && e.Type != api.EventStored {
			steps = append(steps, strings.TrimSpace(e.Type+" "+e.Reason))
		}
	}
	return steps, history.Unanswered
}

// refusals makes each kind of call that can name a sandbox.
func (w *world) refusals(client *api.Client, id string) []error {
	return []error{
		errorOf(client.GetSandbox(w.ctx(), id)),
		errorOf(client.Exec(w.ctx(), id, api.ExecRequest{Shell: ":"})),
		errorOf(client.Resume(w.ctx(), id, api.ResumeRequest{})),
		errorOf(client.Fork(w.ctx(), id, api.ForkRequest{})),
		errorOf(client.CreateSandbox(w.ctx(), api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: id, Checkpoint: api.LatestCheckpoint}})),
		client.DeleteSandbox(w.ctx(), id),
	}
}

// The sandbox times out on another node than it was made on, if there is one.
func TestATenantCanFindOutWhy(t *testing.T) {
	for name, shape := range map[string]shape{"alone": lone, "in a fleet": trio} {
		t.Run(name, func(t *testing.T) {
			simulate(t, shape, 1, func(w *world) {
				first, last := w.hosts[0], w.hosts[len(w.hosts)-1]
				_, err := first.api().CreateTenant(w.ctx(), api.CreateTenantRequest{Name: "stranger"})
				w.must(err)
				id := w.create(first, api.CreateRequest{Lifecycle: api.Lifecycle{TimeoutSeconds: 20}})
				w.pause(first, id)
				end := w.resume(last, id).ExpiresAt
				time.Sleep(time.Minute)
				last.crash()
				last.start()
				w.awaitReady()

				for _, h := range w.hosts {
					want := []string{api.EventCreated, api.EventPaused, api.EventResumed, api.EventDeleted + " it timed out"}
					if steps, unanswered := w.stepsOf(h.api(), id); !slices.Equal(steps, want) || unanswered != nil {
						w.failf("%s has the history %q, without %v", h, steps, unanswered)
					}
					history, err := h.api().History(w.ctx(), id)
					w.must(err)
					at := history.Deletion().Time
					if at.Sub(end).Abs() > time.Second {
						w.failf("it timed out at %v, and is said to have been deleted at %v", end, at)
					}
					for _, err := range w.refusals(h.api(), id) {
						if api.CodeOf(err) != api.CodeSandboxNotFound || !strings.Contains(err.Error(), at.Format(time.RFC3339)+", because it timed out") {
							w.failf("%s answers %v", h, err)
						}
					}
					if status, text := w.askAsSDK(h, "/sandboxes/"+id); status != http.StatusNotFound || !strings.Contains(text, "because it timed out") {
						w.failf("%s answers an SDK with %d: %s", h, status, text)
					}

					stranger, never := h.api().AsTenant("stranger"), "0000"+id[4:]
					nevers := append(w.refusals(stranger, never), errorOf(stranger.History(w.ctx(), never)))
					for i, err := range append(w.refusals(stranger, id), errorOf(stranger.History(w.ctx(), id))) {
						if api.CodeOf(err) != api.CodeSandboxNotFound || strings.ReplaceAll(err.Error(), id, never) != nevers[i].Error() {
							w.failf("%s answers a stranger %v, and for an id that never was %v", h, err, nevers[i])
						}
					}
				}

				if w.inFleet() {
					last.cutPower()
					if steps, unanswered := w.stepsOf(w.hosts[1].api(), id); len(steps) != 2 || !slices.Equal(unanswered, []string{last.id}) {
						w.failf("with a node down, the history is %q, without %v", steps, unanswered)
					}
					start := time.Now()
					if err := errorOf(first.api().GetSandbox(w.ctx(), id)); err == nil || time.Since(start) > 30*time.Second {
						w.failf("with a node down, the sandbox answers %v after %v", err, time.Since(start))
					}
				}
			})
		})
	}
}

func (w *world) askAsSDK(h *host, path string) (status int, text string) {
	request, err := http.NewRequestWithContext(w.ctx(), http.MethodGet, "http://"+h.port(7070)+path, nil)
	w.must(err)
	request.Header.Set("X-API-Key", h.key)
	response, err := w.http.RoundTrip(request)
	w.must(err)
	defer response.Body.Close()
	content, err := io.ReadAll(response.Body)
	w.must(err)
	return response.StatusCode, string(content)
}
