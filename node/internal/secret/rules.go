package secret

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"regexp"
	"slices"

	"golang.org/x/net/http/httpguts"

	"github.com/kilnvm/kiln/api"
)

const maxRuleValue = 2048

var reference = regexp.MustCompile(`\$\{(secret|token):([^}]*)\}`)

// checkRules returns the rules as a sandbox keeps them: nil if there are none.
func (s *Service) checkRules(ctx context.Context, tenant string, asked []api.HeaderRule) (rules []api.HeaderRule, _ error) {
	invalid := func(err error) error { return api.Errorf(api.CodeInvalidRequest, "header_rules: %v", err) }
	for _, r := range asked {
		hosts, err := cleanHosts([]string{r.Host})
		if err != nil {
			return nil, invalid(err)
		}
		rule := api.HeaderRule{Host: hosts[0], Headers: map[string]string{}}
		if slices.ContainsFunc(rules, func(other api.HeaderRule) bool { return other.Host == rule.Host }) {
			return nil, invalid(fmt.Errorf("%s has two rules; put its headers in one", rule.Host))
		}
		for name, value := range r.Headers {
			names, err := cleanHeaders([]string{name})
			if err != nil {
				return nil, invalid(err)
			}
			if _, twice := rule.Headers[names[0]]; twice || len(value) > maxRuleValue || !httpguts.ValidHeaderFieldValue(value) {
				return nil, invalid(fmt.Errorf("give %s once, with one line of up to %d bytes", names[0], maxRuleValue))
			}
			for _, match := range reference.FindAllStringSubmatch(value, -1) {
				if match[1] == "token" {
					continue
				}
				if err := checkName(match[2]); err != nil {
					return nil, invalid(err)
				}
				view, err := s.Get(ctx, tenant, match[2])
				if err != nil {
					return nil, err
				}
				if err := (&entry{Secret: view}).mayFill(rule.Host, names[0]); err != nil {
					return nil, invalid(err)
				}
			}
			rule.Headers[names[0]] = value
		}
		rules = append(rules, rule)
	}
	return rules, nil
}

// checkTokensOf refuses rules that name a token which the sandbox does not have.
func checkTokensOf(a api.Access) error {
	for _, rule := range a.HeaderRules {
		for _, value := range rule.Headers {
			for _, match := range reference.FindAllStringSubmatch(value, -1) {
				if _, found := tokenNamed(a, match[2]); match[1] == "token" && !found {
					return api.Errorf(api.CodeInvalidRequest, "header_rules: the rule for %s names the token %.80q, which is not among the sandbox's tokens", rule.Host, match[2])
				}
			}
		}
	}
	return nil
}

func tokenNamed(a api.Access, name string) (api.IdentityToken, bool) {
	if i := slices.IndexFunc(a.Tokens, func(t api.IdentityToken) bool { return t.Name == name }); i >= 0 {
		return a.Tokens[i], true
	}
	return api.IdentityToken{}, false
}

// mayFill holds a rule to a secret's own hosts and headers, if it has hosts.
func (e *entry) mayFill(host, header string) error {
	if len(e.Hosts) > 0 && (!e.goesTo(host) || !slices.Contains(e.Headers, header)) {
		return fmt.Errorf("the secret %s goes only to %v, in %v; to send it to %s in %s, set it again", e.Name, e.Hosts, e.Headers, host, header)
	}
	return nil
}

// headersFor returns those of the closest rule, or nil.
func headersFor(rules []api.HeaderRule, host string) map[string]string {
	var closest api.HeaderRule
	for _, r := range rules {
		if r.Host == host {
			return r.Headers
		}
		if covers(r.Host, host) && len(r.Host) > len(closest.Host) {
			closest = r
		}
	}
	return closest.Headers
}

// applyRule works out the headers that a rule sets. A secret may have changed since the
// rule was checked.
func (x *exchange) applyRule(r *http.Request) (failure error) {
	x.ruled = http.Header{}
	for header, value := range headersFor(x.access.HeaderRules, x.route.Host) {
		x.ruled.Set(header, reference.ReplaceAllStringFunc(value, func(text string) string {
			match := reference.FindStringSubmatch(text)
			filled, err := x.fill(r, header, match[1], match[2])
			failure = cmp.Or(failure, err)
			return filled
		}))
	}
	return failure
}

func (x *exchange) fill(r *http.Request, header, kind, name string) (string, error) {
	if token, _ := tokenNamed(x.access, name); kind == "token" {
		return x.use(r.Context(), x.Workload.Token(token))
	}
	e, err := x.secretNamed(r.Context(), name)
	if err != nil {
		return "", err
	}
	if err := e.mayFill(x.route.Host, header); err != nil {
		return "", refuse(http.StatusForbidden, "%v", err)
	}
	values, err := x.valuesOf(e, r)
	if err != nil {
		return "", err
	}
	for _, value := range values {
		x.hidden.Add(value)
	}
	return values[0], nil
}

// secretNamed finds a secret that the guest's settings name, and that it has no binding for.
func (x *exchange) secretNamed(ctx context.Context, name string) (*entry, error) {
	x.service.follow(x.Tenant)
	e := x.service.lookup(x.Tenant, name)
	// A sandbox that has just moved here may be the first to need the tenant's secrets.
	if e == nil && x.asked.CompareAndSwap(false, true) && x.service.sync(ctx, x.Tenant) == nil {
		e = x.service.lookup(x.Tenant, name)
	}
	if e == nil {
		return nil, refuse(http.StatusServiceUnavailable, "requests to %s need the secret %s, which is gone", x.route.Host, name)
	}
	return e, nil
}

// valuesOf returns a secret's latest values, if a request may have the first.
func (x *exchange) valuesOf(e *entry, r *http.Request) ([]string, error) {
	if err := x.permit(e, r); err != nil {
		return nil, err
	}
	l := x.service.resolve(r.Context(), x.Tenant, e)
	if l.err != nil {
		return nil, unavailable(e, l)
	}
	return l.values, nil
}
