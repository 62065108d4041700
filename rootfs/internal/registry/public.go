package registry

import (
	"context"
	"fmt"
	"net"
	"net/netip"
	"slices"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"
)

var errNotPublic = fmt.Errorf("%w: the address is not a public one", errRefused)

// lists reports whether the configuration names a registry.
func (c *Client) lists(host string) bool {
	_, listed := c.Hosts[host]
	_, hub := c.Hosts["docker.io"]
	return listed || hub && host == name.DefaultRegistry
}

var (
	globalIPv6 = netip.MustParsePrefix("2000::/3")
	// nat64 has an IPv4 address in its last four bytes.
	nat64 = netip.MustParsePrefix("64:ff9b::/96")
	// special has what netip calls global and the internet does not route, and the
	// tunnels (Teredo, 6to4) that could lead anywhere.
	special = []netip.Prefix{
		netip.MustParsePrefix("0.0.0.0/8"), netip.MustParsePrefix("100.64.0.0/10"), netip.MustParsePrefix("192.0.0.0/24"),
		netip.MustParsePrefix("198.18.0.0/15"), netip.MustParsePrefix("240.0.0.0/4"),
		netip.MustParsePrefix("2001::/32"), netip.MustParsePrefix("2002::/16"),
	}
)

// checkPublic refuses every address but those of other machines on the internet.
func checkPublic(addr netip.Addr) error {
	if addr = addr.Unmap().WithZone(""); nat64.Contains(addr) {
		addr = netip.AddrFrom4([4]byte(addr.AsSlice()[12:]))
	}
	own, err := net.InterfaceAddrs()
	if err != nil {
		return err
	}
	if !addr.IsGlobalUnicast() || addr.IsPrivate() || addr.Is6() && !globalIPv6.Contains(addr) ||
		slices.ContainsFunc(special, func(p netip.Prefix) bool { return p.Contains(addr) }) ||
		slices.ContainsFunc(own, func(a net.Addr) bool { return strings.HasPrefix(a.String(), addr.String()+"/") }) {
		return errNotPublic
	}
	return nil
}

// checkProxied is the most that can be known of a host that a proxy will dial. A
// name that does not resolve here is left to the proxy, unless it is no public
// name: one with a single label, or an address in some odd spelling.
func checkProxied(ctx context.Context, host string) error {
	if addr, err := netip.ParseAddr(host); err == nil {
		return checkPublic(addr)
	}
	labels := strings.Split(strings.ToLower(strings.TrimSuffix(host, ".")), ".")
	if last := labels[len(labels)-1]; len(labels) == 1 || last < "a" || last == "localhost" || last == "local" || last == "internal" {
		return errNotPublic
	}
	addrs, _ := net.DefaultResolver.LookupNetIP(ctx, "ip", host)
	for _, addr := range addrs {
		if err := checkPublic(addr); err != nil {
			return err
		}
	}
	return nil
}
