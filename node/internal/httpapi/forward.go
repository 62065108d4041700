package httpapi

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"net/http"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/fleet"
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
	here := func(w http.ResponseWriter) error {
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
		return s.door.ToNode(w, r, node, func() error { return here(w) })
	}
	if id := sandboxOf(r); id != "" {
		target := fleet.Target{ID: id, Tenant: tenant(r.Context()), Wakes: route.wakes}
		err := s.door.ToSandbox(w, r, target, func(string) error { return unlessElsewhere(w, r, here) })
		if r.URL.Path != egressLogPath || api.CodeOf(err) != api.CodeSandboxNotFound { // the log outlives a sandbox
			return err
		}
	}
	return here(w)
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

// unlessElsewhere lets serve answer, unless the answer is that the sandbox has just left
// for another node. Then it returns that, and r is as it was.
func unlessElsewhere(w http.ResponseWriter, r *http.Request, serve func(http.ResponseWriter) error) error {
	whole, held := r.Body, &conflictHolder{ResponseWriter: w}
	read := &recorder{Reader: whole}
	r.Body = io.NopCloser(read)
	if err := serve(held); err != nil || held.conflict == nil {
		return err
	}
	var problem api.Error
	if json.Unmarshal(held.conflict.Bytes(), &problem) == nil && problem.Code == api.CodeSandboxElsewhere && len(read.kept) <= maxBody {
		r.Body = io.NopCloser(io.MultiReader(bytes.NewReader(read.kept), whole))
		return &problem
	}
	w.WriteHeader(http.StatusConflict)
	_, _ = held.conflict.WriteTo(w)
	return nil
}

// A recorder keeps what is read, until that is more than any JSON request.
type recorder struct {
	io.Reader
	kept []byte
}

func (r *recorder) Read(p []byte) (int, error) {
	n, err := r.Reader.Read(p)
	if len(r.kept) <= maxBody {
		r.kept = append(r.kept, p[:n]...)
	}
	return n, err
}

// A conflictHolder holds back an answer with the status 409.
type conflictHolder struct {
	http.ResponseWriter
	conflict *bytes.Buffer
}

func (w *conflictHolder) Unwrap() http.ResponseWriter { return w.ResponseWriter }

func (w *conflictHolder) WriteHeader(status int) {
	if status == http.StatusConflict {
		w.conflict = &bytes.Buffer{}
	} else {
		w.ResponseWriter.WriteHeader(status)
	}
}

func (w *conflictHolder) Write(p []byte) (int, error) {
	if w.conflict != nil {
		return w.conflict.Write(p)
	}
	return w.ResponseWriter.Write(p)
}
