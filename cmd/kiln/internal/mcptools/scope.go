package mcptools

import (
	"cmp"
	"context"
	"fmt"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
)

const creatorLabel, creator, groupLabel = "created-by", "mcp", "mcp-group"

func (t tools) labels() map[string]string {
	labels := map[string]string{creatorLabel: creator}
	if t.Group != "" {
		labels[groupLabel] = t.Group
	}
	return labels
}

// A scope is the sandboxes that a server could have made itself. It goes by what a sandbox
// may do at present, so one that has been given more leaves it.
type scope struct {
	group   string
	egress  *api.EgressPolicy
	volumes []api.Mount
	// Each sandbox has the required secrets, and may have those of the server's template.
	required, optional []api.SecretBinding
}

func (t tools) scope(ctx context.Context) (scope, error) {
	s := scope{group: t.Group, egress: t.Egress, volumes: t.Volumes}
	for _, b := range t.Secrets {
		b.Env = cmp.Or(b.Env, strings.ReplaceAll(b.Secret, "-", "_"))
		s.required = append(s.required, b)
	}
	template, err := t.node.GetTemplate(ctx, cmp.Or(t.Template, api.DefaultTemplate))
	if err == nil {
		s.egress, s.optional = cmp.Or(s.egress, template.SandboxEgress), template.Secrets
	} else if api.CodeOf(err) != api.CodeTemplateNotFound {
		return s, err
	}
	return s, nil
}

func (s scope) has(sandbox *api.Sandbox) bool {
	return sandbox.Labels[creatorLabel] == creator && sandbox.Labels[groupLabel] == s.group &&
		samePolicy(sandbox.Egress, s.egress) && len(sandbox.HeaderRules) == 0 && s.hasVolumesOf(sandbox) &&
		within(s.required, sandbox.Secrets) && within(sandbox.Secrets, slices.Concat(s.required, s.optional))
}

// checkTemplate refuses a template whose sandboxes would be outside the scope.
func (s scope) checkTemplate(t *api.Template) error {
	if !within(t.Secrets, slices.Concat(s.required, s.optional)) {
		return fmt.Errorf("the template %s has secrets that this server was not given; use another, or have the server started with --template %[1]s", t.Name)
	}
	if s.egress == nil && !samePolicy(t.SandboxEgress, nil) {
		return fmt.Errorf("the template %s has an egress policy that this server was not given; use another, or have the server started with --template %[1]s", t.Name)
	}
	return nil
}

func within(some, all []api.SecretBinding) bool {
	return !slices.ContainsFunc(some, func(b api.SecretBinding) bool { return !slices.Contains(all, b) })
}

// samePolicy fills in the defaults, and ignores the order of rules.
func samePolicy(a, b *api.EgressPolicy) bool {
	canonical := func(p *api.EgressPolicy) string {
		p = cmp.Or(p, &api.EgressPolicy{})
		implied := api.EgressOpen
		if p.Allow != nil {
			implied = api.EgressAllowlist
		}
		return fmt.Sprintf("%s %q %q %t", cmp.Or(p.Mode, implied), slices.Sorted(slices.Values(p.Allow)), slices.Sorted(slices.Values(p.Deny)), p.Strict)
	}
	return canonical(a) == canonical(b)
}

// confined lets a tool act only within the scope. It refuses a sandbox outside it, and one
// that does not exist, alike.
func confined[I interface{ sandboxID() string }, O any](t tools, do func(context.Context, I) (O, error)) func(context.Context, I) (O, error) {
	return func(ctx context.Context, in I) (none O, _ error) {
		s, err := t.scope(ctx)
		if err != nil {
			return none, err
		}
		sandbox, err := t.node.GetSandbox(ctx, in.sandboxID())
		if api.CodeOf(err) == api.CodeSandboxNotFound || err == nil && !s.has(sandbox) {
			return none, fmt.Errorf("this server has no sandbox %.80q; list_sandboxes shows those that it has", in.sandboxID())
		} else if err != nil {
			return none, err
		}
		return do(ctx, in)
	}
}
