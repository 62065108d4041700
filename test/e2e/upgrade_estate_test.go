package e2e

import (
	"bufio"
	"crypto/tls"
	"crypto/x509"
	"fmt"
	"net/http"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/releases"
)

// useRelease1 has a node's next start run release 1, with its own guest agent.
func (n *testNode) useRelease1(t testing.TB) {
	n.bin = filepath.Join(must(releases.Checkout(t.Context(), 1))(t), "bin", "kiln")
}

func (n *testNode) useThisBuild(t testing.TB) { n.bin = vmmtest.Binary(t, "kiln") }

// An estate is one of each thing that a tenant can have.
type estate struct {
	owner *testNode // with the tenant's key

	running, paused, diskOnly box
	process                   string // has ended in paused, and its output is unread
}

// A secretSite is api.test, which tells whether a request had the secret's value.
type secretSite struct{ value, config string }

func startSecretSite(t testing.TB, w *world) *secretSite {
	authority := newSiteAuthority(t, "api.test")
	site := &secretSite{madeUpToken(), fmt.Sprintf("[secrets]\nca_file = %q\n", authority.file)}
	server := &http.Server{TLSConfig: authority.config(), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if r.Header.Get("Authorization") != "Bearer "+site.value {
			w.WriteHeader(http.StatusUnauthorized)
		}
	})}
	listener := w.listen(t, "203.0.113.10:443")
	go func() { _ = server.ServeTLS(listener, "", "") }()
	t.Cleanup(func() { _ = server.Close() })
	w.resolve("api.test", "203.0.113.10")
	return site
}

// makeEstate makes the tenant acme and all that it has.
func makeEstate(t testing.TB, operator *testNode, site *secretSite, placement api.Placement) *estate {
	ctx := t.Context()
	must(operator.CreateTenant(ctx, api.CreateTenantRequest{Name: "acme"}))(t)
	e := &estate{owner: customer{name: "acme", operator: operator}.withKey(t, api.ScopeTenant).testNode}
	must(e.owner.SetSecret(ctx, "TOKEN", api.SecretRequest{Value: site.value, Hosts: []string{"api.test"}}))(t)
	must(e.owner.bake(t, api.BuildRequest{Name: busybox, Tags: []string{"stable"}}, vmmtest.Busybox(t)))(t)

	e.paused = e.create(t, api.CreateRequest{Template: busybox + ":stable", Placement: placement})
	// Busybox's own TLS is too old for the node's, so the test speaks it through this relay.
	e.paused.sh(`nc -ll -p 8443 -e nc api.test 443 >/dev/null 2>&1 & echo a private file >/file`)
	e.paused.startKeeper("early")
	e.paused.checkpoint(api.CheckpointRequest{Name: "early"})
	e.paused.sh(tellKeeper("late"))
	forks := must(e.owner.Fork(ctx, e.paused.ID, api.ForkRequest{Count: 2}))(t)
	e.running, e.diskOnly = box{forks[0], e.owner, t}, box{forks[1], e.owner, t}
	e.process = e.paused.start(api.ExecRequest{Shell: "echo unread; exit 7"}).ID
	e.diskOnly.pause(api.PauseRequest{DiskOnly: true, Wait: api.DurabilityStored})
	e.paused.pause(stored)
	return e
}

func (e *estate) create(t testing.TB, request api.CreateRequest) box {
	if request.Checkpoint == nil {
		request.Secrets = []api.SecretBinding{{Secret: "TOKEN"}}
	}
	return box{*must(e.owner.CreateSandbox(t.Context(), request))(t), e.owner, t}
}

// wantAlive checks a sandbox's processes, files, placeholder and CA, and the secret's value.
func (b box) wantAlive(word string) {
	b.t.Helper()
	t := b.t
	said := strings.SplitN(b.sh(askKeeper+`; cat /file; echo "$TOKEN"; cat "$NODE_EXTRA_CA_CERTS"`), "\n", 4)
	equal(t, "the keeper's word and the file", strings.Join(said[:2], ", "), word+", a private file")
	roots := x509.NewCertPool()
	roots.AppendCertsFromPEM([]byte(said[3]))
	conn := tls.Client(must(b.node.Dial(t.Context(), b.ID, 8443))(t), &tls.Config{ServerName: "api.test", RootCAs: roots})
	defer conn.Close()
	must(fmt.Fprintf(conn, "GET / HTTP/1.1\r\nHost: api.test\r\nAuthorization: Bearer %s\r\n\r\n", said[2]))(t)
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	check(t, err)
	defer response.Body.Close()
	equal(t, "the answer to the placeholder", response.StatusCode, http.StatusOK)
}

// wantStoredWhole uses all that does not need its first host's memory, and leaves it paused.
func (e *estate) wantStoredWhole(t testing.TB) {
	t.Helper()
	paused, diskOnly := box{e.paused.Sandbox, e.owner, t}, box{e.diskOnly.Sandbox, e.owner, t}
	equal(t, "how the paused one starts", paused.resume().StartedFrom, api.StartedFromSnapshot)
	paused.wantAlive("late")
	output := collect(t, e.owner.Output(t.Context(), paused.ID, e.process, 0, true))
	equal(t, "the output that nobody had read", output.stdout.String(), "unread\n")
	check(t, e.owner.WriteFile(t.Context(), paused.ID, "/uploaded", strings.NewReader("new")))
	paused.expect("cat /uploaded", "new")

	early := e.create(t, api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: paused.ID, Checkpoint: "early"}})
	early.wantAlive("early")
	early.delete()
	paused.pause(api.PauseRequest{})

	diskOnly.resume()
	diskOnly.expect("cat /file", "a private file")
	diskOnly.pause(api.PauseRequest{DiskOnly: true})
}

// wantWhole also uses the template, and the sandbox that has been running all along.
func (e *estate) wantWhole(t testing.TB) {
	t.Helper()
	running := box{e.running.Sandbox, e.owner, t}
	running.wantAlive("late")
	running.cycle()
	running.expect(askKeeper, "late")
	e.wantStoredWhole(t)
	fresh := e.create(t, api.CreateRequest{Template: busybox + ":stable"})
	wantText(t, fresh.sh(`echo "$TOKEN"`), "kiln_secret_")
	fresh.delete()
}

// wantToGrow gives a larger size to a sandbox and a checkpoint, and a volume to a sandbox of the template.
func (e *estate) wantToGrow(t testing.TB) {
	t.Helper()
	running, size := box{e.running.Sandbox, e.owner, t}, api.Size{CPUs: 2, MemoryBytes: 384 << 20, DiskBytes: 40 << 30}
	wantError(t, running.tryResize(size), api.CodeNeedsBoot, "earlier release", "--boot")
	must(e.owner.UpdateSandbox(t.Context(), running.ID, api.UpdateRequest{Size: size, Boot: true}))(t)
	running.wantSize(size)
	running.expect("cat /file", "a private file")
	size.MemoryBytes *= 2 // from then on with no boot
	check(t, running.tryResize(size))
	running.wantSize(size)

	early := e.create(t, api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: e.paused.ID, Checkpoint: "early"}, Size: size, Boot: true})
	early.wantSize(size)
	early.expect("cat /file", "a private file")

	must(e.owner.CreateVolume(t.Context(), api.VolumeRequest{Name: "new"}))(t)
	e.create(t, api.CreateRequest{Template: busybox + ":stable", Volumes: mounting("new").Volumes}).sh("touch /v/file")
}
