package sim

import (
	"crypto/sha256"
	"encoding/base64"
	"fmt"
	"io"
	"net/http"
	"net/url"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node/internal/state/ids"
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
