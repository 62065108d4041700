// Package router stands in for upstream's. It finds a sandbox by the X-Sandbox headers, serves the
// clients' commands and files through Kiln's guest agent, and passes all else on to the sandbox's port.
package router

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"
	"strconv"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	"github.com/prometheus/client_golang/prometheus/promhttp"
	"k8s.io/apimachinery/pkg/util/validation"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/metrics"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/netpolicy"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/sandbox"
)

var requests = promauto.With(metrics.Registry).NewCounterVec(prometheus.CounterOpts{
	Name: "kiln_router_requests_total", Help: "Requests that the router has answered, by status.",
}, []string{"code"})

// runtimePort is where the clients expect their runtime.
const runtimePort = 8888

type router struct {
	backend     *backend.Backend
	cache, live client.Reader
	gate        *gate
	runtime     *runtime
	proxy       *proxy
}

// New returns the router. It asks cluster about tokens, and reads from its cache and then from live.
func New(b *backend.Backend, cluster client.Client, live client.Reader) http.Handler {
	r := &router{b, cluster, live, newGate(b, cluster), newRuntime(), newProxy()}
	return promhttp.InstrumentHandlerCounter(requests, http.HandlerFunc(func(w http.ResponseWriter, request *http.Request) {
		if err := r.serve(w, request); err != nil {
			fail(w, err)
		}
	}))
}

// A target is one port of a sandbox that the caller may reach.
type target struct {
	kiln    *api.Client
	id      string
	port    int
	sandbox *agents.Sandbox
}

func (r *router) serve(w http.ResponseWriter, request *http.Request) error {
	header := request.Header
	key := client.ObjectKey{Namespace: cmp.Or(header.Get("X-Sandbox-Namespace"), "default"), Name: header.Get("X-Sandbox-ID")}
	if request.URL.Path == "/healthz" {
		return answer(w, map[string]string{"status": "ok"})
	}
	port, err := strconv.ParseUint(cmp.Or(header.Get("X-Sandbox-Port"), strconv.Itoa(runtimePort)), 10, 16)
	switch {
	case validation.IsDNS1123Subdomain(key.Name) != nil:
		return refuse(http.StatusBadRequest, "the header X-Sandbox-ID must have the name of a Sandbox")
	case validation.IsDNS1123Label(key.Namespace) != nil:
		return refuse(http.StatusBadRequest, "the header X-Sandbox-Namespace must have the name of a namespace")
	case err != nil || port == 0:
		return refuse(http.StatusBadRequest, "the header X-Sandbox-Port must have a number from 1 to 65535")
	}
	if err := r.gate.admit(request.Context(), header.Get("Authorization"), key); err != nil {
		return err
	}
	t, err := r.find(request.Context(), key, header.Get("X-Sandbox-UID"), int(port))
	if err != nil {
		return err
	}
	if route := r.runtime.route(request); route != nil && port == runtimePort {
		return route(w, request, t)
	}
	r.proxy.serve(w, request, t)
	return nil
}

func (r *router) find(ctx context.Context, key client.ObjectKey, uid string, port int) (*target, error) {
	if !r.backend.Serves(key.Namespace) {
		return nil, fmt.Errorf("this router does not serve the namespace %s", key.Namespace)
	}
	s := &agents.Sandbox{}
	isIt := func(from client.Reader) bool {
		*s = agents.Sandbox{}
		return from.Get(ctx, key, s) == nil && backend.SandboxID(s) != "" && (uid == "" || uid == string(s.UID))
	}
	// The client may have heard that it is ready before this cache has.
	if !isIt(r.cache) && !isIt(r.live) {
		return nil, fmt.Errorf("the Sandbox %s does not exist, or has not started", key)
	}
	var template extensions.SandboxTemplate
	name := sandbox.TemplateName(s)
	if name != "" {
		if err := backend.Find(ctx, r.cache, r.live, client.ObjectKey{Namespace: key.Namespace, Name: name}, &template); client.IgnoreNotFound(err) != nil {
			return nil, err
		}
	}
	if !netpolicy.Admits(&template, r.backend.Home, port) {
		return nil, refuse(http.StatusForbidden, "the networkPolicy of the SandboxTemplate %s has no ingress rule for port %d", name, port)
	}
	return &target{r.backend.For(key.Namespace), backend.SandboxID(s), port, s}, nil
}

// A refusal is an error with a status of its own. Any other means that the sandbox cannot be reached.
type refusal struct {
	status int
	error
}

func refuse(status int, format string, args ...any) error {
	return &refusal{status, fmt.Errorf(format, args...)}
}

func fail(w http.ResponseWriter, err error) {
	status := http.StatusBadGateway
	switch api.CodeOf(err) {
	case api.CodeFileNotFound, api.CodeInvalidRequest, api.CodeTooLarge, api.CodeSandboxExhausted, api.CodeRateLimited:
		problem, _ := errors.AsType[*api.Error](err)
		status = problem.Status
	}
	if r, ok := errors.AsType[*refusal](err); ok {
		status = r.status
	}
	if w.Header().Set("Content-Type", "application/json"); status == http.StatusUnauthorized {
		w.Header().Set("WWW-Authenticate", "Bearer")
	}
	w.WriteHeader(status)
	_ = json.NewEncoder(w).Encode(map[string]string{"detail": err.Error()})
}

func answer(w http.ResponseWriter, value any) error {
	w.Header().Set("Content-Type", "application/json")
	_ = json.NewEncoder(w).Encode(value) // the client has left
	return nil
}
