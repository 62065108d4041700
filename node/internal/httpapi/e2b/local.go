package e2b

import (
	"cmp"
	"context"
	"io"
	"log/slog"
	"net/http"
	"runtime/debug"
	"strings"
	"sync/atomic"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

func keyOf(r *http.Request) string {
	bearer, _ := strings.CutPrefix(r.Header.Get("Authorization"), "Bearer ")
	return strings.TrimSpace(cmp.Or(r.Header.Get("X-API-Key"), bearer))
}

// backgroundClient calls v1 for a request that has been answered. It has no key, so each call's
// context must come from tenancy.WithKeyHash.
func backgroundClient(v1 http.Handler, log *slog.Logger) (*api.Client, error) {
	transport := &localTransport{handler: v1, log: log}
	transport.counted.Store(true)
	return api.NewClient("http://localhost", "", api.WithHTTPClient(&http.Client{Transport: transport}))
}

// keylessClient is backgroundClient for a request that is still to be answered.
func keylessClient(r *http.Request, log *slog.Logger) (*api.Client, error) {
	return api.NewClient("http://localhost", "", api.WithHTTPClient(&http.Client{Transport: &localTransport{handler: v1Of(r), client: r.RemoteAddr, log: log}}))
}

// localClient calls v1 with r's key.
func localClient(r *http.Request, v1 http.Handler, log *slog.Logger) (*api.Client, error) {
	transport := &localTransport{handler: v1, client: r.RemoteAddr, log: log}
	transport.counted.Store(fleet.Forwarded(r.Context()))
	c, err := api.NewClient("http://localhost", keyOf(r), api.WithHTTPClient(&http.Client{Transport: transport}))
	if err != nil {
		return nil, api.Errorf(api.CodeUnauthorized, "%v", err)
	}
	return c, nil
}

// A localTransport has a handler answer, with no connection. All its requests count as
// one against the tenant's rate.
type localTransport struct {
	handler http.Handler
	client  string
	log     *slog.Logger
	counted atomic.Bool
}

func (t *localTransport) RoundTrip(r *http.Request) (*http.Response, error) {
	ctx, cancel := context.WithCancel(r.Context())
	if t.counted.Swap(true) {
		ctx = tenancy.WithRateCounted(ctx)
	}
	r = r.Clone(ctx)
	r.RemoteAddr, r.RequestURI = t.client, r.URL.RequestURI()
	if r.Body == nil {
		r.Body = http.NoBody
	} else if r.Body != http.NoBody && r.ContentLength == 0 {
		r.ContentLength = -1 // to a client zero is unknown, but a handler would forward it as no body
	}
	out, in := io.Pipe()
	body := &localBody{out, cancel, make(chan struct{})}
	w := &localWriter{PipeWriter: in, header: http.Header{}, answer: make(chan *http.Response, 1)}
	go func() {
		defer close(body.returned)
		defer r.Body.Close()
		defer func() {
			var failure error
			if cause := recover(); cause != nil {
				if failure = io.ErrUnexpectedEOF; cause != http.ErrAbortHandler { //nolint:errorlint // as net/http compares it
					t.log.ErrorContext(ctx, "a request panicked", "cause", cause, "stack", string(debug.Stack()))
				}
				w.WriteHeader(http.StatusInternalServerError)
			}
			w.WriteHeader(http.StatusOK)
			in.CloseWithError(failure)
		}()
		t.handler.ServeHTTP(w, r)
	}()
	response := <-w.answer
	response.Body, response.Request = body, r
	return response, nil
}

// A localBody's Close waits for the handler, which must not outlive the node's parts.
type localBody struct {
	*io.PipeReader
	cancel   func()
	returned chan struct{}
}

func (b *localBody) Close() error {
	b.cancel()
	err := b.PipeReader.Close()
	<-b.returned
	return err
}

type localWriter struct {
	*io.PipeWriter
	header   http.Header
	answer   chan *http.Response
	answered bool
}

func (w *localWriter) Header() http.Header { return w.header }

func (w *localWriter) WriteHeader(status int) {
	if !w.answered && status >= http.StatusOK {
		w.answered = true
		w.answer <- &http.Response{StatusCode: status, Header: w.header.Clone(), ContentLength: -1}
	}
}

func (w *localWriter) Write(p []byte) (int, error) {
	w.Flush()
	return w.PipeWriter.Write(p)
}

func (w *localWriter) Flush() { w.WriteHeader(http.StatusOK) }
