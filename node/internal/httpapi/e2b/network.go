package e2b

import (
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
)

// network is a create's options.
type network struct {
	outbound
	AllowPublicTraffic   *bool
	ExposeLocalhostPorts *bool
	MaskRequestHost      string
	HTTPSPorts           []int
}

// outbound is those that can be changed later.
type outbound struct {
	AllowOut, DenyOut, DNSServers []string
	EgressProxy                   struct {
		Address, Username, Password string
		TLS                         struct {
			Enabled            bool
			ServerName, CACert string
		}
	}
	Rules map[string][]struct {
		Transform struct{ Headers map[string]string }
	}
}

const (
	allTraffic = "0.0.0.0/0"
	portMark   = "${PORT}"
	maxRules   = 1024 // as in /v1
)

var (
	placeholder = regexp.MustCompile(`\$\{e2b\.secrets\.([^}]*)\}`)
	reference   = regexp.MustCompile(`\$\{secret:([^}]*)\}`) // the same in /v1
	// Likewise for identity tokens.
	tokenPlaceholder = regexp.MustCompile(`\$\{e2b\.identity\.tokens\.([^}]*)\}`)
	tokenReference   = regexp.MustCompile(`\$\{token:([^}]*)\}`)
)

func (n network) ingress() (*api.Ingress, error) {
	if isFalse(n.ExposeLocalhostPorts) {
		return nil, unsupported("a way to hide ports on the sandbox's loopback", "set allowPublicTraffic to false")
	}
	return &api.Ingress{Public: !isFalse(n.AllowPublicTraffic), Host: strings.ReplaceAll(n.MaskRequestHost, portMark, api.PortMark), HTTPSPorts: n.HTTPSPorts}, nil
}

// proxy returns one that replaces the sandbox's, if only by none.
func (o outbound) proxy() *api.Proxy {
	p := o.EgressProxy
	return &api.Proxy{Address: p.Address, Username: p.Username, Password: p.Password, TLS: p.TLS.Enabled, ServerName: p.TLS.ServerName, CA: p.TLS.CACert}
}

// translate returns values that replace all that the sandbox has.
func (o outbound) translate(internet *bool) (*api.EgressPolicy, []api.HeaderRule, error) {
	rules := []api.HeaderRule{}
	for _, host := range slices.Sorted(maps.Keys(o.Rules)) {
		headers := map[string]string{}
		for _, rule := range o.Rules[host] {
			for name, value := range rule.Transform.Headers {
				headers[name] = placeholder.ReplaceAllString(tokenPlaceholder.ReplaceAllString(value, "$${token:$1}"), "$${secret:$1}")
			}
		}
		if len(headers) > 0 {
			rules = append(rules, api.HeaderRule{Host: host, Headers: headers})
		}
	}
	policy, err := o.policy(isFalse(internet))
	return policy, rules, err
}

// policy turns lists in which allow beats deny into one in which deny beats allow.
func (o outbound) policy(offline bool) (*api.EgressPolicy, error) {
	if len(o.AllowOut) > maxRules || len(o.DenyOut) > maxRules {
		return nil, invalid("allowOut and denyOut have at most %d entries each", maxRules)
	}
	var denied []netip.Prefix
	for _, entry := range o.DenyOut {
		prefix, ok := parseRange(entry)
		if !ok {
			return nil, invalid("denyOut: %.80q is not an address or a range; to admit only some domains, deny %s and list them in allowOut", entry, allTraffic)
		}
		offline, denied = offline || prefix.String() == allTraffic, append(denied, prefix)
	}
	if offline && len(o.AllowOut) == 0 {
		return &api.EgressPolicy{Mode: api.EgressClosed}, nil
	}
	if offline {
		allowed := toRules(o.AllowOut)
		if slices.ContainsFunc(o.AllowOut, isDomain) {
			allowed = append(allowed, o.DNSServers...)
		}
		if slices.Contains(allowed, allTraffic) {
			allowed = append(allowed, "*") // a range alone lets no name be looked up
		}
		if len(allowed) > maxRules {
			return nil, invalid("allowOut makes more than %d rules, at two for each domain; use wildcards, or write domains as NAME:443", maxRules)
		}
		return &api.EgressPolicy{Mode: api.EgressAllowlist, Allow: allowed}, nil
	}
	for _, entry := range o.AllowOut {
		allowed, ok := parseRange(entry)
		if !ok {
			return nil, invalid("allowOut has the domain %.80q, which confines nothing unless denyOut has %s", entry, allTraffic)
		}
		var rest []netip.Prefix
		for _, prefix := range denied {
			rest = append(rest, subtract(prefix, allowed)...)
		}
		if denied = rest; len(denied) > maxRules {
			return nil, invalid("what allowOut leaves of denyOut is more than %d ranges; deny %s, and allow what is needed", maxRules, allTraffic)
		}
	}
	policy := &api.EgressPolicy{Mode: api.EgressOpen}
	for _, prefix := range denied {
		policy.Deny = append(policy.Deny, strings.TrimSuffix(prefix.String(), "/32"))
	}
	return policy, nil
}

// toRules opens each domain on the two ports where E2B matches domains. An entry with a
// colon is an address, or already a rule of Kiln's.
func toRules(allowOut []string) (rules []string) {
	for _, entry := range allowOut {
		if entry = strings.TrimSpace(entry); isDomain(entry) && !strings.Contains(entry, ":") {
			rules = append(rules, entry+":80", entry+":443")
		} else {
			rules = append(rules, entry)
		}
	}
	return rules
}

// fromRules undoes toRules.
func fromRules(rules []string) []string {
	allowOut := []string{}
	for i := 0; i < len(rules); i++ {
		entry := rules[i]
		if host, ok := strings.CutSuffix(entry, ":80"); ok && slices.Equal(toRules([]string{host}), rules[i:min(i+2, len(rules))]) {
			entry, i = host, i+1
		}
		allowOut = append(allowOut, entry)
	}
	return allowOut
}

func parseRange(text string) (netip.Prefix, bool) {
	if address, err := netip.ParseAddr(text); err == nil {
		return netip.PrefixFrom(address, address.BitLen()), true
	}
	prefix, err := netip.ParsePrefix(text)
	return prefix.Masked(), err == nil
}

func isDomain(entry string) bool {
	_, isRange := parseRange(entry)
	return !isRange
}

// subtract returns the ranges that make up whole without part.
func subtract(whole, part netip.Prefix) (rest []netip.Prefix) {
	if !whole.Overlaps(part) {
		return []netip.Prefix{whole}
	}
	for bit := whole.Bits(); bit < part.Bits(); bit++ {
		bytes := part.Addr().AsSlice()
		bytes[bit/8] ^= 0x80 >> (bit % 8)
		sibling, _ := netip.AddrFromSlice(bytes)
		rest = append(rest, netip.PrefixFrom(sibling, bit+1).Masked())
	}
	return rest
}

type networkUpdate struct {
	outbound
	AllowInternetAccess *bool `json:"allow_internet_access"`
}

func updateNetwork(c *call, asked networkUpdate) (_ any, err error) {
	request := api.UpdateRequest{Access: api.Access{Proxy: asked.proxy()}}
	if request.Egress, request.HeaderRules, err = asked.translate(asked.AllowInternetAccess); err == nil {
		_, err = c.v1.UpdateSandbox(c.ctx, c.id(), request)
	}
	return nil, err
}

func showNetwork(a api.Access) object {
	shown := object{"allowPublicTraffic": a.Ingress != nil && a.Ingress.Public}
	if a.Ingress != nil && a.Ingress.Host != "" {
		shown["maskRequestHost"] = strings.ReplaceAll(a.Ingress.Host, api.PortMark, portMark)
	}
	if a.Ingress != nil && len(a.Ingress.HTTPSPorts) > 0 {
		shown["httpsPorts"] = a.Ingress.HTTPSPorts
	}
	if p := a.Proxy; p != nil {
		proxy := object{"address": p.Address, "username": p.Username}
		if shown["egressProxy"] = proxy; p.TLS {
			proxy["tls"] = object{"enabled": true, "serverName": p.ServerName}
		}
	}
	switch p := a.Egress; {
	case p == nil:
	case p.Mode != api.EgressOpen:
		shown["allowOut"], shown["denyOut"] = fromRules(p.Allow), []string{allTraffic}
	case len(p.Deny) > 0:
		shown["denyOut"] = p.Deny
	}
	rules := object{}
	for _, rule := range a.HeaderRules {
		headers := object{}
		for name, value := range rule.Headers {
			headers[name] = reference.ReplaceAllString(tokenReference.ReplaceAllString(value, "$${e2b.identity.tokens.$1}"), "$${e2b.secrets.$1}")
		}
		rules[rule.Host], shown["rules"] = []object{{"transform": object{"headers": headers}}}, rules
	}
	return shown
}
