package policy

import (
	"fmt"
	"math/rand/v2"
	"net/netip"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

// compile makes a policy on a host whose own addresses are 9.9.9.1 and 10.1.0.1.
func compile(t *testing.T, config CeilingConfig, asked *api.EgressPolicy) *Policy {
	t.Helper()
	ceiling, err := NewCeiling(config)
	if err != nil {
		t.Fatal(err)
	}
	ceiling.isOwn = func(addr netip.Addr) (bool, error) {
		return addr.IsLoopback() || addr.String() == "9.9.9.1" || addr.String() == "10.1.0.1", nil
	}
	p, err := ceiling.Compile(asked)
	if err != nil {
		t.Fatal(err)
	}
	return p
}

// judge checks that each destination is refused in words that include the given ones,
// or admitted if there are none.
func judge(t *testing.T, p *Policy, wants map[string]string) {
	t.Helper()
	for text, want := range wants {
		d, err := ParseDestination(text)
		if err != nil {
			t.Fatal(err)
		}
		if got := p.Check(d).Refusal; (got == "") != (want == "") || !strings.Contains(got, want) {
			t.Errorf("%s: got the refusal %q, want %q", text, got, want)
		}
	}
}

func TestTheDefaultIsThePublicInternetLessMail(t *testing.T) {
	judge(t, compile(t, CeilingConfig{}, nil), map[string]string{
		"8.8.8.8": "", "udp://8.8.8.8:123": "", "[2606:4700::1]:80": "", "example.com:22": "", "64:ff9b::808:808": "",
		"8.8.8.8:25": "port 25", "example.com:25": "port 25",
		"9.9.9.1": "host's own", "127.8.8.8": "loopback", "::1": "loopback", "0.0.0.0": "reserved", "::": "reserved",
		"10.0.0.1": "private", "172.31.255.255": "private", "192.168.1.1": "private", "100.64.0.1": "private", "fd12::1": "private",
		"169.254.0.2:49983": "link-local", "fe80::1%eth0": "link-local", "224.0.0.1": "multicast", "ff02::1": "multicast",
		"255.255.255.255": "reserved", "fec0::1": "reserved", "64:ff9b:1::1": "reserved",
		"169.254.169.254": "metadata", "168.63.129.16": "metadata", "100.100.100.200": "metadata", "fd00:ec2::254": "metadata",
	})
}

func TestEverySpellingOfAClosedAddressIsClosed(t *testing.T) {
	p := compile(t, CeilingConfig{}, &api.EgressPolicy{Allow: []string{"*", "0.0.0.0/0", "::/0"}})
	random := rand.New(rand.NewPCG(1, 2))
	for _, closed := range append([]closedRange{{prefix: netip.MustParsePrefix("9.9.9.1/32")}}, closedRanges...) {
		if !closed.prefix.Addr().Is4() {
			continue
		}
		b := closed.prefix.Addr().As4()
		n := uint32(b[0])<<24 | uint32(b[1])<<16 | uint32(b[2])<<8 | uint32(b[3]) | random.Uint32()>>closed.prefix.Bits()
		dotted := fmt.Sprintf("%d.%d.%d.%d", n>>24, n>>16&255, n>>8&255, n&255)
		hex := fmt.Sprintf("%x:%x", n>>16, n&0xffff)
		for _, spelling := range []string{dotted, "::ffff:" + dotted, "::ffff:" + hex, "::ffff:0:" + hex, "::" + dotted, "64:ff9b::" + hex, "2002:" + hex + "::1", "2001::" + hex} {
			// As a guest's address, and as what a name resolves to.
			for _, name := range []string{"", "example.com"} {
				if p.Check(Destination{Protocol: TCP, Name: name, Addr: netip.MustParseAddr(spelling), Port: 80}).Refusal == "" {
					t.Errorf("%s is admitted", spelling)
				}
			}
		}
		for _, spelling := range []string{fmt.Sprint(n), fmt.Sprintf("%#x", n), fmt.Sprintf("%#o", n), "0" + dotted, dotted + ".", fmt.Sprintf("%d.%d", n>>24, n&0xffffff)} {
			if _, err := ParseDestination(spelling); err == nil || CleanName(spelling) != "" {
				t.Errorf("%s passes for a name", spelling)
			}
		}
	}
}

func TestRules(t *testing.T) {
	p := compile(t, CeilingConfig{}, &api.EgressPolicy{
		Allow: []string{" A.test. ", "*.b.test:443", "8.8.8.0/24:8000-8100", "[2606:4700::/32]:53", "udp://time.test:123", "::ffff:1.1.1.0/120"},
		Deny:  []string{"secret.b.test", "8.8.8.9"},
	})
	const no = "does not allow"
	judge(t, p, map[string]string{
		"a.test:22": "", "x.a.test": no, "xa.test": no, "udp://a.test": no,
		"x.y.b.test": "", "b.test": no, "xb.test": no, "x.b.test:80": no, "secret.b.test": "denies secret.b.test",
		"8.8.8.8:8100": "", "udp://8.8.8.8:8000": "", "8.8.8.8:8101": no, "8.8.8.9:8000": "denies", "[64:ff9b::808:809]:8000": "denies",
		"[2606:4700::1]:53": "", "udp://time.test:123": "", "time.test:123": no, "1.1.1.1": "",
	})
	for name, want := range map[string]bool{"a.test": true, "x.b.test": true, "secret.b.test": false, "leak.test": false} {
		if got := p.Resolves(name) == ""; got != want {
			t.Errorf("%s resolves: %v", name, got)
		}
	}
	if p.Check(Destination{Protocol: TCP, Addr: netip.MustParseAddr("4.4.4.4"), Port: 443, GuestName: "a.test"}).Refusal == "" {
		t.Error("a guest's word admits an address")
	}
	for _, empty := range []api.EgressPolicy{{Mode: api.EgressClosed}, {Allow: []string{}}} {
		judge(t, compile(t, CeilingConfig{}, &empty), map[string]string{"a.test": no, "8.8.8.8": no})
	}
}

func TestTheCeilingBoundsEveryPolicy(t *testing.T) {
	config := CeilingConfig{Allow: []string{"*.test", "8.8.0.0/16"}, Deny: []string{"bad.test", "*:22"}, ClosedPorts: []uint16{}}
	for _, asked := range []*api.EgressPolicy{nil, {Allow: []string{"*"}}, {Allow: []string{"*.test", "*.org", "0.0.0.0/0"}}} {
		p := compile(t, config, asked)
		judge(t, p, map[string]string{
			"a.test:25": "", "8.8.8.8": "", "a.test:22": "ceiling", "bad.test": "ceiling", "a.org": "ceiling", "1.1.1.1": "ceiling",
		})
		if p.Resolves("a.org") == "" || !p.Check(Destination{Protocol: TCP, Name: "a.test", Port: 80}).ByName {
			t.Errorf("under %+v, the ceiling's names do not hold as a sandbox's own would", asked)
		}
	}
	for _, rule := range []string{"a.org", "a.test:25", "10.0.0.0/8", "169.254.169.254"} {
		if err := compile(t, CeilingConfig{Allow: config.Allow}, &api.EgressPolicy{Allow: []string{rule}}).CheckAgainstCeiling(); api.CodeOf(err) != api.CodeForbidden {
			t.Errorf("to allow %s: %v", rule, err)
		}
	}
}

func TestOpeningARangeOpensNothingNarrower(t *testing.T) {
	judge(t, compile(t, CeilingConfig{Open: []string{"10.1.0.0/16", "169.254.0.0/16", "9.9.9.1:8080", "127.0.0.0/8"}}, nil), map[string]string{
		"10.1.2.3": "", "10.2.0.1": "private", "10.1.0.1": "host's own", "169.254.5.5": "", "169.254.169.254": "metadata",
		"9.9.9.1:8080": "", "9.9.9.1:7070": "host's own", "127.0.0.1": "host's own",
	})
}

func TestBadRulesAreNamed(t *testing.T) {
	ceiling, _ := NewCeiling(CeilingConfig{})
	for _, rule := range []string{
		"", "https://a.test", "a.test/path", "a.*.test", "*a.test", "a..test", "a.test:0", "a.test:70000", "a.test:9-8", "a.test:",
		"8.8.8.0/33", "8.8.8", "bücher.test", "a.test\nb.test", strings.Repeat("a", 64) + ".test",
	} {
		_, err := ceiling.Compile(&api.EgressPolicy{Deny: []string{rule}})
		if api.CodeOf(err) != api.CodeInvalidRequest || !strings.Contains(err.Error(), fmt.Sprintf("%q", rule)) {
			t.Errorf("%q: %v", rule, err)
		}
	}
	for _, asked := range []api.EgressPolicy{{Mode: "ajar"}, {Mode: api.EgressClosed, Allow: []string{"a.test"}}} {
		if _, err := ceiling.Compile(&asked); err == nil {
			t.Errorf("%+v is accepted", asked)
		}
	}
	for _, open := range []string{"intranet.test", "*", "0.0.0.0/0", "10.0.0.0/40"} {
		if _, err := NewCeiling(CeilingConfig{Open: []string{open}}); err == nil {
			t.Errorf("the operator may open %q", open)
		}
	}
}
