package policy

import (
	"net/netip"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

func FuzzRule(f *testing.F) {
	testenv.Seed(f, "*", "*.a.test:80-90", "A.test.", "udp://8.8.8.0/24:53", "0.0.0.0/0", "[::ffff:10.0.0.1]:443", "[64:ff9b::/96]:1-65535", "fe80::1%eth0", "0x7f.1")
	f.Fuzz(func(t *testing.T, text string) {
		r, err := parseRule(text)
		if err != nil {
			return
		}
		allowing := compile(t, CeilingConfig{}, &api.EgressPolicy{Allow: []string{text}})
		denying := compile(t, CeilingConfig{}, &api.EgressPolicy{Deny: []string{text}})
		for _, name := range []string{"", r.name, "www." + r.name, "other.test"} {
			for _, protocol := range []string{TCP, UDP} {
				d := Destination{Protocol: protocol, Name: name, Port: r.low}
				for _, closed := range closedRanges {
					if d.Addr = closed.prefix.Addr(); allowing.Check(d).Refusal == "" {
						t.Errorf("allowing it opens %s", d.Addr)
					}
				}
				for _, d.Addr = range []netip.Addr{netip.MustParseAddr("8.8.8.8"), r.prefix.Addr()} {
					if allowing.Check(d).Refusal == "" && denying.Check(d).Refusal == "" {
						t.Errorf("allowing it admits %+v, and so does denying it", d)
					}
				}
			}
		}
		if d, err := ParseDestination(text); err == nil {
			if again, err := ParseDestination(d.Protocol + "://" + d.String()); again != d {
				t.Errorf("%+v is read back as %+v: %v", d, again, err)
			}
		}
	})
}
