package registry

import (
	"net/netip"
	"testing"
)

// Nothing here is dialled or looked up.
func TestWhichAddressesArePublic(t *testing.T) {
	for _, addr := range []string{
		"127.0.0.2", "0.0.0.0", "0.1.2.3", "10.0.0.1", "172.16.0.1", "192.168.1.1", "100.64.0.1", "169.254.1.1", "224.0.0.1", "255.255.255.255",
		"::", "::1", "fe80::1%eth0", "fd00::1", "fec0::1", "::ffff:10.0.0.1", "::10.0.0.1", "64:ff9b::10.0.0.1", "2002:a00:1::1",
	} {
		if checkPublic(netip.MustParseAddr(addr)) == nil || checkProxied(t.Context(), addr) == nil {
			t.Errorf("%s counts as public", addr)
		}
	}
	for _, addr := range []string{"203.0.113.9", "::ffff:203.0.113.9", "64:ff9b::203.0.113.9", "2001:db8::9"} {
		if err := checkPublic(netip.MustParseAddr(addr)); err != nil {
			t.Errorf("%s: %v", addr, err)
		}
	}
	for _, host := range []string{"localhost", "LOCALHOST.", "a.localhost", "registry", "2130706433", "127.1", "0x7f.0x1", "a.internal"} {
		if checkProxied(t.Context(), host) == nil {
			t.Errorf("%s may go to a proxy", host)
		}
	}
}
