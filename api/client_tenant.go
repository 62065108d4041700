package api

import (
	"context"
	"net/http"
	"strings"
	"time"
)

// AsTenant returns a client whose calls act as a tenant. Only an operator's key may
// name another than its own.
func (c *Client) AsTenant(name string) *Client {
	copied := *c
	copied.tenant = strings.TrimSpace(name)
	return &copied
}

// WithKey returns a client that sends another key, over the same connections.
func (c *Client) WithKey(key string) *Client {
	copied := *c
	copied.key = strings.TrimSpace(key)
	return &copied
}

// CreateTenant makes a tenant.
func (c *Client) CreateTenant(ctx context.Context, r CreateTenantRequest) (*Tenant, error) {
	return call[Tenant](ctx, c, request{method: http.MethodPost, path: []string{"tenants"}, value: r})
}

// ListTenants returns every tenant to an operator, and to any other key its own.
func (c *Client) ListTenants(ctx context.Context) ([]Tenant, error) {
	list, err := callValue[TenantList](ctx, c, request{method: http.MethodGet, path: []string{"tenants"}})
	return list.Tenants, err
}

// GetTenant describes a tenant.
func (c *Client) GetTenant(ctx context.Context, name string) (*Tenant, error) {
	return call[Tenant](ctx, c, request{method: http.MethodGet, path: []string{"tenants", name}})
}

// UpdateTenant suspends or reinstates a tenant, or replaces its quota.
func (c *Client) UpdateTenant(ctx context.Context, name string, r UpdateTenantRequest) (*Tenant, error) {
	return call[Tenant](ctx, c, request{method: http.MethodPatch, path: []string{"tenants", name}, value: r})
}

// DeleteTenant revokes a tenant's keys and begins to remove all that it has. That
// is done when GetTenant no longer finds it.
func (c *Client) DeleteTenant(ctx context.Context, name string) error {
	return c.do(ctx, request{method: http.MethodDelete, path: []string{"tenants", name}})
}

// RewrapTenant wraps all of a tenant's data keys by the latest version of its key in a KMS,
// which nodes also do unasked within a minute of a rotation.
func (c *Client) RewrapTenant(ctx context.Context, name string) (*Rewrapped, error) {
	return call[Rewrapped](ctx, c, request{method: http.MethodPost, path: []string{"tenants", name, "rewrap"}})
}

// CreateKey makes a key. Its Secret cannot be had again.
func (c *Client) CreateKey(ctx context.Context, r CreateKeyRequest) (*Key, error) {
	return call[Key](ctx, c, request{method: http.MethodPost, path: []string{"keys"}, value: r})
}

// ListKeys returns the tenant's keys, oldest first.
func (c *Client) ListKeys(ctx context.Context) ([]Key, error) {
	list, err := callValue[KeyList](ctx, c, request{method: http.MethodGet, path: []string{"keys"}})
	return list.Keys, err
}

// RevokeKey deletes a key by its id, and ends the requests that it has open.
func (c *Client) RevokeKey(ctx context.Context, id string) error {
	return c.do(ctx, request{method: http.MethodDelete, path: []string{"keys", id}})
}

// Usage sums what was used.
func (c *Client) Usage(ctx context.Context, o UsageOptions) (*Usage, error) {
	query := queryOf(map[string]string{"sandbox": o.Sandbox, "label": o.ByLabel}, map[string]time.Time{"from": o.From.UTC(), "to": o.To.UTC()})
	if o.BySandbox {
		query.Set("by", "sandbox")
	}
	if o.AllTenants {
		query.Set("all", "true")
	}
	return call[Usage](ctx, c, request{method: http.MethodGet, path: []string{"usage"}, query: query})
}
