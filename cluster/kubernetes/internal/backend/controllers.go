package backend

import (
	"context"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/api/errors"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"
)

// Queue is a controller's.
type Queue = workqueue.TypedRateLimitingInterface[reconcile.Request]

// Options are those of every controller. A failure is tried again within 15 s, since most pass by
// themselves, and no event says when.
func Options(workers int) controller.Options {
	return controller.Options{
		MaxConcurrentReconciles: workers,
		RateLimiter:             workqueue.NewTypedItemExponentialFailureRateLimiter[reconcile.Request](100*time.Millisecond, 15*time.Second),
		ReconciliationTimeout:   10 * time.Minute,
	}
}

// Whole is the request for a controller that deals with a namespace at a time.
func Whole(namespace string) reconcile.Request {
	return reconcile.Request{NamespacedName: types.NamespacedName{Namespace: namespace}}
}

// ToWhole turns a change of any resource into that request.
var ToWhole = handler.EnqueueRequestsFromMapFunc(func(_ context.Context, o client.Object) []reconcile.Request {
	return []reconcile.Request{Whole(o.GetNamespace())}
})

// EachTenant is a source that calls visit for each namespace that has a tenant, at the start and
// every ten minutes. So what was deleted while no controller ran is noticed too.
func (b *Backend) EachTenant(visit func(ctx context.Context, queue Queue, namespace string)) source.Source {
	return source.Func(func(ctx context.Context, queue Queue) error {
		go func() {
			for ctx.Err() == nil {
				rest := 10 * time.Minute
				tenants, err := b.Operator.ListTenants(ctx)
				if err != nil {
					log.FromContext(ctx).Error(err, "cannot list the tenants")
					rest = 2 * time.Second
				}
				for _, t := range tenants {
					if namespace, ok := strings.CutPrefix(t.Name, b.TenantPrefix); ok && namespace != "" && b.Serves(namespace) {
						visit(ctx, queue, namespace)
					}
				}
				Sleep(ctx, rest)
			}
		}()
		return nil
	})
}

// AddWhole is a visit for EachTenant.
func AddWhole(_ context.Context, queue Queue, namespace string) { queue.Add(Whole(namespace)) }

// Sleep reports false if ctx ended first.
func Sleep(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
		return false
	case <-time.After(d):
		return true
	}
}

// Find reads a resource from the cache. If that lacks it, the API server has the last word.
func Find(ctx context.Context, cache, live client.Reader, key client.ObjectKey, into client.Object) error {
	if err := cache.Get(ctx, key, into); !errors.IsNotFound(err) || key.Name == "" {
		return err
	}
	return live.Get(ctx, key, into)
}
