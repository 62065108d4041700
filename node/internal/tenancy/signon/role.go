package signon

import (
	"errors"
	"fmt"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// A Role is what a token gets that has the group, if one is named, and all the claims.
type Role struct {
	Group  string
	Claims map[string]string
	Tenant string
	Scope  api.Scope
}

// Check refuses a role that is malformed, or that would let in anyone whom its provider knows.
func (r Role) Check() error {
	for claim, value := range r.Claims {
		switch {
		case slices.Contains([]string{"email", "preferred_username", "name"}, claim):
			return fmt.Errorf("people can often choose their own %s; match a group, or the claim sub", claim)
		case strings.Trim(value, "*") == "" || strings.Contains(strings.TrimSuffix(value, "*"), "*"):
			return fmt.Errorf("the claim %s needs a value, which may end in *", claim)
		}
	}
	switch {
	case r.Group == "" && len(r.Claims) == 0:
		return errors.New("set group or claims, or anyone with an account at the provider would get the role")
	case !slices.Contains([]api.Scope{api.ScopeReadOnly, api.ScopeTenant, api.ScopeOperator}, r.Scope):
		return errors.New("scope is read-only, tenant or operator")
	case r.Scope == api.ScopeOperator && r.Tenant != api.DefaultTenant:
		return errors.New("an operator reaches every tenant, so leave tenant out")
	case r.Tenant == "":
		return errors.New("set tenant")
	}
	return tenancy.CheckName(r.Tenant)
}

// A proof is a token that has been verified.
type proof struct {
	provider  *Provider
	principal api.Principal
	claims    map[string]any
}

// role returns the first that matches, within a tenant if one is named.
func (p *proof) role(tenant string, operators bool) (Role, error) {
	for _, r := range p.provider.Roles {
		if (tenant == "" || tenant == r.Tenant) && (operators || r.Scope != api.ScopeOperator) && p.matches(r) {
			return r, nil
		}
	}
	where := "here"
	if tenant != "" {
		where = fmt.Sprintf("in the tenant %q", tenant)
	}
	groups := p.values(p.provider.GroupsClaim)
	return Role{}, api.Errorf(api.CodeForbidden, "the subject %.200q, whose token has the groups %.80q, has no role %s; the operator adds one under [sign_on.%s]",
		p.principal.Subject, groups[:min(len(groups), 10)], where, p.provider.Name)
}

func (p *proof) matches(r Role) bool {
	for claim, pattern := range r.Claims {
		start, isPrefix := strings.CutSuffix(pattern, "*")
		if !slices.ContainsFunc(p.values(claim), func(value string) bool { return value == pattern || isPrefix && strings.HasPrefix(value, start) }) {
			return false
		}
	}
	return r.Group == "" || slices.Contains(p.values(p.provider.GroupsClaim), r.Group)
}

// values reads a claim that is a text, true or false, or a list of texts.
func (p *proof) values(claim string) (values []string) {
	list, isList := p.claims[claim].([]any)
	if !isList {
		list = []any{p.claims[claim]}
	}
	for _, value := range list {
		switch value.(type) {
		case string, bool:
			values = append(values, fmt.Sprint(value))
		}
	}
	return values
}
