package netpolicy

import (
	"fmt"
	"net/netip"
	"slices"

	networking "k8s.io/api/networking/v1"

	"github.com/kilnvm/kiln/api"
)

// maxEntries bounds a policy's address ranges and ports together, and so the work of reading it.
const maxEntries = 128

// A grant allows ports on one block of addresses, or on any if that is zero.
type grant struct {
	ports
	block       netip.Prefix
	holes, rest []netip.Prefix
}

// lookups is both allowed and denied, to let names be looked up and nothing be dialled. Kiln
// answers lookups under any rule that allows *. The port is that of the discard service.
const lookups = "udp://*:9"

func egress(rules []networking.NetworkPolicyEgressRule) (*api.EgressPolicy, error) {
	var grants []grant
	var dns bool
	entries := 0
	for i, rule := range rules {
		ranges, err := portsOf(rule.Ports)
		if err != nil {
			return nil, fmt.Errorf("egress[%d].%w", i, err)
		}
		entries += len(ranges) + len(rule.To)
		for _, peer := range rule.To {
			if peer.IPBlock != nil {
				entries += len(peer.IPBlock.Except)
			}
		}
		if entries > maxEntries {
			return nil, fmt.Errorf("egress: it has more than %d peers, exceptions and ports", maxEntries)
		}
		if len(rule.To) == 0 {
			grants = append(grants, grant{ports: ranges})
		}
		onlyDNS := !slices.ContainsFunc(ranges, func(r portRange) bool { return r.low != 53 || r.high != 53 })
		for j, peer := range rule.To {
			if dns = dns || onlyDNS; peer.IPBlock == nil && onlyDNS {
				continue
			} else if peer.IPBlock == nil {
				return nil, fmt.Errorf("egress[%d].to[%d]: a sandbox is not on the network of Pods, so a selector serves only for port 53; use ipBlock", i, j)
			}
			g, err := grantOf(peer.IPBlock, ranges)
			if err != nil {
				return nil, fmt.Errorf("egress[%d].to[%d].ipBlock: %w", i, j, err)
			}
			grants, dns = append(grants, g), dns || g.block.Bits() == 0 && ranges.have("udp", 53)
		}
	}
	policy := &api.EgressPolicy{Mode: api.EgressAllowlist}
	addRules(policy, "tcp", grants)
	addRules(policy, "udp", grants)
	if dns && !slices.ContainsFunc(grants, func(g grant) bool { return !g.block.IsValid() }) {
		policy.Allow, policy.Deny = append(policy.Allow, lookups), append(policy.Deny, lookups)
	}
	if policy.Allow == nil {
		policy.Mode = api.EgressClosed
	}
	return policy, nil
}

func grantOf(block *networking.IPBlock, ranges ports) (grant, error) {
	var prefixes []netip.Prefix
	for _, text := range append([]string{block.CIDR}, block.Except...) {
		prefix, err := netip.ParsePrefix(text)
		if err != nil || prefix.Addr().Is4In6() {
			return grant{}, fmt.Errorf("%q is not a range like 192.0.2.0/24", text)
		}
		prefixes = append(prefixes, prefix.Masked())
	}
	return grant{ranges, prefixes[0], prefixes[1:], subtract(prefixes[0], prefixes[1:])}, nil
}

// addRules writes rules for each stretch of ports within which no grant begins or ends. In Kiln a
// rule that denies beats all that allow, so it may cover only what no other grant gives.
func addRules(policy *api.EgressPolicy, protocol string, grants []grant) {
	var bounds []int
	for _, g := range grants {
		for _, r := range g.ports {
			if r.protocol == protocol {
				bounds = append(bounds, r.low, r.high+1)
			}
		}
	}
	bounds = slices.Compact(slices.Sorted(slices.Values(bounds)))
	for i := 1; i < len(bounds); i++ {
		stretch := fmt.Sprint(bounds[i-1])
		if bounds[i]-1 > bounds[i-1] {
			stretch += fmt.Sprint("-", bounds[i]-1)
		}
		rule := func(p netip.Prefix) string {
			if p.Addr().Is6() {
				return fmt.Sprintf("%s://[%s]:%s", protocol, p, stretch)
			}
			return fmt.Sprintf("%s://%s:%s", protocol, p, stretch)
		}
		var blocks, holes, given []netip.Prefix
		for _, g := range grants {
			if g.have(protocol, bounds[i-1]) {
				blocks, holes, given = append(blocks, g.block), append(holes, g.holes...), append(given, g.rest...)
			}
		}
		if slices.Contains(blocks, netip.Prefix{}) {
			policy.Allow = append(policy.Allow, protocol+"://*:"+stretch)
			continue
		}
		for _, block := range blocks {
			policy.Allow = append(policy.Allow, rule(block))
		}
		for _, hole := range holes {
			for _, part := range subtract(hole, given) {
				policy.Deny = append(policy.Deny, rule(part))
			}
		}
	}
}

func subtract(whole netip.Prefix, holes []netip.Prefix) []netip.Prefix {
	holes = slices.DeleteFunc(slices.Clone(holes), func(hole netip.Prefix) bool { return !hole.Overlaps(whole) })
	if len(holes) == 0 {
		return []netip.Prefix{whole}
	} else if slices.ContainsFunc(holes, func(hole netip.Prefix) bool { return hole.Bits() <= whole.Bits() }) {
		return nil
	}
	bytes, bits := whole.Addr().AsSlice(), whole.Bits()
	bytes[bits/8] |= 0x80 >> (bits % 8)
	upper, _ := netip.AddrFromSlice(bytes)
	return append(subtract(netip.PrefixFrom(whole.Addr(), bits+1), holes), subtract(netip.PrefixFrom(upper, bits+1), holes)...)
}
