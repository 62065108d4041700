package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"strconv"
	"strings"
)

// The protocols of a Destination.
const (
	TCP = "tcp"
	UDP = "udp"
)

// A Destination is where a guest wants to go.
type Destination struct {
	Protocol string
	// Name is set only if the node itself resolves it. Addr is then one of its
	// addresses, or not yet known.
	Name string
	Addr netip.Addr
	Port uint16
	// GuestName is what the guest calls Addr. It can get a destination refused, and
	// never admitted.
	GuestName string
}

func (d Destination) String() string {
	if d.Name == "" {
		return netip.AddrPortFrom(d.Addr, d.Port).String()
	}
	return fmt.Sprintf("%s:%d", d.Name, d.Port)
}

// ParseDestination reads [udp://]HOST[:PORT]. The default port is 443.
func ParseDestination(text string) (Destination, error) {
	r, err := parseRule(text)
	if err == nil && r.everyPort() {
		r.low, r.high = 443, 443
	}
	if err == nil && (r.low != r.high || r.wildcard || r.name == "" && !r.prefix.IsSingleIP()) {
		err = errors.New("name one host and one port, like example.com:443 or udp://8.8.8.8:53")
	}
	if err != nil {
		return Destination{}, fmt.Errorf("%.300q is not a destination: %w", text, err)
	}
	return Destination{Protocol: cmp.Or(r.protocol, TCP), Name: r.name, Addr: r.prefix.Addr(), Port: r.low}, nil
}

// A rule has a name, a prefix, or neither if it is for any host.
type rule struct {
	text      string
	protocol  string // empty if not stated
	name      string
	wildcard  bool // for the names below name, and not for name itself
	prefix    netip.Prefix
	low, high uint16
}

func parseRules(list string, texts []string) ([]rule, error) {
	rules := make([]rule, len(texts))
	for i, text := range texts {
		var err error
		if rules[i], err = parseRule(text); err != nil {
			return nil, fmt.Errorf("%s: %.300q is not a rule: %w", list, text, err)
		}
	}
	return rules, nil
}

func parseRule(text string) (r rule, err error) {
	r = rule{text: strings.TrimSpace(text), low: 1, high: 65535}
	host := r.text
	if scheme, rest, ok := strings.Cut(host, "://"); ok {
		if r.protocol, host = strings.ToLower(scheme), rest; r.protocol != TCP && r.protocol != UDP {
			return r, errors.New("write a host and perhaps a port, like example.com:443, not a URL")
		}
	}
	if colon := strings.LastIndex(host, ":"); colon >= 0 && (strings.Count(host, ":") == 1 || strings.HasSuffix(host[:colon], "]")) {
		if r.low, r.high, err = parsePorts(host[colon+1:]); err != nil {
			return r, err
		}
		host = host[:colon]
	}
	if strings.HasPrefix(host, "[") && strings.HasSuffix(host, "]") {
		host = host[1 : len(host)-1]
	}
	if host == "*" {
		return r, nil
	}
	if addr, err := netip.ParseAddr(host); err == nil {
		host = netip.PrefixFrom(addr.WithZone(""), addr.BitLen()).String()
	}
	if prefix, err := netip.ParsePrefix(host); err == nil {
		if prefix = prefix.Masked(); prefix.Addr().Is4In6() {
			prefix = netip.PrefixFrom(prefix.Addr().Unmap(), prefix.Bits()-96)
		}
		r.prefix = prefix
		return r, nil
	}
	host, r.wildcard = strings.CutPrefix(host, "*.")
	if r.name = CleanName(host); r.name == "" {
		return r, errors.New("write a domain in ASCII (example.com), a wildcard (*.example.com), an address in its usual form (8.8.8.8), a range (8.8.8.0/24) or *")
	}
	return r, nil
}

func parsePorts(text string) (low, high uint16, err error) {
	first, last, ranged := strings.Cut(text, "-")
	if !ranged {
		last = first
	}
	a, errA := strconv.ParseUint(first, 10, 16)
	b, errB := strconv.ParseUint(last, 10, 16)
	if errA != nil || errB != nil || a == 0 || a > b {
		return 0, 0, errors.New("write a port from 1 to 65535, or a range like 8000-8100")
	}
	return uint16(a), uint16(b), nil
}

var (
	domain = regexp.MustCompile(`^([A-Za-z0-9_-]{1,63}\.)*[A-Za-z0-9_-]{1,63}$`)
	// Resolvers read 2130706433, 0x7f.1 and 0177.0.0.1 as addresses.
	endsInNumber = regexp.MustCompile(`(?i)(^|\.)([0-9]+|0x[0-9a-f]*)$`)
)

// CleanName returns a domain in lower case with no final dot, or "" if it is none.
func CleanName(name string) string {
	name = strings.TrimSuffix(name, ".")
	if len(name) > 253 || !domain.MatchString(name) || endsInNumber.MatchString(name) {
		return ""
	}
	return strings.ToLower(name)
}

func (r rule) anyHost() bool { return r.name == "" && !r.prefix.IsValid() }

func (r rule) everyPort() bool { return r.low == 1 && r.high == 65535 }

func (r rule) hasName(name string) bool {
	if r.wildcard {
		return strings.HasSuffix(name, "."+r.name)
	}
	return r.name != "" && r.name == name
}

// hasAddr also sees an IPv4 address behind a NAT64 gateway.
func (r rule) hasAddr(addr netip.Addr) bool {
	return r.prefix.Contains(addr) || r.prefix.Contains(translated(addr))
}

func (r rule) hasService(d Destination) bool {
	return (r.protocol == "" || r.protocol == d.Protocol) && r.low <= d.Port && d.Port <= r.high
}
