package policy

import (
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

type closedRange struct {
	prefix netip.Prefix
	what   string
}

// closedRanges is all that is not the public internet, narrowest first.
var closedRanges = func() (ranges []closedRange) {
	for what, prefixes := range map[string][]string{
		"a cloud's metadata address": {
			"169.254.169.254/32", "169.254.170.2/32", "169.254.170.23/32", "100.100.100.200/32", "168.63.129.16/32",
			"192.0.0.192/32", "fd00:ec2::254/128", "fd00:ec2::23/128", "fd20:ce::254/128",
		},
		"a loopback address":      {"127.0.0.0/8", "::1/128"},
		"a private address":       {"10.0.0.0/8", "172.16.0.0/12", "192.168.0.0/16", "100.64.0.0/10", "fc00::/7"},
		"a link-local address":    {"169.254.0.0/16", "fe80::/10"},
		"a multicast address":     {"224.0.0.0/4", "ff00::/8"},
		"a tunnel's address":      {"192.88.99.0/24", "2002::/16", "2001::/32"},
		"a documentation address": {"192.0.2.0/24", "198.51.100.0/24", "203.0.113.0/24", "2001:db8::/32", "3fff::/20"},
		"a reserved address": {
			"0.0.0.0/8", "192.0.0.0/24", "198.18.0.0/15", "240.0.0.0/4", "2001::/23",
			"::/3", "4000::/2", "8000::/1", // all but 2000::/3
		},
	} {
		for _, prefix := range prefixes {
			ranges = append(ranges, closedRange{netip.MustParsePrefix(prefix), what})
		}
	}
	slices.SortFunc(ranges, func(a, b closedRange) int { return b.prefix.Bits() - a.prefix.Bits() })
	return ranges
}()

var nat64 = netip.MustParsePrefix("64:ff9b::/96")

// translated returns the IPv4 address that a NAT64 address stands for, and any other
// as it is.
func translated(addr netip.Addr) netip.Addr {
	if !nat64.Contains(addr) {
		return addr
	}
	return netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
}

// rangeOf finds the narrowest closed range that holds all of a prefix.
func rangeOf(prefix netip.Prefix) (closedRange, bool) {
	for _, closed := range closedRanges {
		if closed.prefix.Bits() <= prefix.Bits() && closed.prefix.Contains(prefix.Addr()) {
			return closed, true
		}
	}
	return closedRange{}, false
}

// closed says why a destination's address is closed, if it is. Only a rule that is as
// narrow as a closed range opens it, so opening a LAN opens neither the host itself
// nor a metadata service.
func (c *Ceiling) closed(d Destination) string {
	addr := translated(d.Addr)
	single := netip.PrefixFrom(addr, addr.BitLen())
	closed, found := rangeOf(single)
	if !found || c.opens(d, closed) {
		own, err := c.isOwn(addr)
		if err != nil {
			return fmt.Sprintf("cannot tell whether %s is the host's own address: %v", addr, err)
		}
		if closed = (closedRange{single, "the host's own address"}); !own || c.opens(d, closed) {
			return ""
		}
	}
	return fmt.Sprintf("%s is %s, which only the operator can open", d.Addr, closed.what)
}

func (c *Ceiling) opens(d Destination, closed closedRange) bool {
	return slices.ContainsFunc(c.open, func(r rule) bool {
		return r.hasService(d) && r.prefix.Contains(translated(d.Addr)) && r.prefix.Bits() >= closed.prefix.Bits()
	})
}

// routesToSelf asks the kernel, so it knows of addresses that were added a moment
// ago, and of whole ranges that are routed to the loopback. It sends no packet.
func routesToSelf(addr netip.Addr) (bool, error) {
	routes, err := netlink.RouteGet(addr.AsSlice())
	// The last two are how the kernel reports prohibit and blackhole routes.
	for _, noRoute := range []error{unix.ENETUNREACH, unix.EHOSTUNREACH, unix.EOPNOTSUPP, unix.EACCES, unix.EINVAL} {
		if errors.Is(err, noRoute) {
			return false, nil
		}
	}
	return slices.ContainsFunc(routes, func(r netlink.Route) bool { return r.Type != unix.RTN_UNICAST }), err
}
