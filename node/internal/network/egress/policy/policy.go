// Package policy decides where a guest may go. It dials nothing.
//
// A destination must pass three tests: the sandbox's own rules, the operator's, and
// the ranges that are closed unless the operator opens them.
package policy

import (
	"cmp"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/kilnvm/kiln/api"
)

// CeilingConfig is the operator's bound on every policy.
type CeilingConfig struct {
	Allow       []string // nil means all
	Deny        []string
	Open        []string // addresses within the closed ranges
	ClosedPorts []uint16 // nil means port 25
}

// A Ceiling makes policies that stay below it.
type Ceiling struct {
	layer
	open        []rule
	closedPorts []uint16
	isOwn       func(netip.Addr) (bool, error)
}

// NewCeiling checks the operator's rules.
func NewCeiling(config CeilingConfig) (*Ceiling, error) {
	c := &Ceiling{closedPorts: config.ClosedPorts, isOwn: routesToSelf}
	if c.closedPorts == nil {
		c.closedPorts = []uint16{25}
	}
	var err, openErr error
	c.layer, err = newLayer("the operator's ceiling", config.Allow != nil, config.Allow, config.Deny)
	c.open, openErr = parseRules("open", config.Open)
	for _, r := range c.open {
		if !r.prefix.IsValid() {
			return nil, fmt.Errorf("open: %q is not an address or a range; write one like 10.1.0.0/16 or 10.1.2.3:443", r.text)
		}
		if _, inside := rangeOf(r.prefix); !inside && !r.prefix.IsSingleIP() {
			return nil, fmt.Errorf("open: %q lies within no closed range, and so opens nothing; name each range by itself, like 10.0.0.0/8", r.text)
		}
	}
	return c, cmp.Or(err, openErr)
}

// A Policy is one sandbox's. It never changes.
type Policy struct {
	// Strict asks for TLS to be ended at the node.
	Strict bool

	own     layer
	ceiling *Ceiling
}

// ModeOf returns the mode that a policy states or implies.
func ModeOf(p *api.EgressPolicy) api.EgressMode {
	switch {
	case p != nil && p.Mode != "":
		return p.Mode
	case p != nil && p.Allow != nil:
		return api.EgressAllowlist
	default:
		return api.EgressOpen
	}
}

// Compile reads a sandbox's policy. Nil means the default.
func (c *Ceiling) Compile(asked *api.EgressPolicy) (*Policy, error) {
	asked = cmp.Or(asked, &api.EgressPolicy{})
	mode := ModeOf(asked)
	own, err := newLayer("the sandbox's policy", mode != api.EgressOpen, asked.Allow, asked.Deny)
	switch {
	case !slices.Contains([]api.EgressMode{api.EgressOpen, api.EgressAllowlist, api.EgressClosed}, mode):
		err = fmt.Errorf("there is no mode %.40q; choose open, allowlist or closed", mode)
	case mode != api.EgressAllowlist && len(asked.Allow) > 0:
		err = errors.New("allow rules go with the mode allowlist only")
	}
	if err != nil {
		return nil, api.Errorf(api.CodeInvalidRequest, "egress: %v", err)
	}
	return &Policy{Strict: asked.Strict, own: own, ceiling: c}, nil
}

// CheckAgainstCeiling returns an error for an allow rule that the ceiling plainly leaves nothing
// of. The ceiling holds whether or not this is asked.
func (p *Policy) CheckAgainstCeiling() error {
	c := p.ceiling
	for _, r := range p.own.allow {
		closed, inside := rangeOf(r.prefix)
		reason := ""
		switch {
		case r.low == r.high && slices.Contains(c.closedPorts, r.low):
			reason = closedPort(r.low)
		case inside && !slices.ContainsFunc(c.open, func(o rule) bool { return o.prefix.Overlaps(r.prefix) }):
			reason = fmt.Sprintf("it is %s, which only the operator can open", closed.what)
		case r.name != "" && !r.wildcard:
			reason = c.resolves(r.name)
		}
		if reason != "" {
			return api.Errorf(api.CodeForbidden, "egress: cannot allow %q: %s", r.text, reason)
		}
	}
	return nil
}

func closedPort(port uint16) string { return fmt.Sprintf("the operator keeps port %d closed", port) }

// A Verdict is the answer about one destination.
type Verdict struct {
	// Refusal is the reason, in words for the sandbox's user. Empty means admitted.
	Refusal string
	// ByName means that only its name admits the destination, so the guest must not
	// get to ask the server for another.
	ByName bool
}

// Check judges a destination. A name must be checked again with each address.
func (p *Policy) Check(d Destination) Verdict {
	d.Addr = d.Addr.Unmap().WithZone("")
	if d.Addr.IsValid() {
		if reason := p.ceiling.closed(d); reason != "" {
			return Verdict{Refusal: reason}
		}
	}
	if slices.Contains(p.ceiling.closedPorts, d.Port) {
		return Verdict{Refusal: closedPort(d.Port)}
	}
	own, operators := p.own.check(d), p.ceiling.check(d)
	return Verdict{Refusal: cmp.Or(own.Refusal, operators.Refusal), ByName: own.ByName || operators.ByName}
}

// CheckOwn says why the sandbox's own rules refuse a destination, or "" if they do not.
func (p *Policy) CheckOwn(d Destination) (refusal string) { return p.own.check(d).Refusal }

// Resolves says why a name may not even be looked up, or "" if it may.
func (p *Policy) Resolves(name string) (refusal string) {
	return cmp.Or(p.own.resolves(name), p.ceiling.resolves(name))
}

// Mentions reports whether a domain rule applies to a name.
func (p *Policy) Mentions(name string) bool {
	return slices.ContainsFunc(p.rules(), func(r rule) bool { return r.hasName(name) })
}

// Names lists the domains that rules name exactly.
func (p *Policy) Names() (names []string) {
	for _, r := range p.rules() {
		if r.name != "" && !r.wildcard {
			names = append(names, r.name)
		}
	}
	return names
}

func (p *Policy) rules() []rule {
	return slices.Concat(p.own.allow, p.own.deny, p.ceiling.allow, p.ceiling.deny)
}

// A layer is one party's rules.
type layer struct {
	whose       string
	listed      bool // only what allow names is admitted
	allow, deny []rule
}

func newLayer(whose string, listed bool, allow, deny []string) (l layer, err error) {
	l = layer{whose: whose, listed: listed}
	if l.allow, err = parseRules("allow", allow); err == nil {
		l.deny, err = parseRules("deny", deny)
	}
	return l, err
}

func (l *layer) check(d Destination) Verdict {
	for _, r := range l.deny {
		if r.hasService(d) && (r.anyHost() || r.hasAddr(d.Addr) || r.hasName(d.Name) || r.hasName(d.GuestName)) {
			return Verdict{Refusal: l.whose + " denies " + r.text}
		}
	}
	if !l.listed {
		return Verdict{}
	}
	byName := false
	for _, r := range l.allow {
		if !r.hasService(d) {
			continue
		}
		if r.anyHost() || r.hasAddr(d.Addr) {
			return Verdict{}
		}
		// The node cannot see which site a datagram is for, so a domain rule covers
		// UDP only if it says so.
		byName = byName || r.hasName(d.Name) && cmp.Or(r.protocol, TCP) == d.Protocol
	}
	if !byName {
		return Verdict{Refusal: fmt.Sprintf("%s does not allow %s://%s", l.whose, d.Protocol, d)}
	}
	return Verdict{ByName: true}
}

func (l *layer) resolves(name string) (refusal string) {
	covers := func(r rule) bool { return r.anyHost() || r.hasName(name) }
	for _, r := range l.deny {
		if covers(r) && r.everyPort() && r.protocol == "" {
			return l.whose + " denies " + r.text
		}
	}
	if l.listed && !slices.ContainsFunc(l.allow, covers) {
		return l.whose + " does not allow " + name
	}
	return ""
}
