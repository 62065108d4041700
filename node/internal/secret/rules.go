package secret

import (
	"context"
	"fmt"
	"net/http"
	"regexp"
	"slices"

	"golang.org/x/net/http/httpguts"

	"github.com/kilnvm/kiln/api"
)

const maxRuleValue = 2048

var reference = regexp.MustCompile(`\$\{secret:([^}]*)\}`)

// CheckRules returns the rules as a sandbox keeps them: nil if there are none.
func (s *Service) CheckRules(ctx context.Context, tenant string, asked []api.HeaderRule) (rules []api.HeaderRule, _ error) {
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
				if err := checkName(match[1]); err != nil {
					return nil, invalid(err)
				}
				view, err := s.Get(ctx, tenant, match[1])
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
func (x *exchange) applyRule(ctx context.Context) (failure error) {
	x.ruled = http.Header{}
	for header, value := range headersFor(x.rules(), x.route.Host) {
		x.ruled.Set(header, reference.ReplaceAllStringFunc(value, func(text string) string {
			filled, err := x.fill(ctx, header, reference.FindStringSubmatch(text)[1])
			if err != nil {
				failure = err
			}
			return filled
		}))
	}
	return failure
}

func (x *exchange) fill(ctx context.Context, header, name string) (string, error) {
	x.service.follow(x.tenant)
	e := x.service.lookup(x.tenant, name)
	// A sandbox that has just moved here may be the first to need the tenant's secrets.
	if e == nil && x.asked.CompareAndSwap(false, true) && x.service.sync(ctx, x.tenant) == nil {
		e = x.service.lookup(x.tenant, name)
	}
	if e == nil {
		return "", refuse(http.StatusServiceUnavailable, "a header rule for %s needs the secret %s, which is gone", x.route.Host, name)
	}
	if err := e.mayFill(x.route.Host, header); err != nil {
		return "", refuse(http.StatusForbidden, "%v", err)
	}
	l := x.service.resolve(ctx, x.tenant, e)
	if l.err != nil {
		return "", unavailable(e, l)
	}
	for _, value := range l.values {
		x.hidden.Add(value)
	}
	return l.values[0], nil
}
