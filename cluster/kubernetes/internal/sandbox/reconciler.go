// Package sandbox keeps each Sandbox and its sandbox in Kiln one to one.
//
// Three things make that hold through a kill at any moment. A Sandbox has its finalizer before
// anything is made for it. Its create has its UID for an idempotency key. And a sandbox that no
// status names is found through Kiln's events, and then adopted or deleted.
package sandbox

import (
	"context"
	"reflect"
	"time"

	"k8s.io/apimachinery/pkg/api/equality"
	"k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/client-go/util/flowcontrol"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	extensions "sigs.k8s.io/agent-sandbox/extensions/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller/controllerutil"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/bake"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/podspec"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/supervisor"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/variables"
	"k8s.io/apimachinery/pkg/api/meta"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/predicate"
)

// Finalizer holds a Sandbox until Kiln is rid of its sandbox and its volumes.
const Finalizer = podspec.Prefix + "sandbox"

// The cache's indexes of Sandboxes.
const byID, byTemplate = "id", "template"

// Parts are what the controller works with.
type Parts struct {
	Backend   *backend.Backend
	Templates *bake.Templates
	Variables variables.Resolver
	Events    report.Events
}

type reconciler struct {
	Parts
	cluster     client.Client
	live        client.Reader
	supervisors *supervisor.Set
	followers   *followers
	// revivals spaces out the boots and replacements of a sandbox that keeps failing.
	revivals *flowcontrol.Backoff
	queue    backend.Queue
}

// Setup adds the controllers of Sandboxes and of strays. What they start ends with life.
func Setup(life context.Context, m manager.Manager, parts Parts) error {
	r := &reconciler{
		Parts: parts, cluster: m.GetClient(), live: m.GetAPIReader(), supervisors: supervisor.NewSet(life),
		revivals: flowcontrol.NewBackOff(5*time.Second, 5*time.Minute),
	}
	strays := &strays{Parts: parts, cluster: r.cluster, live: r.live, ready: make(chan struct{})}
	r.followers = &followers{life: life, backend: parts.Backend, cache: r.cluster, wake: r.wake, examine: strays.examine}

	for index, key := range map[string]func(*agents.Sandbox) string{byID: backend.SandboxID, byTemplate: TemplateName} {
		err := m.GetFieldIndexer().IndexField(life, &agents.Sandbox{}, index, func(o client.Object) []string { return []string{key(o.(*agents.Sandbox))} })
		if err != nil {
			return err
		}
	}
	if err := strays.setup(m); err != nil {
		return err
	}
	tenants := parts.Backend.EachTenant(func(_ context.Context, _ backend.Queue, namespace string) { r.followers.follow(namespace) })
	return builder.ControllerManagedBy(m).For(&agents.Sandbox{}, builder.WithPredicates(predicate.Funcs{UpdateFunc: isNews})).WithOptions(backend.Options(128)).
		Watches(&extensions.SandboxTemplate{}, handler.EnqueueRequestsFromMapFunc(r.ofTemplate)).
		WatchesRawSource(source.Func(func(ctx context.Context, queue backend.Queue) error {
			r.queue = queue
			return tenants.Start(ctx, queue)
		})).
		Complete(r)
}

// isNews passes over a change of messages alone. An error's may differ at each try, and would then
// bring the next at once. Nor does a create from a started template leave anything for another pass.
func isNews(e event.UpdateEvent) bool {
	before, after := e.ObjectOld.(*agents.Sandbox), e.ObjectNew.(*agents.Sandbox)
	whole := backend.SandboxID(before) == "" && meta.IsStatusConditionTrue(after.Status.Conditions, string(conditionStarted))
	gist := func(s *agents.Sandbox) []any {
		gist := []any{s.UID, s.Generation, s.Annotations, s.Finalizers}
		if whole {
			return gist
		}
		for _, c := range s.Status.Conditions {
			gist = append(gist, c.Type, c.Status, c.Reason)
		}
		return append(gist, s.Status.LabelSelector)
	}
	return !reflect.DeepEqual(gist(before), gist(after))
}

// TemplateName is that of the SandboxTemplate whose network policy a Sandbox is under, or "".
func TemplateName(s *agents.Sandbox) string {
	return s.Annotations[agents.SandboxTemplateRefAnnotation]
}

func (r *reconciler) ofTemplate(ctx context.Context, template client.Object) (requests []reconcile.Request) {
	var list agents.SandboxList
	_ = r.cluster.List(ctx, &list, client.InNamespace(template.GetNamespace()), client.MatchingFields{byTemplate: template.GetName()}, client.UnsafeDisableDeepCopy)
	for i := range list.Items {
		requests = append(requests, reconcile.Request{NamespacedName: client.ObjectKeyFromObject(&list.Items[i])})
	}
	return requests
}

func (r *reconciler) wake(key client.ObjectKey) { r.queue.Add(reconcile.Request{NamespacedName: key}) }

func (r *reconciler) Reconcile(ctx context.Context, request reconcile.Request) (reconcile.Result, error) {
	s := &agents.Sandbox{}
	if err := r.cluster.Get(ctx, request.NamespacedName, s); err != nil {
		r.supervisors.Stop(request.NamespacedName)
		r.revivals.GC()
		return reconcile.Result{}, client.IgnoreNotFound(err)
	}
	if s.DeletionTimestamp == nil && controllerutil.AddFinalizer(s, Finalizer) {
		return afterWrite(r.cluster.Update(ctx, s))
	} else if !controllerutil.ContainsFinalizer(s, Finalizer) {
		return reconcile.Result{}, nil
	}

	before, p := s.Status.DeepCopy(), r.newPass(s)
	err := p.run(ctx)
	if p.released {
		controllerutil.RemoveFinalizer(s, Finalizer)
		return afterWrite(r.cluster.Update(ctx, s))
	} else if err != nil {
		err = p.explain(err)
	}
	if !equality.Semantic.DeepEqual(before, &s.Status) {
		// The write fails if this pass began from a stale copy, and so cannot undo a newer status.
		if err := r.cluster.Status().Update(ctx, s); err != nil {
			return afterWrite(err)
		}
	}
	if err != nil {
		return reconcile.Result{}, err
	}
	return reconcile.Result{RequeueAfter: p.again}, nil
}

// afterWrite repeats a pass that began from a stale copy, once the cache has had time to catch up.
func afterWrite(err error) (reconcile.Result, error) {
	if errors.IsConflict(err) {
		return reconcile.Result{RequeueAfter: 20 * time.Millisecond}, nil
	}
	return reconcile.Result{}, client.IgnoreNotFound(err)
}
