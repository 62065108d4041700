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
	"github.com/kilnvm/kiln/internal/testenv"
	"github.com/kilnvm/kiln/internal/testimage"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

// A customer is a tenant's side of a node: its calls go with the tenant's key. Only
// the operator's testNode may start or stop the node.
type customer struct {
	*testNode
	name, keyID string
	operator    *testNode
}

// startPublishing starts a node whose template "busybox" is published.
func startPublishing(t testing.TB, config string) *testNode {
	t.Helper()
	n := newNode(t, config)
	n.start(t)
	n.publishBusybox(t)
	return n
}

func (n *testNode) publishBusybox(t testing.TB) {
	t.Helper()
	must(n.bake(t, api.BuildRequest{Name: busybox, Publish: true}, vmmtest.Busybox(t)))(t)
}

// customer makes a tenant, which is deleted with all that it has when the test ends.
func (n *testNode) customer(t testing.TB, name string, quota api.Quota) customer {
	t.Helper()
	must(n.CreateTenant(t.Context(), api.CreateTenantRequest{Name: name, Quota: quota}))(t)
	t.Cleanup(func() {
		if t.Failed() {
			return
		}
		if err := n.DeleteTenant(context.Background(), name); api.CodeOf(err) != api.CodeTenantNotFound {
			check(t, err)
			n.awaitNoTenant(t, name)
		}
	})
	return customer{name: name, operator: n}.withKey(t, api.ScopeTenant)
}

// withKey is the same tenant with a new key.
func (c customer) withKey(t testing.TB, scope api.Scope) customer {
	t.Helper()
	key := must(c.operator.AsTenant(c.name).CreateKey(t.Context(), api.CreateKeyRequest{Scope: scope}))(t)
	// With no process, it leaves its sandboxes to the tenant's deletion.
	c.testNode = &testNode{Client: must(api.NewClient(c.operator.url, key.Secret))(t), url: c.operator.url, key: key.Secret, bin: c.operator.bin}
	c.keyID = key.ID
	return c
}

func (c customer) update(t testing.TB, request api.UpdateTenantRequest) {
	t.Helper()
	must(c.operator.UpdateTenant(t.Context(), c.name, request))(t)
}

func (c customer) limit(t testing.TB, most api.Holdings) {
	t.Helper()
	c.update(t, api.UpdateTenantRequest{Quota: &api.Quota{Holdings: most}})
}

func (c customer) used(t testing.TB) api.Holdings {
	t.Helper()
	return must(c.operator.GetTenant(t.Context(), c.name))(t).Used
}

// seenByOperator is one of the tenant's sandboxes, for the operator to act on.
func (c customer) seenByOperator(b box) box {
	b.node = &testNode{Client: c.operator.AsTenant(c.name)}
	return b
}

func (n *testNode) awaitNoTenant(t testing.TB, name string) {
	t.Helper()
	eventually(t, func() error {
		if tenant, err := n.GetTenant(context.Background(), name); api.CodeOf(err) != api.CodeTenantNotFound {
			return fmt.Errorf("the tenant is still there: %+v, %w", tenant, err)
		}
		return nil
	})
}

// objectsOf lists what the store has under a tenant's prefix.
func (n *testNode) objectsOf(tenant string) (paths []string) {
	for path := range n.storeFiles() {
		if strings.Contains(path, "/store/tenants/"+tenant+"/") {
			paths = append(paths, path)
		}
	}
	return paths
}

func TestTenants(t *testing.T) {
	n := startPublishing(t, "")
	for name, test := range map[string]func(*testing.T, *testNode){
		"every route":          everyRouteKeepsTenantsApart,
		"revocation":           revocationEndsOpenRequests,
		"suspension":           suspensionKeepsSandboxesPaused,
		"quotas":               quotasHold,
		"request rate":         theRequestRateIsBounded,
		"published templates":  publishedTemplatesStayTheOperators,
		"private registries":   aTenantCannotPullFromThisHost,
		"command line":         tenantsFromTheCommandLine,
		"private bakes (slow)": eachTenantGetsItsOwnBake,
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

// race runs attempt several times at once, and counts those that no quota refused.
func race(t *testing.T, times int, attempt func(i int) error) int {
	var won atomic.Int32
	var racing sync.WaitGroup
	for i := range times {
		racing.Go(func() {
			if err := attempt(i); err == nil {
				won.Add(1)
			} else if api.CodeOf(err) != api.CodeQuotaExceeded {
				t.Errorf("attempt %d: %v", i, err)
			}
		})
	}
	racing.Wait()
	return int(won.Load())
}

func quotasHold(t *testing.T, n *testNode) {
	ctx := t.Context()
	c := n.customer(t, "bounded", api.Quota{Holdings: api.Holdings{Running: 2}})
	paused := c.create(t, api.CreateRequest{Lifecycle: api.Lifecycle{AutoResume: true}})
	paused.pause(api.PauseRequest{})
	onePause := c.used(t).StoredBytes
	wantError(t, failure(c.Fork(ctx, paused.ID, api.ForkRequest{Count: 3})), api.CodeQuotaExceeded, "running sandboxes is 2")
	equal(t, "the winners", race(t, 8, func(i int) error {
		if i%2 == 0 {
			return failure(c.Fork(ctx, paused.ID, api.ForkRequest{}))
		}
		return failure(c.CreateSandbox(ctx, api.CreateRequest{Template: busybox}))
	}), 2)
	equal(t, "what is in use", c.used(t), api.Holdings{Running: 2, CPUs: 2, MemoryBytes: 256 << 20, StoredBytes: onePause})
	for name, quota := range map[string]api.Holdings{"running": {Running: 2}, "vCPUs": {CPUs: 2}, "memory": {MemoryBytes: 300 << 20}} {
		c.limit(t, quota)
		wantError(t, failure(c.Resume(ctx, paused.ID, api.ResumeRequest{})), api.CodeQuotaExceeded, name)
		wantError(t, failure(paused.exec(api.ExecRequest{Shell: "true"})), api.CodeQuotaExceeded, name)
	}

	c.limit(t, api.Holdings{StoredBytes: 2*onePause + 4096})
	equal(t, "the checkpoints that fit", race(t, 3, func(int) error { return failure(c.CreateCheckpoint(ctx, paused.ID, api.CheckpointRequest{})) }), 1)
	running := c.own(t, must(c.ListSandboxes(ctx, api.ListOptions{State: api.StateRunning}))(t).Sandboxes[0])
	wantError(t, failure(c.Pause(ctx, running.ID, api.PauseRequest{})), api.CodeQuotaExceeded, "stored bytes")
	running.expect("echo thawed", "thawed")
	fromCheckpoint := api.BuildRequest{Name: "kept", Checkpoint: &api.CheckpointRef{Sandbox: paused.ID, Checkpoint: api.LatestCheckpoint}}
	wantError(t, failure(c.BuildTemplate(ctx, fromCheckpoint, nil, nil)), api.CodeQuotaExceeded, "stored bytes")
	// The node's own pause goes through, and then nothing new does.
	must(c.UpdateSandbox(ctx, running.ID, api.UpdateRequest{TimeoutSeconds: new(int64(1)), OnTimeout: new(api.OnTimeoutPause)}))(t)
	running.await(api.StatePaused)
	wantError(t, failure(c.CreateSandbox(ctx, api.CreateRequest{Template: busybox})), api.CodeQuotaExceeded, "stored bytes")
	for _, s := range must(c.ListSandboxes(ctx, api.ListOptions{}))(t).Sandboxes {
		check(t, c.DeleteSandbox(ctx, s.ID))
	}

	// A build holds its place while its image is still arriving.
	c.limit(t, api.Holdings{Builds: 1})
	image, sending := io.Pipe()
	first := make(chan error)
	go func() { first <- failure(c.BuildTemplate(ctx, api.BuildRequest{Name: "first"}, image, nil)) }()
	must(sending.Write(make([]byte, 64<<10)))(t)
	awaitUsed := func(want api.Holdings) {
		eventually(t, func() error {
			if used := c.used(t); used != want {
				return fmt.Errorf("%+v is in use, want %+v", used, want)
			}
			return nil
		})
	}
	awaitUsed(api.Holdings{Builds: 1, CPUs: 1, MemoryBytes: 128 << 20})
	wantError(t, failure(c.bake(t, api.BuildRequest{Name: "second"}, vmmtest.Busybox(t))), api.CodeQuotaExceeded, "builds")
	sending.CloseWithError(io.ErrClosedPipe)
	<-first
	awaitUsed(api.Holdings{})
}

func theRequestRateIsBounded(t *testing.T, n *testNode) {
	c := n.customer(t, "hasty", api.Quota{RequestsPerMinute: 1})
	var refused reply
	eventually(t, func() error {
		if refused = n.ask(t, c.key, http.MethodGet, "/v1/node", ""); refused.status != http.StatusTooManyRequests {
			return fmt.Errorf("the answer is %+v", refused)
		}
		return nil
	})
	wantText(t, refused.body, string(api.CodeRateLimited), `"retry_after_seconds":`+refused.retryAfter+"}")
	must(n.AsTenant(c.name).Node(t.Context()))(t)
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
	testenv.Slow(t)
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
