package e2e

import (
	"context"
	"fmt"
	"io"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
	"github.com/kilnvm/kiln/test/testimage"
)

func TestTenants(t *testing.T) {
	n := startPublishing(t, briefWaits+opensIdleHook)
	for name, test := range map[string]func(*testing.T, *testNode){
		"every route":         everyRouteKeepsTenantsApart,
		"revocation":          revocationEndsOpenRequests,
		"suspension":          suspensionKeepsSandboxesPaused,
		"quotas":              quotasHold,
		"request rate":        theRequestRateIsBounded,
		"published templates": publishedTemplatesStayTheOperators,
		"private registries":  aTenantCannotPullFromThisHost,
		"command line":        tenantsFromTheCommandLine,
		"private bakes":       eachTenantGetsItsOwnBake,
	} {
		t.Run(name, func(t *testing.T) { test(t, n) })
	}
}

// openStreams follows a command's output and the events, and returns a function that
// waits for both to end with a code.
func openStreams(t *testing.T, b box) (awaitEnd func(api.Code)) {
	ctx, cancel := context.WithTimeout(t.Context(), patience)
	t.Cleanup(cancel)
	cursor := must(b.node.ListSandboxes(ctx, api.ListOptions{}))(t).Cursor
	must(b.node.UpdateSandbox(ctx, b.ID, api.UpdateRequest{}))(t)
	opened, ended := make(chan bool, 100), make(chan error, 2)
	follow := func(stream func(seen func()) error) {
		go func() { ended <- stream(sync.OnceFunc(func() { opened <- true })) }()
		select {
		case <-opened:
		case err := <-ended:
			t.Fatalf("a stream ended at once: %v", err)
		}
	}
	follow(func(seen func()) (err error) {
		for _, err = range b.node.Events(ctx, cursor, true) {
			seen()
		}
		return err
	})
	follow(func(seen func()) (err error) {
		for _, err = range b.node.ExecStream(ctx, b.ID, api.ExecRequest{Shell: "sleep 9999"}) {
			seen()
		}
		return err
	})
	return func(code api.Code) {
		t.Helper()
		wantError(t, <-ended, code)
		wantError(t, <-ended, code)
	}
}

func revocationEndsOpenRequests(t *testing.T, n *testNode) {
	c := n.customer(t, "revoked", api.Quota{})
	spare := c.withKey(t, api.ScopeTenant)
	b := c.create(t, api.CreateRequest{})
	awaitEnd := openStreams(t, b)
	b.start(api.ExecRequest{Shell: "nc -ll -p 7 -e cat"})
	var tunnel *api.Tunnel
	eventually(t, func() (err error) {
		tunnel, err = c.Dial(t.Context(), b.ID, 7)
		return err
	})
	defer tunnel.Close()

	// A client that goes silent in mid-upload is cut off as well.
	stalled := must(net.Dial("tcp", strings.TrimPrefix(n.url, "http://")))(t)
	defer stalled.Close()
	check(t, stalled.SetDeadline(time.Now().Add(patience)))
	must(fmt.Fprintf(stalled, "POST /v1/templates HTTP/1.1\r\nHost: kiln\r\nAuthorization: Bearer %s\r\nExpect: 100-continue\r\nContent-Length: 99\r\n\r\n", c.key))(t)
	must(stalled.Read(make([]byte, 100)))(t)

	check(t, n.RevokeKey(t.Context(), c.keyID))
	awaitEnd(api.CodeUnauthorized)
	must(io.Copy(io.Discard, stalled))(t)
	timer := time.AfterFunc(patience, func() { _ = tunnel.Close() })
	_, _ = io.Copy(io.Discard, tunnel)
	equal(t, "that the node closed the tunnel", timer.Stop(), true)
	spare.own(t, b.Sandbox).expect("echo alive", "alive")

	state := must(os.ReadFile(filepath.Join(n.dataDir, "kiln.db")))(t)
	equal(t, "that a key is in the state file or the log", strings.Contains(string(state)+n.log(), spare.key), false)
}

func suspensionKeepsSandboxesPaused(t *testing.T, n *testNode) {
	c := n.customer(t, "suspended", api.Quota{})
	b := c.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{AutoResume: true}, Access: api.Access{Ingress: &api.Ingress{Public: true}}})
	b.startKeeper("kept")
	awaitEnd := openStreams(t, b)

	c.update(t, api.UpdateTenantRequest{Suspended: new(true)})
	awaitEnd(api.CodeTenantSuspended)
	wantError(t, failure(c.Node(t.Context())), api.CodeTenantSuspended, "operator")
	seen := c.seenByOperator(b)
	seen.await(api.StatePaused)
	wantError(t, failure(seen.exec(api.ExecRequest{Shell: "true"})), api.CodeTenantSuspended)
	wantError(t, failure(seen.node.Fork(t.Context(), b.ID, api.ForkRequest{})), api.CodeTenantSuspended)
	visit := must(http.NewRequestWithContext(t.Context(), http.MethodGet, n.url, nil))(t)
	visit.Header.Set(api.SandboxHeader, b.ID)
	visit.Header.Set(api.PortHeader, "80")
	answer := must(http.DefaultClient.Do(visit))(t) //nolint:bodyclose // on the next line
	check(t, answer.Body.Close())
	equal(t, "the answer to a visitor", answer.StatusCode, http.StatusForbidden)
	equal(t, "the state", seen.get().State, api.StatePaused)

	c.update(t, api.UpdateTenantRequest{Suspended: new(false)})
	b.expect(askKeeper, "kept")
}

func publishedTemplatesStayTheOperators(t *testing.T, n *testNode) {
	ctx := t.Context()
	c := n.customer(t, "guest", api.Quota{})
	insider := customer{name: api.DefaultTenant, operator: n}.withKey(t, api.ScopeTenant)
	for _, c := range []customer{c, insider} {
		wantError(t, c.DeleteTemplate(ctx, busybox), api.CodeForbidden, "published")
		wantError(t, failure(c.BuildTemplate(ctx, api.BuildRequest{Name: "mine", Publish: true}, nil, nil)), api.CodeForbidden)
	}
	wantError(t, failure(insider.BuildTemplate(ctx, api.BuildRequest{Name: busybox}, nil, nil)), api.CodeForbidden, "published")

	published := must(c.GetTemplate(ctx, busybox))(t)
	b := c.create(t, api.CreateRequest{})
	equal(t, "the build that it starts from", b.BuildID, published.BuildID)
	b.expect("grep -c BEGIN /etc/ssl/certs/ca-certificates.crt", "1") // its own CA, in place of the owner's
	b.startKeeper("own")
	checkpoint := &api.CheckpointRef{Sandbox: b.ID, Checkpoint: b.checkpoint(api.CheckpointRequest{}).ID}
	own := must(c.BuildTemplate(ctx, api.BuildRequest{Name: busybox, Checkpoint: checkpoint}, nil, nil))(t)
	c.create(t, api.CreateRequest{}).expect(askKeeper, "own")
	listed := must(c.ListTemplates(ctx))(t)
	equal(t, "the listing", fmt.Sprint(len(listed), listed[0].BuildID), fmt.Sprint(1, own.BuildID))
	check(t, c.DeleteTemplate(ctx, busybox))
	equal(t, "the build after that", must(c.GetTemplate(ctx, busybox))(t).BuildID, published.BuildID)
}

func eachTenantGetsItsOwnBake(t *testing.T, n *testNode) {
	ctx := t.Context()
	c := n.customer(t, "baker", api.Quota{})
	// The tenant has a secret of the same name, which must not be bound either.
	for _, owner := range []*testNode{n, c.testNode} {
		must(owner.SetSecret(ctx, "TOKEN", api.SecretRequest{Value: "a long value", Hosts: []string{"a.test"}}))(t)
	}
	published := must(n.bake(t, api.BuildRequest{
		Name: "served", Publish: true, Secrets: []api.SecretBinding{{Secret: "TOKEN"}},
		Start: `cat "$NODE_EXTRA_CA_CERTS" >/roots; echo "[$TOKEN]" >/token; sleep 9999`, Ready: "test -s /token",
	}, vmmtest.Busybox(t)))(t)
	t.Cleanup(func() { _ = n.DeleteTemplate(context.Background(), "served") })
	equal(t, "the bindings that a tenant sees", len(must(c.GetTemplate(ctx, "served"))(t).Secrets), 0)

	owners := n.create(t, api.CreateRequest{Template: "served"})
	first, second := c.create(t, api.CreateRequest{Template: "served"}), c.create(t, api.CreateRequest{Template: "served"})
	if first.BuildID != published.BuildID || first.BakeID == owners.BakeID || first.BakeID != second.BakeID || first.Template != "served" || first.Secrets != nil {
		t.Errorf("of the build %s, a tenant got %+v and %+v", published.BuildID, first.Sandbox, second.Sandbox)
	}
	first.expect(`cat /token; echo "[$TOKEN]"; test -s /roots && cmp /roots "$NODE_EXTRA_CA_CERTS"`, "[]\n[]")
	if read := "sha256sum /roots"; owners.sh(read) == first.sh(read) || owners.sh("cat /token") == "[]" {
		t.Error("the start command saw the same in both bakes")
	}
	equal(t, "the templates listed", len(must(c.ListTemplates(ctx))(t)), 2)

	check(t, n.DeleteTemplate(ctx, "served"))
	eventually(t, func() error {
		if _, err := os.Stat(filepath.Join(n.dataDir, "snapshots", first.BakeID)); err == nil {
			return fmt.Errorf("the private bake outlives its template")
		}
		return nil
	})
}

func aTenantCannotPullFromThisHost(t *testing.T, n *testNode) {
	var requests atomic.Int32
	registry := testimage.MemoryRegistry(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			requests.Add(1)
			next.ServeHTTP(w, r)
		})
	})
	request := api.BuildRequest{Name: "pulled", Image: registry.Host + "/absent:v1"}
	wantError(t, failure(n.customer(t, "puller", api.Quota{}).BuildTemplate(t.Context(), request, nil, nil)), api.CodeImageDenied, "egress policy", "a loopback address")
	equal(t, "the requests that arrived", requests.Load(), 0)
	wantError(t, failure(n.BuildTemplate(t.Context(), request, nil, nil)), api.CodeImageNotFound)
}

func tenantsFromTheCommandLine(t *testing.T, n *testNode) {
	n.cli(t, "tenant", "create", "typed", "--running", "3", "--memory", "1G")
	n.cli(t, "tenant", "update", "typed", "--cpus", "4")
	c := &testNode{url: n.url, bin: n.bin, key: n.cli(t, "key", "create", "ci", "--tenant", "typed")}
	id := c.cli(t, "create", busybox)
	wantText(t, c.cli(t, "tenant", "ls"), "1/3", "1/4", "128MiB/1GiB")
	wantText(t, c.cli(t, "usage", "--by-sandbox", "--from", "1h"), "typed sandbox "+id)
	acting := n.command(t.Context(), "ls", "-q")
	acting.Env = append(acting.Env, "KILN_TENANT=typed")
	equal(t, "what the operator lists as the tenant", strings.TrimSpace(string(must(acting.Output())(t))), id)
	n.cli(t, "key", "revoke", c.cli(t, "key", "ls", "-q"))
	_, complaint, _ := c.kiln(t, "", "ls")
	wantText(t, complaint, "revoked")
	n.cli(t, "tenant", "rm", "typed")
	wantError(t, failure(n.GetTenant(t.Context(), "typed")), api.CodeTenantNotFound)
	wantText(t, n.cli(t, "usage", "--all", "--from", "1h"), "typed")
}

// breakStore makes every call to the node's own store fail, until mend is called.
func (n *testNode) breakStore(t testing.TB) (mend func()) {
	dir := n.storeDir()
	check(t, os.Rename(dir, dir+".away"))
	check(t, os.Symlink("store", dir))
	return func() {
		check(t, os.Remove(dir))
		check(t, os.Rename(dir+".away", dir))
	}
}

func TestATenantsDeletionFinishesAfterAnOutageAndACrash(t *testing.T) {
	testenv.Slow(t)
	ctx := t.Context()
	n := startPublishing(t, fmt.Sprintf("[tenants.acme.key]\nage_identity = %q\n", storetest.AgeIdentity(t)))
	wantText(t, n.log(), "does not exist yet", "tenant=acme")
	// The neighbour's prefix starts as the tenant's does.
	c, neighbour := n.customer(t, "acme", api.Quota{}), n.customer(t, "acme2", api.Quota{})
	for _, c := range []customer{c, neighbour} {
		must(c.SetSecret(ctx, "TOKEN", api.SecretRequest{Value: "a long value", Hosts: []string{"a.test"}}))(t)
	}
	cursor := must(c.ListSandboxes(ctx, api.ListOptions{}))(t).Cursor
	b := c.create(t, api.CreateRequest{})
	b.pause(stored)
	b.fork(1)

	// The published template went up with the sandbox, as the tenant's and under its key.
	wantText(t, strings.Join(n.objectsOf("acme"), " "), "/snapshots/"+b.BuildID, "/owners/"+b.ID)
	for _, path := range n.objectsOf("acme") {
		if strings.Contains(path, "/snapshots/") {
			wantText(t, string(must(os.ReadFile(path))(t)), `"key":"age`)
		}
	}
	equal(t, "that the operator's prefix has data", strings.Contains(fmt.Sprint(n.objectsOf(api.DefaultTenant)), "/default/data/"), false)

	mend := n.breakStore(t)
	check(t, n.DeleteTenant(ctx, "acme"))
	wantError(t, failure(c.Node(ctx)), api.CodeUnauthorized)
	eventually(t, func() error {
		if tenant := must(n.GetTenant(ctx, "acme"))(t); !strings.Contains(tenant.Delay, "store") || len(n.vmPIDs()) > 0 {
			return fmt.Errorf("the tenant is %+v, with %d VMs", tenant, len(n.vmPIDs()))
		}
		return nil
	})
	wantError(t, failure(n.CreateTenant(ctx, api.CreateTenantRequest{Name: "acme"})), api.CodeAlreadyExists, "deleting")
	n.stop(syscall.SIGKILL)
	mend()
	n.start(t)
	n.awaitNoTenant(t, "acme")
	equal(t, "what is left in the store", fmt.Sprint(n.objectsOf("acme")), "[]")
	equal(t, "the neighbour's secrets", len(must(neighbour.ListSecrets(ctx))(t)), 1)
	equal(t, "that the neighbour has objects", len(n.objectsOf("acme2")) > 0, true)
	n.wantNoStrays(t)

	// The name can be used again, and inherits nothing.
	heir := n.customer(t, "acme", api.Quota{})
	wantError(t, failure(c.Node(ctx)), api.CodeUnauthorized)
	equal(t, "the heir's secrets", len(must(heir.ListSecrets(ctx))(t)), 0)
	equal(t, "the heir's usage", must(heir.Usage(ctx, api.UsageOptions{}))(t).Total, api.Amounts{})
	for event, err := range heir.Events(ctx, cursor, false) {
		t.Errorf("the heir reads %+v, %v", event, err)
	}
}

func TestAnOperatorsBaseIsPublished(t *testing.T) {
	if os.Getenv("KILN_TEST_SLOW") != "" {
		t.Skip("the slow suite pulls base from a registry, and does not run `kiln template base`")
	}
	c := withBase(t).customer(t, "newcomer", api.Quota{})
	equal(t, "that base is published", must(c.GetTemplate(t.Context(), api.DefaultTemplate))(t).Published, true)
}
