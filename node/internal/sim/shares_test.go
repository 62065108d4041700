package sim

import (
	"crypto/sha256"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"os"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state/ids"
	"github.com/kilnvm/kiln/test/testimage"
)

// visit asks with no key. It returns the code of the node's refusal, or "" for the guest's answer.
func (w *world) visit(h *host, target string, header http.Header) string {
	request, err := http.NewRequestWithContext(w.ctx(), http.MethodGet, "http://"+h.port(7070)+target, nil)
	if err != nil {
		return err.Error()
	}
	request.Header = header
	response, err := w.http.RoundTrip(request)
	if err != nil {
		return err.Error()
	}
	defer response.Body.Close()
	return response.Header.Get(api.ErrorHeader)
}

// besideAFlood has right pass among hundreds of wrong requests, all from one address.
func (w *world) besideAFlood(wrong, right func() string) {
	var flood sync.WaitGroup
	defer flood.Wait()
	for i := range 300 {
		flood.Go(func() {
			if code := wrong(); code != string(api.CodeUnauthorized) {
				w.failf("a wrong request got %q", code)
			}
		})
		if i%100 == 99 {
			if code := right(); code != "" {
				w.failf("after %d wrong requests, a right one got %q", i+1, code)
			}
		}
	}
}

func TestWrongLinksGetNoValidOneRefused(t *testing.T) {
	link := func(token string) string {
		sum := sha256.Sum256([]byte("/f:read::" + token))
		return "/files?path=/f&signature=" + url.QueryEscape("v1_"+base64.RawStdEncoding.EncodeToString(sum[:]))
	}
	for _, s := range []shape{lone, pair} {
		simulate(t, s, 1, func(w *world) {
			front, back := w.hosts[0], w.hosts[s.nodes-1]
			grant, err := back.api().Ingress(w.ctx(), w.create(back, api.CreateRequest{}), api.IngressRequest{})
			w.must(err)
			w.besideAFlood(
				func() string { return w.visit(front, link("wrong"), http.Header{}) },
				func() string { return w.visit(front, link(grant.AgentToken), http.Header{}) })
		})
	}
}

func TestWrongIDsGetNoStoredSandboxRefused(t *testing.T) {
	simulate(t, pair, 1, func(w *world) {
		a, b := w.hosts[0], w.hosts[1]
		id := w.create(a, api.CreateRequest{Lifecycle: api.Lifecycle{AutoResume: true}})
		grant, err := a.api().Ingress(w.ctx(), id, api.IngressRequest{})
		w.must(err)
		w.pause(a, id)
		a.stop()
		time.Sleep(time.Minute)
		b.onStore(func(_ storetest.Call, fate *storetest.Fate) { fate.Back = 20 * time.Millisecond })
		ask := func(id string) string {
			return w.visit(b, "/health", http.Header{api.SandboxHeader: {id}, api.PortHeader: {fmt.Sprint(api.AgentPort)}, "X-Access-Token": {grant.AgentToken}})
		}
		for range 3 {
			w.besideAFlood(func() string { return ask(ids.New("nobody")) }, func() string { return ask(id) })
		}
	})
}

func TestAClientWithNoKeyCannotStall(t *testing.T) {
	simulate(t, pair, 1, func(w *world) {
		a, b := w.hosts[0], w.hosts[1]
		elsewhere := fmt.Sprintf("POST /\n%s: %s\n%s: 80", api.SandboxHeader, w.create(b, api.CreateRequest{}), api.PortHeader)
		stall := func() (ended *sync.WaitGroup) {
			ended = new(sync.WaitGroup)
			for _, head := range []string{"POST /v1/sandboxes", "GET /healthz", "POST /sandboxes", "POST /files", "GET /console/", elsewhere} {
				conn, err := w.clients.dial(w.ctx(), "tcp", a.port(7070))
				w.must(err)
				line, headers, _ := strings.Cut(head+"\nHost: x\nContent-Length: 100\n\n{", "\n")
				_, _ = io.WriteString(conn, line+" HTTP/1.1\n"+headers)
				w.must(conn.SetReadDeadline(time.Now().Add(time.Hour)))
				ended.Go(func() {
					defer conn.Close()
					_, _ = io.Copy(io.Discard, conn)
				})
			}
			return ended
		}
		start := time.Now()
		if stall().Wait(); time.Since(start) > 12*time.Minute {
			w.failf("a stalled client was kept for %v", time.Since(start))
		}
		defer stall().Wait()
		time.Sleep(time.Second)
		start = time.Now()
		if a.stop(); time.Since(start) > 10*time.Second {
			w.failf("the stop took %v", time.Since(start))
		}
	})
}

func TestABackgroundUploadDoesNotQueueBehindAnotherTenants(t *testing.T) {
	image := testimage.New(testimage.Layer{testimage.File("f", "")}).Archive(t)
	simulate(t, lone, 1, func(w *world) {
		h := w.hosts[0]
		_, err := h.api().CreateTenant(w.ctx(), api.CreateTenantRequest{Name: "noisy"})
		w.must(err)
		noisy := h.api().AsTenant("noisy")
		archive, err := os.Open(strings.TrimPrefix(image, "oci-archive:"))
		w.must(err)
		defer archive.Close()
		_, err = noisy.BuildTemplate(w.ctx(), api.BuildRequest{Name: api.DefaultTemplate}, archive, nil)
		w.must(err)
		h.onStore(func(call storetest.Call, fate *storetest.Fate) {
			if strings.Contains(call.Key, "/noisy/") {
				fate.Back = 10 * time.Second
			}
		})
		var backlog []string
		for range 3 * snapshots.TransfersAtOnce() {
			s, err := noisy.CreateSandbox(w.ctx(), api.CreateRequest{})
			w.must(err)
			_, err = noisy.Pause(w.ctx(), s.ID, api.PauseRequest{})
			w.must(err)
			backlog = append(backlog, s.ID)
		}
		time.Sleep(5 * time.Second)
		quiet := w.create(h, api.CreateRequest{})
		_, err = h.api().Pause(w.ctx(), quiet, api.PauseRequest{})
		w.must(err)
		isStored := func(c *api.Client, id string) bool {
			s, err := c.GetSandbox(w.ctx(), id)
			w.must(err)
			return s.Durability == api.DurabilityStored
		}
		w.eventually("the other tenant's upload", time.Hour, func() error {
			if !isStored(h.api(), quiet) {
				return errors.New("it is not stored")
			}
			return nil
		})
		if left := slices.DeleteFunc(slices.Clone(backlog), func(id string) bool { return isStored(noisy, id) }); len(left) < len(backlog)/2 {
			w.failf("it waited for all but %d of %d uploads", len(left), len(backlog))
		}
		h.onStore(nil)
	})
}
