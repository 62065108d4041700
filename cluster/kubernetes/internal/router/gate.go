package router

import (
	"context"
	"crypto/sha256"
	"net/http"
	"strings"
	"time"

	"golang.org/x/sync/semaphore"
	authentication "k8s.io/api/authentication/v1"
	authorization "k8s.io/api/authorization/v1"
	"k8s.io/apimachinery/pkg/util/cache"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/client"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
)

// remembered is how long an admission holds, and so how long a credential outlives its revocation.
const remembered = 10 * time.Second

// kilnKey begins each of Kiln's keys, and no token of Kubernetes.
const kilnKey = "e2b_"

// A gate admits whoever Kubernetes lets create sandboxes/exec, or has a Kiln key of the namespace's tenant.
type gate struct {
	backend  *backend.Backend
	cluster  client.Writer
	admitted *cache.LRUExpireCache
	// asking keeps a flood of strangers from using up the controller's share of the API server.
	asking *semaphore.Weighted
}

func newGate(b *backend.Backend, cluster client.Writer) *gate {
	return &gate{b, cluster, cache.NewLRUExpireCache(1 << 14), semaphore.NewWeighted(16)}
}

func (g *gate) admit(ctx context.Context, header string, sandbox client.ObjectKey) error {
	scheme, token, _ := strings.Cut(header, " ")
	if token = strings.TrimSpace(token); !strings.EqualFold(scheme, "Bearer") || token == "" {
		return refuse(http.StatusUnauthorized, "send the header `Authorization: Bearer TOKEN`, with a token of Kubernetes or a key of Kiln")
	}
	pass := sha256.Sum256([]byte(sandbox.String() + " " + token))
	if _, ok := g.admitted.Get(pass); ok {
		return nil
	}
	if err := g.asking.Acquire(ctx, 1); err != nil {
		return err
	}
	defer g.asking.Release(1)
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	check := g.askKubernetes
	if strings.HasPrefix(token, kilnKey) {
		check = g.askKiln
	}
	err := check(ctx, token, sandbox)
	if err == nil {
		g.admitted.Add(pass, true, remembered)
	}
	return err
}

func (g *gate) askKubernetes(ctx context.Context, token string, sandbox client.ObjectKey) error {
	who := &authentication.TokenReview{Spec: authentication.TokenReviewSpec{Token: token}}
	if err := g.cluster.Create(ctx, who); err != nil {
		return err
	} else if !who.Status.Authenticated {
		return refuse(http.StatusUnauthorized, "Kubernetes does not accept the token; it may have expired")
	}
	user := who.Status.User
	may := &authorization.SubjectAccessReview{Spec: authorization.SubjectAccessReviewSpec{
		User: user.Username, UID: user.UID, Groups: user.Groups, Extra: map[string]authorization.ExtraValue{},
		ResourceAttributes: &authorization.ResourceAttributes{
			Verb: "create", Group: agents.GroupVersion.Group, Resource: "sandboxes", Subresource: "exec", Namespace: sandbox.Namespace, Name: sandbox.Name,
		},
	}}
	for key, values := range user.Extra {
		may.Spec.Extra[key] = authorization.ExtraValue(values)
	}
	if err := g.cluster.Create(ctx, may); err != nil {
		return err
	} else if !may.Status.Allowed {
		return refuse(http.StatusForbidden, "%s may not create sandboxes/exec in the namespace %s; bind it to a role that allows that", user.Username, sandbox.Namespace)
	}
	return nil
}

func (g *gate) askKiln(ctx context.Context, key string, sandbox client.ObjectKey) error {
	tenant := g.backend.Tenant(sandbox.Namespace)
	node, err := g.backend.For(sandbox.Namespace).WithKey(key).Node(ctx)
	switch {
	case api.CodeOf(err) == api.CodeUnauthorized:
		return refuse(http.StatusUnauthorized, "Kiln does not accept the key")
	case api.CodeOf(err) != "" && api.RetryOf(err) == api.RetryNever, err == nil && (node.Tenant != tenant || node.Scope == api.ScopeReadOnly):
		return refuse(http.StatusForbidden, "the key may not run commands as the tenant %s", tenant)
	}
	return err
}
