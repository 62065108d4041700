package egress

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net"
	"net/http"
	"net/http/httptest"
	"slices"
	"strings"
	"testing"

	"github.com/miekg/dns"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
)

// newFetcher needs no namespace, and so no root.
func newFetcher(t *testing.T, config Config, asked *api.EgressPolicy) (*rig, *Fetcher) {
	r := &rig{t: t}
	conn, err := net.ListenPacket("udp", "127.0.0.1:0")
	check(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	go func() { _ = (&dns.Server{PacketConn: conn, Handler: dns.HandlerFunc(r.serveDNS)}).ActivateAndServe() }()
	config.DNS = []string{conn.LocalAddr().String()}
	r.Service = openService(t, config)
	r.Meter = func(_, _ string, bytes int64) { r.metered.Add(bytes) }
	room := r.room.Free()
	f, err := r.Fetcher(Guest{Tenant: "acme", ID: "template:web", Policy: asked})
	check(t, err)
	t.Cleanup(func() {
		f.Close()
		eventually(t, "every flow to end", func() bool { return r.room.Free() == room })
	})
	return r, f
}

func TestAFetchObeysThePolicyAtEveryRedirect(t *testing.T) {
	site := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if to := r.FormValue("to"); to != "" {
			http.Redirect(w, r, to, http.StatusFound)
			return
		}
		fmt.Fprint(w, "hello")
	}))
	defer site.Close()
	at := func(host string) string { return strings.Replace(site.URL, "127.0.0.1", host, 1) }
	r, f := newFetcher(t, Config{Ceiling: policy.CeilingConfig{Deny: []string{"banned.test"}}}, allow("*.test"))
	r.records.Store("inside.test", "127.0.0.2")

	for to, refusal := range map[string]string{
		"second.test": "", "other.example": "does not allow", "127.0.0.1": "does not allow",
		"banned.test": "the operator's ceiling denies", "inside.test": "a loopback address",
	} {
		reply, err := f.Client.Get(at("first.test") + "?to=" + at(to))
		if refusal == "" {
			check(t, err)
			body, _ := io.ReadAll(reply.Body)
			check(t, reply.Body.Close())
			want(t, "the body", string(body), "hello")
			continue
		}
		if !errors.Is(err, fs.ErrPermission) || !strings.Contains(err.Error(), refusal) {
			t.Errorf("a redirect to %s: %v", to, err)
		}
		r.wantRefusal(refusal)
	}
	_, asked := r.asked.Load("other.example")
	want(t, "a refused name was looked up", asked, false)
	want(t, "the requests were metered", r.metered.Load() > 0, true)
	want(t, "the log has the connection", slices.ContainsFunc(r.logged(), func(d api.EgressDecision) bool {
		return d.Allowed && d.Name == "second.test" && d.Tenant == "acme" && d.Sandbox == "template:web" && d.Source != ""
	}), true)
}

func TestAFetchGoesThroughTheUpstreamProxyAndEndsWithItsFetcher(t *testing.T) {
	r, f := newFetcher(t, Config{Proxy: greetingProxy(t, "socks5")}, nil)
	r.records.Store("far.test", "203.0.113.9")
	conn, err := f.Dial(t.Context(), "tcp", "far.test:443")
	check(t, err)
	greeting, err := bufio.NewReader(conn).ReadString('\n')
	check(t, err)
	want(t, "where the proxy went", greeting, "203.0.113.9:443\n")
	f.Close()
	if _, err := conn.Read(make([]byte, 1)); !errors.Is(err, net.ErrClosed) {
		t.Errorf("a read after Close: %v", err)
	}
}

func TestTheOperatorsOwnServersPassOnlyTheGuestsRules(t *testing.T) {
	r, f := newFetcher(t, Config{Ceiling: policy.CeilingConfig{Allow: []string{}}}, allow("127.0.0.2:5000"))
	check(t, f.Admit("127.0.0.2:5000"))
	want(t, "another port is refused", errors.Is(f.Admit("127.0.0.2:5001"), fs.ErrPermission), true)
	want(t, "the decisions logged", len(r.logged()), 2)
}

func TestFlowsAreSharedAmongTenants(t *testing.T) {
	service, address := openService(t, Config{Flows: 40}), fmt.Sprint("127.0.0.1:", serve(t, echo))
	// Each call is one more sandbox, which opens as many connections as it can.
	fill := func(tenant string) (n int) {
		guest, err := service.Fetcher(Guest{Tenant: tenant, Policy: allow("127.0.0.1"), Limits: api.Limits{Connections: 20}})
		check(t, err)
		t.Cleanup(guest.Close)
		for ; ; n++ {
			if _, err := guest.Dial(t.Context(), "tcp", address); err != nil {
				want(t, "the error is a refusal", errors.Is(err, fs.ErrPermission), true)
				return n
			}
		}
	}
	want(t, "the connections of four sandboxes", fmt.Sprint(fill("noisy"), fill("noisy"), fill("noisy"), fill("quiet")), "20 10 0 7")
}
