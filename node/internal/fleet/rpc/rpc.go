// Package rpc carries calls between the nodes of a fleet, as JSON over their mutually
// authenticated connections. Both ends ignore fields that they do not know.
package rpc

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"net/http/httptrace"
	"net/url"
	"sync/atomic"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/observe/tracing"
	"github.com/kilnvm/kiln/node/internal/problem"
)

// Prefix starts the path of every route between nodes.
const Prefix = "/peer/v1/"

// maxMessage is above a page of the largest sandboxes.
const maxMessage = 128 << 20

// Net is one node's end of the calls.
type Net struct {
	// Mux is served to other nodes, and to nobody else.
	Mux *http.ServeMux
	// Transport reaches the node whose id is the URL's host. It is nil outside a fleet.
	Transport http.RoundTripper
}

// New returns a Net with no routes and no transport.
func New() *Net { return &Net{Mux: http.NewServeMux()} }

// Handle serves the call of the given name.
func Handle[I, O any](mux *http.ServeMux, name string, handle func(context.Context, I) (O, error)) {
	mux.HandleFunc("POST "+Prefix+name, func(w http.ResponseWriter, r *http.Request) {
		r, span := tracing.Follow(r, "peer "+name)
		defer span.End()
		var in I
		var out any
		// Only once the body is read to its end does the server notice a caller that leaves.
		content, err := io.ReadAll(http.MaxBytesReader(w, r.Body, maxMessage))
		if err == nil {
			err = json.Unmarshal(content, &in)
		}
		if err == nil {
			out, err = handle(r.Context(), in)
		}
		w.Header().Set("Content-Type", "application/json")
		if err != nil {
			refusal := problem.From(err, api.CodeInternal)
			w.WriteHeader(refusal.Status)
			tracing.Answered(span, refusal.Status)
			out = refusal
		}
		_ = json.NewEncoder(w).Encode(out)
	})
}

// Call makes the call of the given name on another node. Its error is the *api.Error
// that the node answered, an *Unreachable, or ctx's.
func Call[O any](ctx context.Context, n *Net, node, name string, in any) (out O, err error) {
	content, err := json.Marshal(in)
	if err != nil {
		return out, err
	}
	target := url.URL{Scheme: "https", Host: node, Path: Prefix + name}
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, target.String(), bytes.NewReader(content))
	if err != nil {
		return out, &Unreachable{Node: node, Cause: err}
	}
	response, err := n.RoundTrip(request)
	if err != nil {
		return out, err
	}
	defer response.Body.Close()
	if content, err = io.ReadAll(io.LimitReader(response.Body, maxMessage)); err != nil {
		return out, failure(ctx, node, true, err)
	}
	if response.StatusCode == http.StatusOK {
		return out, json.Unmarshal(content, &out)
	}
	refusal := &api.Error{}
	if json.Unmarshal(content, refusal) != nil || refusal.Code == "" {
		return out, api.Errorf(api.CodeNotFound, "node %s answered %d to the call %q; it may run an older release", node, response.StatusCode, name)
	}
	return out, refusal
}

// RoundTrip sends any request to the node whose id is its URL's host. Its error is an
// *Unreachable, or that of the request's context.
func (n *Net) RoundTrip(r *http.Request) (*http.Response, error) {
	if n.Transport == nil {
		return nil, &Unreachable{Node: r.URL.Host, Cause: errors.New("this node is in no fleet")}
	}
	tracing.Pass(r)
	var connected atomic.Bool
	trace := &httptrace.ClientTrace{
		// The transport asks for a second connection only if it is safe to send again.
		GetConn: func(string) { connected.Store(false) },
		GotConn: func(httptrace.GotConnInfo) { connected.Store(true) },
	}
	response, err := n.Transport.RoundTrip(r.WithContext(httptrace.WithClientTrace(r.Context(), trace)))
	if err != nil {
		return nil, failure(r.Context(), r.URL.Host, connected.Load(), err)
	}
	return response, nil
}

// ErrSilent is a cause for ending a call's context. The call then fails as Unreachable.
var ErrSilent = errors.New("it is down, or too slow")

func failure(ctx context.Context, node string, sent bool, cause error) error {
	if errors.Is(context.Cause(ctx), ErrSilent) {
		cause = ErrSilent
	} else if ctx.Err() != nil {
		return ctx.Err()
	}
	return &Unreachable{Node: node, Sent: sent, Cause: cause}
}

// Unreachable is the error of a call that got no answer. It has api.CodeNodeUnreachable.
type Unreachable struct {
	Node string
	// Sent means that the node may have acted on the call.
	Sent  bool
	Cause error
}

func (e *Unreachable) Error() string { return e.Unwrap().Error() }

// Unwrap gives the error in the API's terms.
func (e *Unreachable) Unwrap() error {
	if e.Sent {
		return api.Errorf(api.CodeNodeUnreachable, "node %s did not answer, and may have acted on the request: %v; `kiln cluster ls` shows its state", e.Node, e.Cause)
	}
	return api.Errorf(api.CodeNodeUnreachable, "cannot reach node %s: %v; `kiln cluster ls` shows its state", e.Node, e.Cause)
}
