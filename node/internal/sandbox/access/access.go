// Package access checks and applies the settings that stand between a sandbox and the world:
// its egress policy, ports, limits, secrets, header rules and identity.
package access

import (
	"cmp"
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/identity"
	"github.com/kilnvm/kiln/node/internal/network/egress"
	"github.com/kilnvm/kiln/node/internal/secret"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// Control is safe for concurrent use.
type Control struct {
	Egress  *egress.Service
	Secrets *secret.Service
	Tenants *tenancy.Registry
	// Issuer may be nil.
	Issuer *identity.Issuer
	// Limits are those of a sandbox that asks for none, and the most that one may ask for.
	Limits api.Limits
	// HasEgress is false on a node that cannot make network namespaces.
	HasEgress bool
	// HoldNewFormats, if set, says why nothing may be stored that an earlier release would misread.
	HoldNewFormats func() error
}

// Choose checks the settings that were asked for, and puts them in record. Those that are
// left out stay as they are.
func (c *Control) Choose(ctx context.Context, record *state.Sandbox, asked api.Access) error {
	return cmp.Or(c.chooseEgress(record, asked.Egress), chooseIngress(record, asked.Ingress), c.chooseLimits(record, asked.Limits),
		c.chooseCredentials(ctx, record, asked), c.chooseProxy(ctx, record, asked.Proxy), c.checkFormat(asked))
}

// checkFormat refuses the settings that a node of release 1 would drop, if it took the sandbox.
func (c *Control) checkFormat(asked api.Access) error {
	isNew := asked.Proxy != nil && asked.Proxy.Address != "" || asked.Ingress != nil && len(asked.Ingress.HTTPSPorts) > 0 || usesLogins(asked)
	if c.HoldNewFormats == nil || !isNew {
		return nil
	}
	if err := c.HoldNewFormats(); err != nil {
		return api.Errorf(api.CodeInvalidRequest, "a proxy, ports with TLS, tokens and logins: %v", err)
	}
	return nil
}

// BindSecrets adds the bindings that were asked for to those that record inherits, and gives it the
// variables of those and of its logins.
func (c *Control) BindSecrets(ctx context.Context, record *state.Sandbox, asked []api.SecretBinding) (err error) {
	if record.Secrets, err = c.Secrets.Bind(ctx, record.Tenant, record.Secrets, asked); err != nil {
		return err
	}
	record.Identity.Env = secret.WithPlaceholders(record.Identity.Env, record.Secrets)
	secret.AddLogins(record.Identity.Env, record.Access)
	return nil
}

// TrustCA makes the guest that is about to start trust its tenant's CA.
func (c *Control) TrustCA(ctx context.Context, record *state.Sandbox) (err error) {
	record.Identity.CA, err = c.Secrets.Prepare(ctx, record.Tenant, record.Secrets)
	return err
}

// A Guest is a sandbox whose VM is being started or adopted.
type Guest struct {
	// Record is the one that the VM starts with, and Current returns the latest.
	Record  *state.Sandbox
	Current func() *state.Sandbox
	// Fence, if set, must return nil for any traffic to pass.
	Fence func() error
}

// Connect opens a slot's way out.
func (c *Control) Connect(g Guest, slot *vmm.Slot) error {
	r := g.Record
	return c.Egress.Attach(slot, egress.Guest{
		Tenant: r.Tenant, ID: r.ID, Policy: r.Egress, Proxy: r.Proxy, Limits: c.LimitsOf(r), Fence: g.Fence, Names: r.Names,
		Interceptor: c.Secrets.Interceptor(secret.Guest{
			Tenant: r.Tenant, Bindings: r.Secrets, Access: func() api.Access { return g.Current().Access }, Workload: c.workloadOf(g),
		}),
	})
}

// Update makes a changed record hold for a running sandbox.
func (c *Control) Update(ctx context.Context, record *state.Sandbox, vm *microvm.VM) error {
	c.Egress.SetProxy(vm.Slot, record.Proxy)
	return cmp.Or(c.Egress.Update(vm.Slot, record.Egress, c.LimitsOf(record)), c.ApplyLimits(ctx, record, vm))
}
