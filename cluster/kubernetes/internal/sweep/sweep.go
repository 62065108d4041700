// Package sweep removes the volumes, templates and keys that the controller has made and nothing needs.
package sweep

import (
	"cmp"
	"context"
	"errors"
	"time"

	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/pool"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/sandbox"
)

type sweeper struct {
	sandbox.Parts
	cache, live client.Reader
}

// Setup adds the controller that sweeps each tenant.
func Setup(m manager.Manager, parts sandbox.Parts) error {
	return builder.ControllerManagedBy(m).Named("sweep").WithOptions(backend.Options(1)).
		WatchesRawSource(parts.Backend.EachTenant(backend.AddWhole)).
		Complete(&sweeper{Parts: parts, cache: m.GetCache(), live: m.GetAPIReader()})
}

func (s *sweeper) Reconcile(ctx context.Context, r reconcile.Request) (reconcile.Result, error) {
	kiln := s.Backend.For(r.Namespace)
	err := errors.Join(s.volumes(ctx, kiln, r.Namespace), s.templates(ctx, kiln, r.Namespace), s.keys(ctx, kiln))
	return reconcile.Result{}, backend.Ignore(err, api.CodeTenantNotFound)
}

// volumes are left over if a finalizer was removed by hand, or a mount taken out of a spec.
func (s *sweeper) volumes(ctx context.Context, kiln *api.Client, namespace string) error {
	// A volume is made after its Sandbox, so in this order none can seem to have lost its owner.
	volumes, err := kiln.ListVolumes(ctx)
	if len(volumes) == 0 {
		return err
	}
	owners := map[string]bool{}
	for next := ""; ; {
		var page agents.SandboxList
		if err := s.live.List(ctx, &page, client.InNamespace(namespace), client.Limit(500), client.Continue(next)); err != nil {
			return err
		}
		for _, sandbox := range page.Items {
			owners[s.Backend.Name(sandbox.UID)] = true
		}
		if next = page.Continue; next == "" {
			break
		}
	}
	for _, v := range volumes {
		if owner := s.Backend.VolumeOwner(v); owner != "" && !owners[owner] {
			err = errors.Join(err, backend.Ignore(kiln.DeleteVolume(ctx, v.Name), api.CodeVolumeNotFound))
		}
	}
	return err
}

// keptFor spares a template of Sandboxes that come and go, and a key whose build may be under way.
const keptFor = 6 * time.Hour

func (s *sweeper) templates(ctx context.Context, kiln *api.Client, namespace string) error {
	defer s.Templates.Forget(namespace)
	baked, err := kiln.ListTemplates(ctx)
	var templates extensions.SandboxTemplateList
	if err := cmp.Or(err, s.cache.List(ctx, &templates, client.InNamespace(namespace))); err != nil {
		return err
	}
	needed := map[string]bool{}
	for _, t := range templates.Items {
		recipe, _ := pool.RecipeOf(&t, s.Backend.Home)
		for _, name := range s.Templates.Names(recipe) {
			needed[name] = true
		}
	}
	for box, err := range kiln.Sandboxes(ctx, api.ListOptions{Limit: 1000}) {
		if err != nil {
			return backend.Ignore(err, api.CodeNodeUnreachable) // they can wait for the next sweep
		}
		needed[box.Template] = true
	}
	for _, t := range baked {
		if s.Backend.Named(t.Name) && !t.Published && !needed[t.Name] && time.Since(t.CreatedAt) > keptFor {
			err = errors.Join(err, backend.Ignore(kiln.DeleteTemplate(ctx, t.Name), api.CodeTemplateNotFound))
		}
	}
	return err
}

// keys are left over if a controller was killed during a build. Nobody holds them.
func (s *sweeper) keys(ctx context.Context, kiln *api.Client) error {
	keys, err := kiln.ListKeys(ctx)
	for _, key := range keys {
		if key.Name == s.Templates.KeyName() && time.Since(key.CreatedAt) > keptFor {
			err = errors.Join(err, backend.Ignore(kiln.RevokeKey(ctx, key.ID), api.CodeKeyNotFound))
		}
	}
	return err
}
