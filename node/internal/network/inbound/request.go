package inbound

import (
	"context"
	"net/http"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/network/relay"
)

// A request's fields are guarded by Guard.mu.
type request struct {
	conn   *conn
	client string
	stream *waiter // nil unless the connection may carry others at the same time
	// release is nil until the request is let in, or has ended.
	release func()
}

type requestKey struct{}

func (g *Guard) serve(w http.ResponseWriter, r *http.Request, handler http.Handler) {
	req := &request{conn: r.Context().Value(connKey{}).(*conn), client: ClientOf(r.RemoteAddr)}
	defer req.end()
	ctx := context.WithValue(r.Context(), requestKey{}, req)
	if r.ProtoMajor == 1 {
		handler.ServeHTTP(w, r.WithContext(ctx))
		return
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	defer relay.CutWhen(ctx, w, cancel)()
	req.stream = &waiter{guard: g, cut: cancel}
	g.mu.Lock()
	req.stream.wait(req.client, patience)
	g.mu.Unlock()
	if handler.ServeHTTP(w, r.WithContext(ctx)); !req.isLetIn() {
		_ = http.NewResponseController(w).Flush() // while the stream can still be cut
	}
}

func (r *request) isLetIn() bool {
	r.conn.guard.mu.Lock()
	defer r.conn.guard.mu.Unlock()
	return r.release != nil
}

// Admit counts a request against the share of the tenant that has let it in, until its
// handler returns. Of this, Pass and Trust, only the first that succeeds has an effect, and
// none has any on a request that no Guard watches.
func Admit(ctx context.Context, tenant string) error {
	return letIn(ctx, func(r *request) (func(), bool) {
		r.conn.party = tenant
		return r.conn.guard.requests.Take(tenant, 1)
	}, "the tenant has its share of the node's requests under way")
}

// Pass is Admit for a request that goes on to another node, which alone can tell its tenant.
func Pass(ctx context.Context) error {
	return letIn(ctx, func(r *request) (func(), bool) {
		return r.conn.guard.passed.Take(r.client, 1)
	}, "this client's address has its share of the requests that the node passes to others")
}

// Trust is Admit for another node's own call, which has been counted there.
func Trust(ctx context.Context) {
	_ = letIn(ctx, func(*request) (func(), bool) { return func() {}, true }, "")
}

func letIn(ctx context.Context, take func(*request) (release func(), ok bool), refusal string) error {
	r, watched := ctx.Value(requestKey{}).(*request)
	if !watched {
		return nil
	}
	r.conn.guard.mu.Lock()
	defer r.conn.guard.mu.Unlock()
	if r.release != nil {
		return nil
	}
	release, ok := take(r)
	if !ok {
		err := api.Errorf(api.CodeRateLimited, "%s; let some end, and try again", refusal)
		err.RetryAfterSeconds = 1
		return err
	}
	r.release = release
	r.conn.admitted++
	r.conn.stopWaiting()
	r.stream.stopWaiting()
	return nil
}

func (r *request) end() {
	r.conn.guard.mu.Lock()
	defer r.conn.guard.mu.Unlock()
	if r.stream.stopWaiting(); r.release == nil {
		r.release = func() {} // work that outlives the request must take nothing
		return
	}
	r.release()
	r.conn.admitted--
	r.conn.waitIfUnused(Stall) // the server has yet to send the answer's end, and read the body's
}
