package httpapi

import (
	"context"
	"net/http"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/node/internal/tenancy/usage"
)

// InTenant is the parameter of the routes of one tenant.
type InTenant struct {
	Name string `path:"tenant"`
}

func (s *Server) tenantRoutes() {
	const all, one = "/v1/tenants", "/v1/tenants/{tenant}"
	register(s, route{pattern: "POST " + all, id: "create-tenant", scope: api.ScopeOperator, summary: "Create a tenant", status: http.StatusCreated},
		func(ctx context.Context, in *body[api.CreateTenantRequest]) (*body[api.Tenant], error) {
			t, err := s.Tenants.Create(in.Body)
			return answer(t, s.logChange(ctx, err, "tenant created", "tenant", t.Name))
		})
	register(s, route{pattern: "GET " + all, id: "list-tenants", scope: api.ScopeReadOnly, summary: "List tenants; only an operator sees more than one"},
		func(ctx context.Context, _ *nothing) (*body[api.TenantList], error) {
			list := slices.DeleteFunc(s.Tenants.List(), func(t api.Tenant) bool { return !seesTenant(ctx, t.Name) })
			return answer(api.TenantList{Tenants: list}, nil)
		})
	register(s, route{pattern: "GET " + one, id: "get-tenant", scope: api.ScopeReadOnly, summary: "Describe a tenant, its quota and what it holds"},
		func(ctx context.Context, in *InTenant) (*body[api.Tenant], error) {
			if !seesTenant(ctx, in.Name) {
				return nil, tenancy.NotFound(in.Name)
			}
			s.Tenants.Await(ctx, in.Name)
			return answer(s.Tenants.Get(in.Name))
		})
	register(s, route{pattern: "PATCH " + one, id: "update-tenant", scope: api.ScopeOperator, summary: "Suspend or reinstate a tenant, or replace its quota or defaults"},
		func(ctx context.Context, in *struct {
			InTenant
			Body api.UpdateTenantRequest
		}) (*body[api.Tenant], error) {
			t, err := s.Tenants.Update(in.Name, in.Body)
			return answer(t, s.logChange(ctx, err, "tenant updated", "tenant", t.Name, "state", t.State, "quota", t.Quota, "retention_seconds", t.RetentionSeconds, "sleep_after_seconds", t.SleepAfterSeconds))
		})
	register(s, route{pattern: "DELETE " + one, id: "delete-tenant", scope: api.ScopeOperator, summary: "Begin to delete a tenant and all that it has", status: http.StatusAccepted},
		func(ctx context.Context, in *InTenant) (*body[api.Tenant], error) {
			t, err := s.Tenants.Delete(in.Name)
			return answer(t, s.logChange(ctx, err, "deleting a tenant", "tenant", t.Name))
		})
	register(s, route{pattern: "POST " + one + "/rewrap", id: "rewrap-tenant", scope: api.ScopeOperator, summary: "Wrap a tenant's data keys by the latest version of its key in a KMS"},
		func(ctx context.Context, in *InTenant) (*body[api.Rewrapped], error) {
			if _, err := s.Tenants.Get(in.Name); err != nil {
				return nil, err
			}
			return answer(s.Rewrap(ctx, in.Name))
		})
	s.keyRoutes()
	register(s, route{pattern: "GET /v1/usage", id: "get-usage", scope: api.ScopeReadOnly, summary: "Sum usage over a range of time"}, s.usage)
}

func seesTenant(ctx context.Context, name string) bool {
	return caller(ctx).Operator || name == tenant(ctx)
}

// logChange logs a change of who may do what, with the key that made it. It returns err.
func (s *Server) logChange(ctx context.Context, err error, change string, attributes ...any) error {
	if err == nil {
		s.Log.InfoContext(ctx, change, append(attributes, "by", caller(ctx).ID())...)
	}
	return err
}

func (s *Server) keyRoutes() {
	register(s, route{pattern: "POST /v1/keys", id: "create-key", scope: api.ScopeTenant, summary: "Make a key, which is shown only this once", status: http.StatusCreated},
		func(ctx context.Context, in *struct{ Body *api.CreateKeyRequest }) (*body[api.Key], error) {
			key, err := s.Tenants.CreateKey(caller(ctx), orZero(in.Body))
			return answer(key, s.logChange(ctx, err, "key created", "key", key.ID, "tenant", key.Tenant, "scope", key.Scope))
		})
	register(s, route{pattern: "GET /v1/keys", id: "list-keys", scope: api.ScopeTenant, summary: "List keys"},
		func(ctx context.Context, _ *nothing) (*body[api.KeyList], error) {
			list, err := s.Tenants.Keys(caller(ctx))
			return answer(api.KeyList{Keys: list}, err)
		})
	register(s, route{pattern: "DELETE /v1/keys/{key}", id: "revoke-key", scope: api.ScopeTenant, summary: "Revoke a key and end its open requests"},
		func(ctx context.Context, in *struct {
			ID string `path:"key" doc:"Its id."`
		}) (*nothing, error) {
			return nil, s.logChange(ctx, s.Tenants.RevokeKey(caller(ctx), in.ID), "key revoked", "key", in.ID)
		})
}

type getUsage struct {
	From    time.Time `query:"from" doc:"The default is the start of the month, in UTC, that the range ends in."`
	To      time.Time `query:"to" doc:"Not included. The default is now."`
	Sandbox string    `query:"sandbox" doc:"Only this sandbox, which may have been deleted."`
	By      string    `query:"by" enum:"tenant,sandbox" doc:"What gets a line. With sandbox, templates get theirs too."`
	Label   string    `query:"label" doc:"Give each value of this label a line."`
	All     bool      `query:"all" doc:"Every tenant, deleted ones too; for operators."`
}

func (s *Server) usage(ctx context.Context, in *getUsage) (*body[*api.Usage], error) {
	query := usage.Query{Tenant: tenant(ctx), UsageOptions: api.UsageOptions{
		From: in.From, To: in.To, Sandbox: in.Sandbox, BySandbox: in.By == "sandbox", ByLabel: in.Label, AllTenants: in.All,
	}}
	if !in.All {
		query.Since = s.Tenants.Record(query.Tenant).CreatedAt
	} else if !caller(ctx).Operator {
		return nil, api.Errorf(api.CodeForbidden, "only an operator can see every tenant's usage")
	}
	return answer(s.Usage.Sum(ctx, query))
}
