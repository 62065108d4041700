// Package pool bakes each SandboxTemplate, and gives each SandboxWarmPool its guests in Kiln's
// pools. It deals with a namespace at a time, since pools of equal templates are one in Kiln.
package pool

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"time"

	"k8s.io/utils/ptr"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/bake"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/netpolicy"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/sandbox"
)

// Kiln has no event for a pool's level, so that alone is read at intervals.
const whileFilling, whenFull = 2 * time.Second, 15 * time.Second

type reconciler struct {
	sandbox.Parts
	cluster client.Client
	queue   backend.Queue
}

// Setup adds the controller of templates and pools.
func Setup(m manager.Manager, parts sandbox.Parts) error {
	r, changed := &reconciler{Parts: parts, cluster: m.GetClient()}, builder.WithPredicates(predicate.GenerationChangedPredicate{})
	return builder.ControllerManagedBy(m).Named("pools").WithOptions(backend.Options(8)).
		Watches(&extensions.SandboxTemplate{}, backend.ToWhole, changed).Watches(&extensions.SandboxWarmPool{}, backend.ToWhole, changed).
		WatchesRawSource(parts.Backend.EachTenant(backend.AddWhole)).
		WatchesRawSource(source.Func(func(_ context.Context, queue backend.Queue) error {
			r.queue = queue
			return nil
		})).
		Complete(r)
}

// RecipeOf is what a claim that adds nothing to a template starts from.
func RecipeOf(t *extensions.SandboxTemplate, routerNamespace string) (bake.Recipe, error) {
	w, err := podspec.Read(&t.Spec.SandboxBlueprint, nil)
	egress, policyErr := netpolicy.Read(t, routerNamespace)
	return bake.Recipe{Namespace: t.Namespace, Workload: w, Started: w.Bakeable(), Egress: egress}, cmp.Or(err, policyErr)
}

func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (result reconcile.Result, _ error) {
	var templates extensions.SandboxTemplateList
	var pools extensions.SandboxWarmPoolList
	within := client.InNamespace(request.Namespace)
	if err := cmp.Or(r.cluster.List(ctx, &templates, within), r.cluster.List(ctx, &pools, within)); err != nil {
		return result, err
	}
	recipes, baked := map[string]bake.Recipe{}, map[string]bool{}
	for _, t := range templates.Items {
		recipe, err := RecipeOf(&t, r.Backend.Home)
		if err == nil && recipe.From == nil {
			recipes[t.Name] = recipe
			_, err = r.Templates.Get(recipe, func() { r.queue.Add(request) })
			baked[t.Name] = err == nil
		}
		if err != nil && !errors.Is(err, bake.ErrBaking) {
			r.Events.Warn(&t, report.Reason(err), err.Error())
			result.RequeueAfter = whenFull
		}
	}

	slices.SortFunc(pools.Items, func(a, b extensions.SandboxWarmPool) int { return cmp.Compare(a.Name, b.Name) })
	wants := make([]want, len(pools.Items))
	for i, p := range pools.Items {
		if recipe, ok := recipes[p.Spec.TemplateRef.Name]; ok {
			names := r.Templates.Names(recipe)
			wants[i] = want{names[len(names)-1], recipe.NodeLabels, int(ptr.Deref(p.Spec.Replicas, 1))}
		} else {
			r.Events.Warn(&p, "TemplateNotUsable", "the SandboxTemplate "+p.Spec.TemplateRef.Name+" is absent or invalid, or starts from a checkpoint")
		}
	}
	levels := map[string]level{}
	failures := []error{stock(ctx, r.Backend, request.Namespace, wants, levels)}
	for i, p := range pools.Items {
		level := levels[wants[i].template]
		ready := min(level.ready, wants[i].guests)
		level.ready -= ready
		levels[wants[i].template] = level
		if result.RequeueAfter = cmp.Or(result.RequeueAfter, whenFull); ready < wants[i].guests {
			result.RequeueAfter = whileFilling
		}
		if level.problem != "" && baked[p.Spec.TemplateRef.Name] {
			r.Events.Warn(&p, "NotFilling", level.problem)
		}
		status := extensions.SandboxWarmPoolStatus{
			Replicas: int32(ready), ReadyReplicas: int32(ready), Selector: podspec.Prefix + "pool=" + string(p.UID), ObservedGeneration: p.Generation,
		}
		if p.Status != status {
			p.Status = status
			failures = append(failures, client.IgnoreNotFound(r.cluster.Status().Update(ctx, &p)))
		}
	}
	if err := errors.Join(failures...); err != nil {
		return reconcile.Result{}, err
	}
	return result, nil
}
