// Package backend is the controller's hold on Kiln: which tenant a namespace is, and how what this
// cluster has made there is told from all else. It also has what the controllers share.
package backend

import (
	"context"
	"slices"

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
