package httpapi

import (
	"bytes"
	"context"
	"errors"
	"io"
	"net/http"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/fleet"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

type addressedKey struct{}

// fleetFor returns nil if a request is for this node alone.
func (s *Server) fleetFor(ctx context.Context) *fleet.Fleet {
	if ctx.Value(addressedKey{}) != nil {
		return nil
	}
	return s.Fleet
}

// dispatch has the right node serve a request that has been let in. It returns an error
// only if nobody has answered.
func (s *Server) dispatch(w http.ResponseWriter, r *http.Request, route route) error {
	node := r.Header.Get(api.NodeHeader)
	if s.Fleet == nil {
		err := s.checkAlone(api.Placement{Node: node})
		if err == nil {
			s.mux.ServeHTTP(w, r)
		}
		return err
	}
	here := func(w http.ResponseWriter, r *http.Request) error {
		err := s.hostPermits(r)
		if err == nil {
			s.mux.ServeHTTP(w, r)
		}
		return err
	}
	if id, ok := strings.CutPrefix(r.URL.Path, buildLogsPath); ok && node == "" && ids.Valid(id) {
		node = ids.Birth(id)
	}
	if node != "" {
		r = r.WithContext(context.WithValue(r.Context(), addressedKey{}, true))
		return s.forwarder.ToNode(w, r, node, func() error { return here(w, r) })
	}
	if strings.HasPrefix(r.URL.Path, "/v1/volumes/") {
		return s.forwarder.ToVolume(w, r, func() error { return unlessMoved(w, r, here) })
	}
	if id := sandboxOf(r); id != "" && route.pattern != historyPattern {
		target := fleet.Target{ID: id, Tenant: tenant(r.Context()), Wakes: route.wakes}
		err := s.forwarder.ToSandbox(w, r, target, func(string) error { return unlessMoved(w, r, here) })
		if r.URL.Path != egressLogPath || api.CodeOf(err) != api.CodeSandboxNotFound { // the log outlives a sandbox
			return err
		}
	}
	return here(w, r)
}

const egressLogPath = "/v1/egress/log"

// sandboxOf returns the id that a request names, if any.
func sandboxOf(r *http.Request) (id string) {
	if rest, ok := strings.CutPrefix(r.URL.Path, "/v1/sandboxes/"); ok {
		id, _, _ = strings.Cut(rest, "/")
	} else if strings.HasPrefix(r.URL.Path, "/v1/egress/") {
		id = r.URL.Query().Get("sandbox")
	}
	return id
}

// unlessMoved lets serve answer, unless its handler finds that the sandbox has just left
// for another node. Then it returns that error, and w and r are as they were.
func unlessMoved(w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter, *http.Request) error) error {
	a := &attempt{ResponseWriter: w, body: r.Body}
	local := r.WithContext(context.WithValue(r.Context(), attemptKey{}, a))
	local.Body = io.NopCloser(a)
	if err := serve(a, local); err != nil || a.moved == nil {
		return err
	}
	r.Body = io.NopCloser(io.MultiReader(bytes.NewReader(a.read), a.body))
	return a.moved
}

// An attempt is this node's try at a request that may yet have to go to another node.
type attempt struct {
	http.ResponseWriter
	body io.Reader
	// read is what has been read of body, until that is more than any JSON request.
	read []byte
	// moved, once set, makes the attempt drop its answer.
	moved *owner.MovedError
}

type attemptKey struct{}

// followMove gives up a request's attempt if err is a move, and the request can be sent
// again. The answer must not have begun.
func followMove(ctx context.Context, err error) {
	if a, ok := ctx.Value(attemptKey{}).(*attempt); ok && len(a.read) <= maxBody {
		a.moved, _ = errors.AsType[*owner.MovedError](err)
	}
}

func (a *attempt) Read(p []byte) (int, error) {
	n, err := a.body.Read(p)
	if len(a.read) <= maxBody {
		a.read = append(a.read, p[:n]...)
	}
	return n, err
}

func (a *attempt) Unwrap() http.ResponseWriter { return a.ResponseWriter }

func (a *attempt) Header() http.Header {
	if a.moved != nil {
		return http.Header{}
	}
	return a.ResponseWriter.Header()
}

func (a *attempt) WriteHeader(status int) {
	if a.moved == nil {
		a.ResponseWriter.WriteHeader(status)
	}
}

func (a *attempt) Write(p []byte) (int, error) {
	if a.moved != nil {
		return len(p), nil
	}
	return a.ResponseWriter.Write(p)
}
