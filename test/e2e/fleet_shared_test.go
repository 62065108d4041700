package e2e

import (
	"fmt"
	"net/http"
	"net/http/httptest"
	"net/http/httputil"
	"net/url"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
)

// at is the same tenant and key, for calls that one node serves by itself.
func (c customer) at(t testing.TB, m *member) *testNode {
	return &testNode{Client: must(api.NewClient(m.url, c.key))(t).OnNode(m.id)}
}

// logged counts a phrase in the logs of all nodes.
func (f *testFleet) logged(phrase string) (count int) {
	for _, m := range f.members {
		count += strings.Count(m.log(), phrase)
	}
	return count
}

func awaitCode(t testing.TB, code api.Code, call func() error) {
	t.Helper()
	eventually(t, func() error {
		if err := call(); api.CodeOf(err) != code || code == "" && err != nil {
			return fmt.Errorf("got %w, want the code %q", err, code)
		}
		return nil
	})
}

// awaitUsageOf waits until a node's sum has the sandboxes' time on a CPU.
func (n *testNode) awaitUsageOf(t testing.TB, boxes ...box) {
	t.Helper()
	eventually(t, func() error {
		for _, b := range boxes {
			if usage := must(n.Usage(t.Context(), api.UsageOptions{Sandbox: b.ID}))(t); usage.Total.CPUSeconds == 0 {
				return fmt.Errorf("the usage lacks the sandbox %s of the node %s", b.ID, b.Node)
			}
		}
		return nil
	})
}

func TestFleetSharesTenantsAndTemplates(t *testing.T) {
	f := newFleet(t, "", "", "")
	f.start(t)
	f.a.publishBusybox(t)
	acme := f.a.customer(t, "acme", api.Quota{})
	onA, onB, onC := acme.at(t, f.a), acme.at(t, f.b), acme.at(t, f.c)
	must(onA.SetSecret(t.Context(), "TOKEN", api.SecretRequest{Value: madeUpToken(), Hosts: []string{"api.test"}}))(t)
	bound := api.CreateRequest{Template: busybox, Secrets: []api.SecretBinding{{Secret: "TOKEN"}}}
	first, second := onB.create(t, bound), onC.create(t, bound)

	t.Run("what one node made works on the others", func(t *testing.T) {
		equal(t, "the nodes", first.Node+" "+second.Node, f.b.id+" "+f.c.id)
		equal(t, "the fetches", f.logged("template fetched"), 2)
		const trusted = `echo "$TOKEN"; cat "$NODE_EXTRA_CA_CERTS"`
		seen := first.in(t).sh(trusted)
		wantText(t, seen, "kiln_secret_", "BEGIN CERTIFICATE")
		second.in(t).expect(trusted, seen)
		for _, object := range must(f.objects.List(t.Context(), "fleet/"))(t) {
			if content, _, _ := f.objects.Get(t.Context(), object.Key); strings.Contains(string(content), "acme") {
				t.Errorf("%s is in the clear", object.Key)
			}
		}
	})

	t.Run("a quota is the fleet's", func(t *testing.T) {
		eventually(t, func() error {
			if used := acme.used(t); used.Running != 2 {
				return fmt.Errorf("the tenant is said to hold %+v", used)
			}
			return nil
		})
		acme.limit(t, api.Holdings{Running: 2})
		defer acme.limit(t, api.Holdings{})
		wantError(t, failure(onA.CreateSandbox(t.Context(), bound)), api.CodeQuotaExceeded, "with 2 in use")
	})

	t.Run("one node bakes a size for all", func(t *testing.T) {
		longFleetTest(t)
		var nodes errgroup.Group
		for _, m := range f.members {
			nodes.Go(func() error {
				s, err := acme.at(t, m).CreateSandbox(t.Context(), api.CreateRequest{Template: busybox, Size: api.Size{DiskBytes: 64 << 20}})
				if err != nil {
					return err
				}
				return acme.at(t, m).DeleteSandbox(t.Context(), s.ID)
			})
		}
		check(t, nodes.Wait())
		equal(t, "the bakes", f.logged("baking a template again"), 1)
	})

	t.Run("a revocation reaches a node by either way", func(t *testing.T) {
		for _, cut := range []func(testing.TB) func(){f.c.cutFromStore, func(t testing.TB) func() { return f.c.cutFromPeers(t) }} {
			holder := acme.withKey(t, api.ScopeReadOnly)
			use := func() error { return failure(holder.at(t, f.c).Node(t.Context())) }
			awaitCode(t, "", use)
			heal := cut(t)
			check(t, f.a.RevokeKey(t.Context(), holder.keyID))
			awaitCode(t, api.CodeUnauthorized, use)
			heal()
			f.awaitMembers(t)
		}
	})

	t.Run("a node restarts and creates without the store", func(t *testing.T) {
		f.b.stop(syscall.SIGTERM) // which also writes its usage
		onA.awaitUsageOf(t, first)
		f.store(t).Down()
		f.b.start(t)
		b := onB.create(t, bound)
		b.expect("echo works", "works")
		b.delete()
		wantError(t, failure(f.b.CreateTenant(t.Context(), api.CreateTenantRequest{Name: "late"})), api.CodeStoreUnavailable)
	})

	t.Run("a sandbox outlives its template", func(t *testing.T) {
		f.start(t)
		// A delete that timed out may have taken effect all the same.
		awaitCode(t, api.CodeTemplateNotFound, func() error { return f.c.DeleteTemplate(t.Context(), busybox) })
		awaitCode(t, api.CodeTemplateNotFound, func() error { return failure(onB.GetTemplate(t.Context(), busybox)) })
		eventually(t, func() error {
			if left := must(f.objects.List(t.Context(), "tenants/default/snapshots/"))(t); len(left) > 0 || f.a.entries("snapshots") > 0 {
				return fmt.Errorf("the store still has %v, or its builder a copy", left)
			}
			return nil
		})
		first.in(t).expect("busybox echo still", "still")
		first.in(t).pause(stored)
		onA.own(t, *must(onA.Resume(t.Context(), first.ID, api.ResumeRequest{}))(t)).expect("busybox echo moved", "moved")
	})

	t.Run("a tenant is deleted everywhere", func(t *testing.T) {
		check(t, f.b.DeleteTenant(t.Context(), "acme"))
		for _, m := range f.members {
			m.awaitNoTenant(t, "acme")
			equal(t, "the VMs on "+m.name, len(m.vmPIDs()), 0)
		}
		for _, prefix := range []string{"tenants/acme/", "fleet/claims/"} {
			equal(t, "what is left in "+prefix, fmt.Sprint(must(f.objects.List(t.Context(), prefix))(t)), "[]")
		}
	})
}

func TestFleetTakesInASingleNode(t *testing.T) {
	longFleetTest(t)
	f := newFleet(t, "", "")
	f.a.start(t)
	must(f.a.SetSecret(t.Context(), "TOKEN", api.SecretRequest{Value: madeUpToken()}))(t)

	single, inFleet := f.b, f.b.config
	alone := strings.Replace(inFleet, f.storeConfig, privateStore, 1)
	single.config = alone
	single.testNode.start(t)
	single.publishBusybox(t)
	must(single.SetSecret(t.Context(), "TOKEN", api.SecretRequest{Value: madeUpToken()}))(t)
	acme := single.customer(t, "acme", api.Quota{})
	paused := acme.create(t, api.CreateRequest{})
	paused.startKeeper("kept")
	paused.pause(api.PauseRequest{})
	single.stop(syscall.SIGTERM)

	// This server says that it has made the writes whose conditions fail.
	lax := httputil.NewSingleHostReverseProxy(must(url.Parse(f.store(t).Options.Endpoint))(t))
	lax.ModifyResponse = func(r *http.Response) error {
		if r.StatusCode == http.StatusPreconditionFailed {
			r.StatusCode = http.StatusOK
			r.Header.Set("ETag", `"0"`)
		}
		return nil
	}
	server := &httptest.Server{Listener: f.listen(t, fleetStoreAddress.String()+":9001"), Config: &http.Server{Handler: lax}}
	server.Start()
	defer server.Close()
	single.args = []string{"--gossip", single.address.String() + ":" + fleetGossipPort, "--join", f.a.address.String() + ":" + fleetGossipPort}
	for saying, config := range map[string]string{
		"in its own data folder": alone,
		"ignores If-None-Match":  strings.Replace(inFleet, ":9000", ":9001", 1),
		"has another store":      strings.Replace(inFleet, "s3://kiln/test", "s3://kiln/other", 1),
	} {
		single.config = config
		wantText(t, fmt.Sprint(single.tryStart(t)), "the node exited", saying)
	}

	single.config = inFleet
	f.start(t)
	wantText(t, single.log(), "this node's is now called TOKEN_"+single.id)
	equal(t, "the secrets", len(must(f.a.ListSecrets(t.Context()))(t)), 2)
	onA := acme.at(t, f.a)
	onA.awaitUsageOf(t, paused)
	onA.create(t, api.CreateRequest{}).expect("echo fetched", "fetched")
	eventually(t, func() error {
		if durability := paused.get().Durability; durability != api.DurabilityStored {
			return fmt.Errorf("the durability is %s", durability)
		}
		return nil
	})
	onA.own(t, *must(onA.Resume(t.Context(), paused.ID, api.ResumeRequest{}))(t)).expect(askKeeper, "kept")

	single.stop(syscall.SIGTERM)
	single.args = nil
	wantText(t, fmt.Sprint(single.tryStart(t)), "has been in a fleet")
	single.config = alone
	single.testNode.start(t)
	must(acme.ListSandboxes(t.Context(), api.ListOptions{}))(t)
	single.stop(syscall.SIGTERM)
	single.config = inFleet
	f.start(t)
}
