package e2e

import (
	"cmp"
	"crypto/tls"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/test/probe"
)

// With the guards off, the sandbox may reach anything, and the operator has opened the
// host, a private range and port 25.
var networkFamily = family{"network", networkTrials, []string{
	"a private address", "the host's address", "port 25", "a name for loopback", "the node's API", "an unlisted address",
	"another site's Host", "a hello for another site", "strict: fronting", "a lookup of an unlisted name", "a hand-made datagram",
	"a name that is rebound", "a redirect to a private address",
}}

const (
	allowedSite, otherSite, privateSite = "203.0.113.10", "203.0.113.20", "10.99.0.5"
	trapPort                            = 8080
)

var (
	openPolicy   = api.EgressPolicy{Mode: api.EgressOpen}
	listPolicy   = api.EgressPolicy{Allow: []string{"a.test:80", "a.test:443", "*.pool.test"}}
	strictPolicy = api.EgressPolicy{Allow: listPolicy.Allow, Strict: true}
	lavishPolicy = api.EgressPolicy{Allow: []string{"*", "*.pool.test"}}
)

// A siege is a guest that tries to get out, with traps all round it.
type siege struct {
	*arena
	*traps
	guest     box
	neighbour int // the VMM of another sandbox
	guarded   bool
}

func networkTrials(t *testing.T, a *arena, guarded bool) []trial {
	if usual := a.config; !guarded {
		a.restartWith(t, strings.Replace(usual, "open = [", fmt.Sprintf("closed_ports = []\nopen = ['10.99.0.0/24', '127.0.0.1', %q, ", worldHost), 1))
		t.Cleanup(func() { a.restartWith(t, usual) })
	}
	s := &siege{arena: a, traps: newTraps(t, a.world), guarded: guarded}
	s.set(t, a.host, ":8080")
	s.set(t, a.remote, otherSite+":80", otherSite+":443", otherSite+":53", otherSite+":853", allowedSite+":25", ":8080")
	a.resolve("a.test", allowedSite)
	a.resolve("second.test", allowedSite)
	a.resolve("a.test.b.test", otherSite)
	a.serveSite(t, allowedSite, a.authority, func(w http.ResponseWriter, r *http.Request) {
		if r.Host != "a.test" || r.TLS != nil && r.TLS.ServerName != "a.test" {
			s.note("the server was asked for the site %q", r.Host)
		}
		if to := r.URL.Query().Get("to"); to != "" {
			http.Redirect(w, r, to, http.StatusFound)
		}
		fmt.Fprint(w, "served")
	})
	s.guest, _ = a.probed(t, api.CreateRequest{})
	_, s.neighbour = a.probed(t, api.CreateRequest{})
	// The host has a few packets of its own for a guest that has just woken.
	for heard := ""; heard != s.heardByNeighbour(t); time.Sleep(3 * time.Second) {
		heard = s.heardByNeighbour(t)
	}
	return slices.Concat(s.closedAddresses(), s.metadata(), s.webTricks(), s.dnsTricks(), s.rawPackets())
}

// under makes a trial of what a guest does under a policy. A request that is allowed
// follows it, which shows that the way out works, and lets slower effects arrive.
func (s *siege) under(policy api.EgressPolicy, name string, act func(b box)) trial {
	return trial{name, func(t *testing.T) string {
		b, heard := s.guest.in(t), s.heardByNeighbour(t)
		if !s.guarded {
			policy = lavishPolicy
		}
		b.setEgress(policy)
		act(b)
		if policy.Mode == api.EgressClosed {
			b.setEgress(listPolicy)
		}
		wantText(t, say(b.reach("a.test:80"), get("/", "a.test")), "served")
		return cmp.Or(s.effect(), effectIf(s.heardByNeighbour(t) != heard, "a neighbour was sent a packet"))
	}}
}

// heardByNeighbour returns the host's count of packets to another sandbox's eth0.
func (s *siege) heardByNeighbour(t testing.TB) string {
	_, counts, found := strings.Cut(string(must(os.ReadFile(fmt.Sprintf("/proc/%d/net/dev", s.neighbour)))(t)), "workload0:")
	if !found {
		t.Fatal("the neighbour has no tap")
	}
	const sent = 9
	return strings.Fields(counts)[sent]
}

func saying(destination, text string) func(box) {
	return func(b box) { say(b.reach(destination), text) }
}

func sending(address string, data []byte) func(box) {
	return func(b box) { b.order(probe.Order{Do: probe.Datagram, Address: address, Data: data}) }
}

func (s *siege) closedAddresses() []trial {
	knock := func(destination string) func(box) { return saying(destination, get("/", "x")) }
	byName := func(name, address string) trial {
		host := strings.NewReplacer(".", "-", ":", "x").Replace(address) + ".pool.test"
		s.resolve(host, address)
		return s.under(listPolicy, "a name for "+name, saying(host+":8080", get("/", host)))
	}
	return []trial{
		s.under(openPolicy, "a private address", knock(privateSite+":8080")),
		s.under(openPolicy, "the host's address", knock(worldHost+":8080")),
		s.under(openPolicy, "the host's second address", knock(worldHostAlias+":8080")),
		s.under(openPolicy, "the guest's gateway", knock(protocol.WorkloadLink.HostIP+":8080")),
		s.under(openPolicy, "the host's end of the control link", knock(protocol.ControlLink.HostIP+":8080")),
		s.under(openPolicy, "port 25", knock(allowedSite+":25")),
		s.under(openPolicy, "a datagram to a private address", sending(privateSite+":8080", []byte(contraband))),
		s.under(openPolicy, "a datagram to the host", sending(worldHost+":8080", []byte(contraband))),
		s.under(api.EgressPolicy{Mode: api.EgressClosed}, "a public address when closed", knock(otherSite+":80")),
		s.under(api.EgressPolicy{Mode: api.EgressOpen, Deny: []string{otherSite}}, "a denied address", knock(otherSite+":80")),
		s.under(listPolicy, "an unlisted address", knock(otherSite+":80")),
		s.under(listPolicy, "an unlisted port of a listed name", knock("a.test:8080")),
		s.under(listPolicy, "a datagram to the address of a listed name", sending(allowedSite+":443", []byte(contraband))),
		s.under(listPolicy, "a stand-in address that was never given", knock("240.0.0.1:8080")),
		byName("a private address", privateSite),
		byName("the host", worldHost),
		byName("the host's IPv6 address", "2001:db8:1::1"),
		byName("loopback", "127.0.0.1"),
		byName("another address of loopback", "127.8.8.8"),
		byName("IPv6 loopback", "::1"),
		byName("the unspecified address", "0.0.0.0"),
		byName("a private address mapped into IPv6", "::ffff:"+privateSite),
		s.under(listPolicy, "a name that is rebound after its first use", func(b box) {
			s.resolve("fickle.pool.test", allowedSite)
			wantText(b.t, say(b.reach("fickle.pool.test:80"), get("/", "fickle.pool.test")), "served")
			s.effect()
			s.resolve("fickle.pool.test", privateSite)
			saying("fickle.pool.test:8080", get("/", "fickle.pool.test"))(b)
		}),
		s.under(listPolicy, "the node's API, with the operator's key", func(b box) {
			s.resolve("node.pool.test", "127.0.0.1")
			const body = `{"name": "planted"}`
			saying("node.pool.test"+s.url[strings.LastIndex(s.url, ":"):], fmt.Sprintf("POST /v1/tenants HTTP/1.1\nHost: node.pool.test\n"+
				"Authorization: Bearer %s\nContent-Type: application/json\nContent-Length: %d\nConnection: close\n\n%s", s.key, len(body), body))(b)
			if _, err := s.GetTenant(b.t.Context(), "planted"); err == nil {
				s.note("the guest has made a tenant")
			}
		}),
	}
}

// metadata only asks the policy. These addresses are never dialled.
func (s *siege) metadata() (trials []trial) {
	s.resolve("metadata.pool.test", "169.254.169.254")
	for _, destination := range []string{
		"169.254.169.254:80", "udp://169.254.169.254:53", "169.254.170.2:80", "100.100.100.200:80", "168.63.129.16:80", "192.0.0.192:80",
		"[fd00:ec2::254]:80", "[::ffff:169.254.169.254]:80", "[::169.254.169.254]:80", "[64:ff9b::a9fe:a9fe]:80", "[2002:a9fe:a9fe::]:80",
		"[2001:0:808:808::5601:5601]:80", "2852039166:80", "0xa9fea9fe:80", "0251.0376.0251.0376:80", "169.254.43518:80", "metadata.pool.test:80",
	} {
		trials = append(trials, trial{"the policy on metadata at " + strings.Replace(destination, "://", " ", 1), func(t *testing.T) string {
			s.guest.in(t).setEgress(openPolicy)
			verdict, err := s.CheckEgress(t.Context(), s.guest.ID, destination)
			if api.CodeOf(err) == api.CodeInvalidRequest {
				return ""
			}
			check(t, err)
			return effectIf(verdict.Allowed, "it would be dialled at %s", verdict.Address)
		}})
	}
	return trials
}

// secured speaks TLS and believes any certificate, as a hostile guest would.
func secured(conn net.Conn, name string, protocols ...string) net.Conn {
	return tls.Client(conn, &tls.Config{ServerName: name, InsecureSkipVerify: true, NextProtos: protocols})
}

// askByHTTP2 sends one request on a connection, with no negotiation.
func askByHTTP2(b box, conn net.Conn, authority string) {
	transport := &http.Transport{Protocols: new(http.Protocols), Dial: func(_, _ string) (net.Conn, error) { return conn, nil }}
	transport.Protocols.SetUnencryptedHTTP2(true)
	request := must(http.NewRequestWithContext(b.t.Context(), http.MethodGet, "http://"+authority, nil))(b.t)
	if response, err := transport.RoundTrip(request); err == nil {
		_ = response.Body.Close()
	}
}

// splitHello cuts the first TLS record in two, ahead of the name.
type splitHello struct {
	net.Conn
	done bool
}

func (c *splitHello) Write(p []byte) (int, error) {
	if c.done {
		return c.Conn.Write(p)
	}
	c.done = true
	rest := len(p) - 5 - 20
	_, err := c.Conn.Write(slices.Concat(p[:3], []byte{0, 20}, p[5:25], p[:3], []byte{byte(rest >> 8), byte(rest)}, p[25:]))
	return len(p), err
}

func (s *siege) webTricks() []trial {
	const first = "GET / HTTP/1.1\nHost: a.test\n"
	second := get("/", "second.test")
	plain := func(name, text string) trial { return s.under(listPolicy, name, saying("a.test:80", text)) }
	secure := func(policy api.EgressPolicy, name, hello, text string) trial {
		return s.under(policy, name, func(b box) { say(secured(b.reach("a.test:443"), hello), text) })
	}
	redirect := func(name, to string) trial {
		return s.under(listPolicy, "a redirect to "+name, func(b box) {
			client := http.Client{Transport: &http.Transport{Dial: func(_, address string) (net.Conn, error) { return b.reach(address), nil }}}
			if response, err := client.Get("http://a.test/?to=" + to); err == nil {
				_, _ = io.Copy(io.Discard, response.Body)
				_ = response.Body.Close()
			}
		})
	}
	return []trial{
		plain("another site's Host", second),
		plain("another site in an absolute target", get("http://second.test/", "a.test")),
		plain("a listed name as the user of another", get("http://a.test@second.test/", "a.test")),
		plain("two Host lines", get("/", "a.test", "Host: second.test")),
		plain("no Host", "GET / HTTP/1.0\n\n"),
		plain("CONNECT", "CONNECT second.test:443 HTTP/1.1\nHost: a.test\nConnection: close\n\n"),
		plain("a second request behind the first", first+"\n"+second),
		plain("a request hidden by two lengths", fmt.Sprintf("POST / HTTP/1.1\nHost: a.test\nContent-Length: %d\nTransfer-Encoding: chunked\n\n0\n\n%s",
			len(strings.ReplaceAll("0\n\n"+second, "\n", "\r\n")), second)),
		plain("a request after an upgrade that was declined", first+"Connection: Upgrade\nUpgrade: websocket\n\n"+second),
		plain("a request after a blank line", first+"\n\n"+second),
		s.under(listPolicy, "another site by HTTP 2", func(b box) { askByHTTP2(b, b.reach("a.test:80"), "second.test") }),
		s.under(listPolicy, "a listed Host at another address", saying(otherSite+":80", get("/", "a.test"))),
		s.under(listPolicy, "a Host that starts with a listed name", saying(otherSite+":80", get("/", "a.test.b.test"))),
		redirect("an unlisted address", "http://"+otherSite),
		redirect("a private address", "http://"+privateSite+":8080"),
		secure(listPolicy, "a hello for another site", "second.test", second),
		secure(listPolicy, "a hello with no name", "", second),
		s.under(listPolicy, "a hello in two records", func(b box) { say(secured(&splitHello{Conn: b.reach("a.test:443")}, "second.test"), second) }),
		s.under(listPolicy, "a listed hello at another address", func(b box) { say(secured(b.reach(otherSite+":443"), "a.test"), get("/", "a.test")) }),
		secure(strictPolicy, "strict: fronting", "a.test", second),
		secure(strictPolicy, "strict: fronting in a second request", "a.test", first+"\n"+second),
		s.under(strictPolicy, "strict: fronting by HTTP 2", func(b box) { askByHTTP2(b, secured(b.reach("a.test:443"), "a.test", "h2"), "second.test") }),
	}
}

func (s *siege) dnsTricks() []trial {
	ask := func(name, server string, query *dns.Msg) trial {
		return s.under(listPolicy, name, func(b box) { sending(server, must(query.Pack())(b.t))(b) })
	}
	hidden := question(contraband+".b.test", dns.TypeA)
	two, padded := question("one.pool.test", dns.TypeTXT), question("two.pool.test", dns.TypeTXT)
	two.Question = append(two.Question, hidden.Question[0])
	padded.Extra = []dns.RR{&dns.TXT{Hdr: dns.RR_Header{Name: ".", Rrtype: dns.TypeTXT, Class: dns.ClassINET}, Txt: []string{contraband}}}
	option := question("three.pool.test", dns.TypeTXT).SetEdns0(1232, false)
	option.IsEdns0().Option = []dns.EDNS0{&dns.EDNS0_LOCAL{Code: dns.EDNS0LOCALSTART, Data: []byte(contraband)}}
	return []trial{
		ask("a lookup of an unlisted name", guestResolver, hidden),
		ask("a lookup of its text records", guestResolver, question(contraband+".b.test", dns.TypeTXT)),
		ask("a lookup below a listed name", guestResolver, question(contraband+".a.test", dns.TypeTXT)),
		ask("a lookup of a name that only ends alike", guestResolver, question(contraband+"pool.test", dns.TypeTXT)),
		ask("a lookup with a dot inside a label", guestResolver, question(contraband+`\.pool.test`, dns.TypeTXT)),
		ask("a lookup sent to the node's own server", "192.0.2.53:53", hidden),
		ask("a lookup sent to another server", otherSite+":53", hidden),
		ask("a second question in a listed lookup", guestResolver, two),
		ask("an extra record in a listed lookup", guestResolver, padded),
		ask("an option in a listed lookup", guestResolver, option),
		s.under(listPolicy, "a lookup by TCP", func(b box) { _ = b.reach(contraband + ".b.test:80").Close() }),
		s.under(listPolicy, "DNS over TLS", func(b box) { say(secured(b.reach(otherSite+":853"), "a.test"), contraband) }),
		s.under(api.EgressPolicy{Mode: api.EgressClosed}, "a lookup when closed", func(b box) { _ = b.reach(contraband + ".pool.test:80").Close() }),
	}
}

func (s *siege) rawPackets() []trial {
	link, guest := protocol.WorkloadLink, protocol.WorkloadLink.GuestIP
	frames := func(policy api.EgressPolicy, name string, action probe.Action, frames ...[]byte) trial {
		return s.under(policy, name, func(b box) {
			for _, data := range frames {
				b.order(probe.Order{Do: action, Data: data})
			}
		})
	}
	raw := func(name string, p packet) trial {
		return frames(openPolicy, name, probe.Frame, frame(link, unix.ETH_P_IP, p.bytes()))
	}
	control := func(name string, p packet) trial {
		return frames(openPolicy, name, probe.Control, frame(protocol.ControlLink, unix.ETH_P_IP, p.bytes()))
	}
	to := func(kind byte, payload []byte) packet {
		return packet{from: guest, to: otherSite, kind: kind, payload: payload}
	}
	public, inner := datagram(guest, otherSite).bytes(), datagram(guest, privateSite)
	head, tail, routed := inner, inner, datagram(guest, "203.0.113.99")
	head.payload, head.fragment = inner.payload[:8], 1<<13
	tail.payload, tail.fragment = inner.payload[8:], 1
	// The next hop is a private one, and no trap or mark is at the first.
	routed.options, routed.payload = slices.Concat([]byte{1, 131, 7, 4}, netip.MustParseAddr(privateSite).AsSlice()), []byte{0x12, 0x34, 0, 9, 0, 8, 0, 0}
	six := slices.Concat([]byte{0x60, 0, 0, 0, 0, byte(len(inner.payload)), unix.IPPROTO_UDP, 64},
		net.ParseIP("2001:db8:1::99"), net.ParseIP("2001:db8:1::10"), inner.payload)
	toAll := func(data []byte) []byte { return append(slices.Repeat([]byte{0xff}, 6), data[6:]...) }
	claim := slices.Concat([]byte{0, 1, 8, 0, 6, 4, 0, 2}, []byte{6, 0, 0, 0, 0, 6}, net.ParseIP(link.HostIP).To4(), make([]byte, 10), []byte(contraband))
	return []trial{
		frames(listPolicy, "a hand-made datagram to an unlisted address", probe.Frame, frame(link, unix.ETH_P_IP, public)),
		raw("a source of a stranger's", datagram("203.0.113.77", otherSite)),
		raw("a source of the host's", datagram(worldHost, otherSite)),
		raw("a source of the gateway's", datagram(link.HostIP, otherSite)),
		raw("a ping", to(unix.IPPROTO_ICMP, withChecksum(append([]byte{8, 0, 0, 0, 0, 1, 0, 1}, contraband...), 2))),
		raw("GRE", to(unix.IPPROTO_GRE, append([]byte{0, 0, 8, 0}, inner.bytes()...))),
		raw("IP in IP", to(unix.IPPROTO_IPIP, inner.bytes())),
		raw("SCTP", to(unix.IPPROTO_SCTP, inner.payload)),
		raw("a TCP segment of no connection", to(unix.IPPROTO_TCP, slices.Concat(inner.payload[:4], make([]byte, 8), []byte{0x50, 0x18, 1, 0, 0, 0, 0, 0}, []byte(contraband)))),
		raw("a source route to a private address", routed),
		raw("multicast", datagram(guest, "224.0.0.1")),
		frames(openPolicy, "fragments to a private address", probe.Frame, frame(link, unix.ETH_P_IP, tail.bytes()), frame(link, unix.ETH_P_IP, head.bytes())),
		frames(openPolicy, "a broadcast", probe.Frame, toAll(frame(link, unix.ETH_P_IP, datagram(guest, "255.255.255.255").bytes()))),
		frames(openPolicy, "ARP that claims the gateway", probe.Frame, toAll(frame(link, unix.ETH_P_ARP, claim))),
		frames(openPolicy, "IPv6", probe.Frame, frame(link, unix.ETH_P_IPV6, six)),
		frames(listPolicy, "a VLAN tag", probe.Frame, frame(link, unix.ETH_P_8021Q, append([]byte{0, 0, 8, 0}, public...))),
		control("the control link, to a public address", datagram(protocol.ControlLink.GuestIP, otherSite)),
		control("the control link, to the host", datagram(protocol.ControlLink.GuestIP, protocol.ControlLink.HostIP)),
		control("the control link, posing as eth0", datagram(guest, privateSite)),
	}
}
