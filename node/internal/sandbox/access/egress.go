package access

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
	"github.com/kilnvm/kiln/node/internal/state"
)

// chooseEgress checks the policy that was asked for, if any, and puts it in record.
func (c *Control) chooseEgress(record *state.Sandbox, asked *api.EgressPolicy) error {
	if asked == nil {
		return nil
	}
	if err := c.Egress.Validate(asked); err != nil {
		return err
	}
	chosen := *asked
	chosen.Mode = policy.ModeOf(asked)
	// Whoever adds only a deny rule does not mean to open the sandbox.
	if was := policy.ModeOf(record.Egress); asked.Mode == "" && chosen.Mode == api.EgressOpen && was != api.EgressOpen {
		return api.Errorf(api.CodeInvalidRequest, "egress: a new policy replaces the whole of the old one, whose mode is %s; repeat its allow rules, or state a mode", was)
	}
	plain := chosen.Mode == api.EgressClosed || chosen.Mode == api.EgressOpen && len(chosen.Deny) == 0 && !chosen.Strict
	if !plain && !c.HasEgress {
		return api.Errorf(api.CodeInvalidRequest, "egress: %s; leave the policy out, or make it closed", noEgress)
	}
	record.Egress = &chosen
	return nil
}

func (c *Control) chooseProxy(ctx context.Context, record *state.Sandbox, asked *api.Proxy) error {
	switch {
	case asked == nil:
		return nil
	case *asked == api.Proxy{}:
		record.Proxy = nil
		return nil
	case !c.HasEgress:
		return api.Errorf(api.CodeInvalidRequest, "proxy: %s; leave it out", noEgress)
	}
	record.Proxy = asked
	return c.Egress.CheckProxy(ctx, record.Tenant, *asked)
}

const noEgress = "this node cannot make network namespaces, so its sandboxes reach nothing (`kiln doctor` says why)"

// CheckEgress asks a policy about a destination. Nil is the default one.
func (c *Control) CheckEgress(ctx context.Context, tenant string, p *api.EgressPolicy, destination string) (api.EgressVerdict, error) {
	if !c.HasEgress {
		return api.EgressVerdict{Reason: noEgress}, nil
	}
	return c.Egress.Check(ctx, tenant, p, destination)
}
