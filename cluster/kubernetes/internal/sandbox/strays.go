package sandbox

import (
	"context"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/promauto"
	agents "sigs.k8s.io/agent-sandbox/api/v1beta1"
	"sigs.k8s.io/controller-runtime/pkg/builder"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/event"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/manager"
	"sigs.k8s.io/controller-runtime/pkg/metrics"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/backend"
)

var straysFound = promauto.With(metrics.Registry).NewCounterVec(prometheus.CounterOpts{
	Name: "kiln_controller_strays_total", Help: "Sandboxes in Kiln that no status named, by whether they were adopted or deleted.",
}, []string{"outcome"})

// strays deals with sandboxes that the controller has made, and that no status names: it was killed
// just after a create, or someone has removed a finalizer. A request's name is an id in Kiln.
type strays struct {
	Parts
	cluster client.Client
	live    client.Reader
	// queue is set once ready is closed.
	queue backend.Queue
	ready chan struct{}
}

// settling is how long a new sandbox has to appear in a status. Looking sooner only costs calls.
const settling = 3 * time.Second

func (t *strays) setup(m manager.Manager) error {
	return builder.ControllerManagedBy(m).Named("strays").WithOptions(backend.Options(8)).
		Watches(&agents.Sandbox{}, handler.Funcs{DeleteFunc: func(_ context.Context, e event.DeleteEvent, _ backend.Queue) {
			if id := backend.SandboxID(e.Object.(*agents.Sandbox)); id != "" {
				t.examine(e.Object.GetNamespace(), id)
			}
		}}).
		WatchesRawSource(source.Func(func(_ context.Context, queue backend.Queue) error {
			t.queue = queue
			close(t.ready)
			return nil
		})).
		Complete(t)
}

func (t *strays) examine(namespace, id string) {
	<-t.ready
	t.queue.AddAfter(reconcile.Request{NamespacedName: client.ObjectKey{Namespace: namespace, Name: id}}, settling)
}

func (t *strays) Reconcile(ctx context.Context, r reconcile.Request) (result reconcile.Result, _ error) {
	if len(withID(ctx, t.cluster, r.Namespace, r.Name)) > 0 {
		return result, nil
	}
	kiln := t.Backend.For(r.Namespace)
	box, err := kiln.GetSandbox(ctx, r.Name)
	if err != nil || !t.Backend.Made(box) {
		return result, backend.Ignore(err, api.CodeSandboxNotFound, api.CodeTenantNotFound)
	}
	// Only the API server itself can say that a resource is gone.
	var s agents.Sandbox
	if err := t.live.Get(ctx, client.ObjectKey{Namespace: r.Namespace, Name: box.Labels[backend.NameLabel]}, &s); client.IgnoreNotFound(err) != nil {
		return result, err
	}
	if recorded := backend.SandboxID(&s); string(s.UID) == box.Labels[backend.UIDLabel] && s.UID != "" {
		switch recorded {
		case box.ID:
			return result, nil
		case "":
			backend.SetSandboxID(&s, box.ID)
			if err = t.cluster.Status().Update(ctx, &s); err == nil {
				straysFound.WithLabelValues("adopted").Inc()
			}
			return result, err
		}
		// It is a second one only if the first is there. Otherwise the status is about to change.
		if first, err := kiln.GetSandbox(ctx, recorded); err != nil || first.Labels[backend.UIDLabel] != string(s.UID) {
			return reconcile.Result{RequeueAfter: settling}, nil
		}
	}
	log.FromContext(ctx).Info("deleting a sandbox that no resource has")
	if err = kiln.DeleteSandbox(ctx, box.ID); err == nil {
		straysFound.WithLabelValues("deleted").Inc()
	}
	return result, backend.Ignore(err, api.CodeSandboxNotFound)
}
