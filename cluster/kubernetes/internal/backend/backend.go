// Package backend is the controller's hold on Kiln: which tenant a namespace is, and how what this
// cluster has made there is told from all else.
package backend

import (
	"context"
	"slices"
	"strings"
	"time"

	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/util/workqueue"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/controller"
	"sigs.k8s.io/controller-runtime/pkg/handler"
	"sigs.k8s.io/controller-runtime/pkg/log"
	"sigs.k8s.io/controller-runtime/pkg/reconcile"
	"sigs.k8s.io/controller-runtime/pkg/source"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
)

// A Backend is one Kiln node or fleet, as one cluster uses it.
type Backend struct {
	// Operator has an operator's key.
	Operator *api.Client
	// Cluster tells this cluster from others that use the same tenants.
	Cluster      string
	TenantPrefix string
	// Namespaces are those that are served. None means all.
	Namespaces []string
	// Home is the namespace of the controller and its router.
	Home string
}

// Tenant returns the name of a namespace's tenant.
func (b *Backend) Tenant(namespace string) string { return b.TenantPrefix + namespace }

// For returns a client that acts as a namespace's tenant.
func (b *Backend) For(namespace string) *api.Client { return b.Operator.AsTenant(b.Tenant(namespace)) }

// Serves reports whether a namespace is this controller's.
func (b *Backend) Serves(namespace string) bool {
	return len(b.Namespaces) == 0 || slices.Contains(b.Namespaces, namespace)
}

// CreateTenant makes a namespace's tenant, unless it exists.
func (b *Backend) CreateTenant(ctx context.Context, namespace string) error {
	_, err := b.Operator.CreateTenant(ctx, api.CreateTenantRequest{Name: b.Tenant(namespace)})
	if api.CodeOf(err) == api.CodeInvalidRequest {
		return report.Invalid("the namespace cannot be a tenant; use a shorter name, or a shorter --tenant-prefix: %v", err)
	}
	return Ignore(err, api.CodeAlreadyExists)
}

// Ignore returns nil for an error with one of the codes.
func Ignore(err error, codes ...api.Code) error {
	if slices.Contains(codes, api.CodeOf(err)) {
		return nil
	}
	return err
}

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
