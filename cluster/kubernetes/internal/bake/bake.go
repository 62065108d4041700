// Package bake turns workloads into Kiln's templates.
//
// A workload has a plain template: its image, booted, at its size. One whose command can start ahead
// also has a started template, which is built on the first. That needs no registry, and so can be baked
// under the workload's own network policy. A template's name is a digest of all that it is made of.
package bake

import (
	"context"
	"sync"
	"time"

	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
)

// A Recipe is what a template is wanted for.
type Recipe struct {
	Namespace string
	*podspec.Workload
	// Started asks for the command to be running in it, under Egress.
	Started bool
	Egress  *api.EgressPolicy
}

// ErrBaking means that a template is not there yet.
var ErrBaking = report.Waiting("the template is being baked")

// Templates builds templates in the background, each once.
type Templates struct {
	backend *backend.Backend
	secrets client.Reader
	life    context.Context

	mu     sync.Mutex
	builds map[key]*build
}

type key struct{ namespace, name string }

type build struct {
	done context.Context
	// These are set once it is done. A failure stands until retryAt.
	template *api.Template
	err      error
	retryAt  time.Time
	delay    time.Duration
}

// New returns Templates whose builds end with life.
func New(life context.Context, b *backend.Backend, secrets client.Reader) *Templates {
	return &Templates{backend: b, secrets: secrets, life: life, builds: map[key]*build{}}
}

// Names lists the templates that a recipe takes, ending with its own.
func (t *Templates) Names(r Recipe) []string {
	plain := t.backend.Name(r.Image, r.User, r.Workdir, r.Size)
	if !r.Started {
		return []string{plain}
	}
	return []string{plain, t.backend.Name(plain, r.Command, r.Args, r.Env, r.Egress, readyCommand(r))}
}

// Get returns a recipe's template. If that is not there yet, it returns ErrBaking, and calls
// wake when there is news. After a failure it returns that error for a while, and then tries again.
func (t *Templates) Get(r Recipe, wake func()) (*api.Template, error) {
	names := t.Names(r)
	plain, err := t.get(key{r.Namespace, names[0]}, wake, func(ctx context.Context) (api.BuildRequest, error) { return t.plain(ctx, r) })
	if err != nil || !r.Started {
		return plain, err
	}
	return t.get(key{r.Namespace, names[1]}, wake, func(context.Context) (api.BuildRequest, error) { return started(r, plain) })
}

// Forget has Get ask Kiln anew for a namespace's templates, as some may be gone.
func (t *Templates) Forget(namespace string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	for k, b := range t.builds {
		if k.namespace == namespace && b.done.Err() != nil && time.Now().After(b.retryAt) {
			delete(t.builds, k)
		}
	}
}

func (t *Templates) get(k key, wake func(), request func(context.Context) (api.BuildRequest, error)) (*api.Template, error) {
	t.mu.Lock()
	defer t.mu.Unlock()
	b := t.builds[k]
	if b == nil || b.done.Err() != nil && b.err != nil && time.Now().After(b.retryAt) {
		b = t.start(k, b, request)
		t.builds[k] = b
	}
	if b.done.Err() == nil {
		context.AfterFunc(b.done, wake)
		return nil, ErrBaking
	}
	return b.template, b.err
}

func (t *Templates) start(k key, failed *build, request func(context.Context) (api.BuildRequest, error)) *build {
	done, finish := context.WithCancel(context.Background())
	b := &build{done: done, delay: 2 * time.Second}
	if failed != nil && api.RetryOf(failed.err) == api.RetryNever {
		b.delay = min(2*failed.delay, 5*time.Minute)
	}
	go func() {
		defer finish()
		if b.template, b.err = t.findOrBuild(t.life, k, request); b.err != nil {
			b.retryAt = time.Now().Add(b.delay)
		}
	}()
	return b
}

// KeyName is that of the keys under which templates are built.
func (t *Templates) KeyName() string { return t.backend.Name("build") }

func (t *Templates) findOrBuild(ctx context.Context, k key, request func(context.Context) (api.BuildRequest, error)) (*api.Template, error) {
	kiln := t.backend.For(k.namespace)
	found, err := kiln.GetTemplate(ctx, k.name)
	switch api.CodeOf(err) {
	case api.CodeTenantNotFound, api.CodeInvalidRequest:
		err = t.backend.CreateTenant(ctx, k.namespace)
	case api.CodeTemplateNotFound:
		err = nil
	default:
		return found, err
	}
	if err != nil {
		return nil, err
	}
	r, err := request(ctx)
	if err != nil {
		return nil, err
	}
	// An operator's build may pull from any address, with the host's own logins. Whoever writes
	// a Pod's spec must not have those rights.
	tenantKey, err := kiln.CreateKey(ctx, api.CreateKeyRequest{Name: t.KeyName(), Scope: api.ScopeTenant})
	if err != nil {
		return nil, err
	}
	defer func() { _ = kiln.RevokeKey(ctx, tenantKey.ID) }() // or else by a sweep
	r.Name, r.WaitForRoomSeconds = k.name, 600
	log.FromContext(ctx).Info("baking", "namespace", k.namespace, "template", k.name)
	built, err := kiln.WithKey(tenantKey.Secret).BuildTemplate(ctx, r, nil, nil)
	if api.CodeOf(err) != "" {
		t.Forget(k.namespace) // what it was to be built on may be gone
	}
	return built, err
}
