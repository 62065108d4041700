package e2e

import (
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
)

// A receiver takes deliveries at hooks.test while it is up.
type receiver struct {
	mu  sync.Mutex
	got map[string][]delivery // by path
}

type delivery struct {
	Header http.Header
	Body   string
}

func (r *receiver) up(t testing.TB, w *world, authority siteAuthority) {
	r.got = map[string][]delivery{}
	w.serveSite(t, "203.0.113.10", authority, func(_ http.ResponseWriter, request *http.Request) {
		if body, err := io.ReadAll(request.Body); err == nil {
			r.mu.Lock()
			defer r.mu.Unlock()
			r.got[request.URL.Path] = append(r.got[request.URL.Path], delivery{request.Header, string(body)})
		}
	})
}

// await returns the deliveries to a path, once there are so many.
func (r *receiver) await(t testing.TB, path string, count int) (got []delivery) {
	t.Helper()
	eventually(t, func() error {
		r.mu.Lock()
		defer r.mu.Unlock()
		if got = slices.Clone(r.got[path]); len(got) < count {
			return fmt.Errorf("%s has got %v", path, got)
		}
		return nil
	})
	return got
}

func TestWebhooks(t *testing.T) {
	sdkFolder(t)
	ctx, w, authority := t.Context(), newWorld(t), newSiteAuthority(t, "hooks.test")
	w.resolve("hooks.test", "203.0.113.10")
	w.resolve("inside.test", "10.99.0.1")
	n := w.startNode(t, fmt.Sprintf("[secrets]\nca_file = %q\n", authority.file))
	asE2B := func(route, body string, want int) map[string]any {
		t.Helper()
		status, answer := n.asSDK(t, route, body, "X-API-Key", n.key)
		equal(t, fmt.Sprint("the status of ", route, " ", answer), status, want)
		return answer
	}
	own := strings.Fields(n.cli(t, "webhook", "create", "https://hooks.test/kiln", "--event", "sandbox.created,sandbox.deleted"))
	theirs := fmt.Sprint("/events/webhooks/", asE2B("POST /events/webhooks", `{"name":"a","url":"https://hooks.test/e2b","signatureSecret":"any words",
		"events":["sandbox.lifecycle.created","sandbox.lifecycle.paused","sandbox.lifecycle.killed"]}`, http.StatusCreated)["id"])
	wantText(t, fmt.Sprint(asE2B("POST /events/webhooks", `{"url":"https://inside.test/","signatureSecret":"a"}`, http.StatusBadRequest)), "only what a sandbox can")

	// Nothing listens yet, and the node dies before anything does.
	b := n.create(t, api.CreateRequest{Labels: map[string]string{"team": "a"}})
	b.cycle()
	b.delete()
	eventually(t, func() error {
		if page := must(n.Deliveries(ctx, own[0], api.DeliveryOptions{}))(t); len(page.Attempts) == 0 || page.Attempts[0].Failure != "transport_error" || page.Pending != 2 {
			return fmt.Errorf("the history is %+v", page)
		}
		return nil
	})
	n.stop(syscall.SIGKILL)
	r := &receiver{}
	r.up(t, w, authority)
	n.start(t)

	for _, hook := range []struct{ path, secret, types string }{
		{"/kiln", own[1], "sandbox.created sandbox.deleted"},
		{"/e2b", "any words", "sandbox.lifecycle.created sandbox.lifecycle.killed sandbox.lifecycle.paused"},
	} {
		got, file := r.await(t, hook.path, len(strings.Fields(hook.types))), filepath.Join(t.TempDir(), "deliveries")
		check(t, os.WriteFile(file, must(json.Marshal(got))(t), 0o600))
		verified := strings.Fields(n.sdk(t, fmt.Sprintf("python verify_webhooks.py %s '%s'", file, hook.secret)))
		equal(t, "the events", strings.Join(slices.Sorted(slices.Values(verified)), " "), hook.types)
		for _, d := range got {
			wantText(t, d.Body, b.ID, `"team":"a"`, `"busybox"`)
		}
	}
	wantText(t, fmt.Sprint(r.await(t, "/e2b", 3)), `"kill_reason":"request"`, `"execution_time":`)
	eventually(t, func() error {
		if groups := asE2B("GET "+theirs+"/deliveries?deliveryStatus=success", "", http.StatusOK)["data"].([]any); len(groups) != 3 {
			return fmt.Errorf("the history is %v", groups)
		}
		return nil
	})
	stats := asE2B("GET "+theirs+"/stats", "", http.StatusOK)
	equal(t, "the successes", stats["total"].(float64)-stats["failed"].(float64), 3)
	wantText(t, n.cli(t, "webhook", "deliveries", own[0]), "connection refused")

	// A name that comes to stand for a closed address is refused at the delivery.
	n.stop(syscall.SIGTERM)
	w.resolve("hooks.test", "10.99.0.1")
	n.start(t)
	equal(t, "whether it is enabled", asE2B("PATCH "+theirs, `{"enabled":false}`, http.StatusOK)["enabled"], any(false))
	n.create(t, api.CreateRequest{})
	eventually(t, func() error {
		if last := must(n.Deliveries(ctx, own[0], api.DeliveryOptions{}))(t).Attempts[0]; last.Failure != "request_error" {
			return fmt.Errorf("the last attempt is %+v", last)
		}
		return nil
	})
	equal(t, "what is pending for a disabled webhook", must(n.Deliveries(ctx, filepath.Base(theirs), api.DeliveryOptions{}))(t).Pending, 0)
	asE2B("DELETE "+theirs, "", http.StatusOK)
	asE2B("GET "+theirs, "", http.StatusNotFound)
	if strings.Contains(n.log()+n.cli(t, "webhook", "ls", "--json"), own[1]) {
		t.Error("the secret has been shown again")
	}
}
