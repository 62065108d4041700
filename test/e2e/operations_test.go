package e2e

import (
	"compress/gzip"
	"crypto/rand"
	"encoding/json"
	"fmt"
	"io"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestOperations(t *testing.T) {
	testenv.Slow(t)
	n := newNode(t, "[s3]\nsecret_key = 'a-secret-of-the-bucket'\n")
	n.args = []string{"--log-format", "json"}
	n.start(t)
	n.publishBusybox(t)
	for name, test := range map[string]func(*testing.T, *testNode){
		"the audit trail": callsAreAudited, "labels are bounded": requestsAddNoSeries, "alerts": alertsNameRealMetrics,
		"a bundle": aBundleHasNoSecret, "a build's log": aBuildsLogIsKept,
	} {
		t.Run(name, func(t *testing.T) { test(t, n) })
	}
}

func (n *testNode) audited(t testing.TB, o api.AuditOptions) (trail []api.AuditEntry) {
	for entry, err := range n.Audit(t.Context(), o) {
		check(t, err)
		trail = append(trail, entry)
	}
	return trail
}

func callsAreAudited(t *testing.T, n *testNode) {
	c, value := n.customer(t, "audited", api.Quota{}), madeUpToken()
	must(c.SetSecret(t.Context(), "KEPT", api.SecretRequest{Value: value}))(t)
	b := c.create(t, api.CreateRequest{})
	b.get()
	b.sh("echo " + value + " >/a")
	n.ask(t, c.key, http.MethodGet, "/v1/sandboxes/"+b.ID+"/files?path=/a", "", api.RequestIDHeader, "my-own.1")
	n.ask(t, c.key, http.MethodGet, "/v1/audit", "")
	n.ask(t, "", http.MethodDelete, "/v1/sandboxes/"+b.ID, "", api.RequestIDHeader, "not an id")
	n.ask(t, "", http.MethodDelete, "/sandboxes/"+b.ID, "", "X-API-Key", c.key, api.RequestIDHeader, "by-an-sdk")
	n.stop(syscall.SIGKILL)
	n.start(t)

	summary := func(o api.AuditOptions) (text string) {
		for _, e := range n.audited(t, o) {
			text += fmt.Sprint(e.Operation, " ", e.Status, e.File, ", ")
		}
		return text
	}
	equal(t, "the key's calls", summary(api.AuditOptions{Key: c.keyID}), "set-secret 200, create-sandbox 201, exec 200, read-file 200/a, read-audit 403, delete-sandbox 204, ")
	equal(t, "the sandbox's", summary(api.AuditOptions{Sandbox: b.ID}), "create-sandbox 201, exec 200, read-file 200/a, delete-sandbox 401, delete-sandbox 204, ")
	equal(t, "an SDK's", summary(api.AuditOptions{Request: "by-an-sdk"}), "delete-sandbox 204, ")
	wantText(t, n.cli(t, "audit", "--tenant", c.name, "--request", "my-own.1"), c.keyID, "127.0.0.1:", "/files  /a")

	logged := 0
	for line := range strings.Lines(n.log()) {
		var fields struct{ Request, Sandbox string }
		if check(t, json.Unmarshal([]byte(line), &fields)); fields.Request == "my-own.1" && fields.Sandbox == b.ID {
			logged++
		}
	}
	equal(t, "the log's lines with the request's id", logged, 1)
	if all := n.cli(t, "audit", "--json") + n.log(); strings.Contains(all, value) || strings.Contains(all, c.key) || strings.Contains(all, "not an id") {
		t.Errorf("a body, a key or a malformed id is kept:\n%s", all)
	}
}

func requestsAddNoSeries(t *testing.T, n *testNode) {
	round := func() int {
		word := strings.ToLower(rand.Text())
		c := n.customer(t, word, api.Quota{})
		c.create(t, api.CreateRequest{Labels: map[string]string{word: word}}).delete()
		n.ask(t, c.key, word, "/"+word, "")
		n.ask(t, c.key, http.MethodGet, "/v1/sandboxes/"+word, "")
		n.ask(t, word, http.MethodGet, "/v1/"+word, "")
		must(n.Metrics(t.Context()))(t)
		return strings.Count(string(must(n.Metrics(t.Context()))(t)), "\nkiln_")
	}
	equal(t, "the series after a second round", round(), round())
}

func alertsNameRealMetrics(t *testing.T, n *testNode) {
	notInLab(t, "promtool")
	promtool := testenv.Program(t, "promtool")
	n.create(t, api.CreateRequest{})
	metrics, name := string(must(n.Metrics(t.Context()))(t)), regexp.MustCompile(`\bkiln_[a-z_]+`)
	wantText(t, metrics, `kiln_sandboxes{state="running"} 1`)
	// The package metrics has the test of the rest, which this host need not have.
	alerts, _, _ := strings.Cut(string(must(os.ReadFile("../../docs/examples/alerts.yml"))(t)), "name: hardware")
	wantText(t, metrics, name.FindAllString(alerts, -1)...)
	manual := string(must(os.ReadFile("../../docs/operations.md"))(t))
	for _, declared := range regexp.MustCompile(`# TYPE (kiln_\w+)`).FindAllStringSubmatch(metrics, -1) {
		wantText(t, manual, "`"+declared[1]+"`")
	}
	for _, args := range []string{"check metrics", "check rules alerts.yml", "test rules alerts_test.yml"} {
		cmd := exec.CommandContext(t.Context(), promtool, strings.Fields(args)...)
		cmd.Dir, cmd.Stdin = "../../docs/examples", strings.NewReader(metrics)
		if output, err := cmd.CombinedOutput(); err != nil {
			t.Errorf("promtool %s: %v\n%s", args, err, output)
		}
	}
}

func aBundleHasNoSecret(t *testing.T, n *testNode) {
	value, file := madeUpToken(), filepath.Join(t.TempDir(), "bundle.tar.gz")
	must(n.SetSecret(t.Context(), "BUNDLED", api.SecretRequest{Value: value, Hosts: []string{"a.test"}}))(t)
	b := n.create(t, api.CreateRequest{Env: map[string]string{"A": value}, Labels: map[string]string{"a": value}})
	n.ask(t, n.key, http.MethodDelete, "/v1/keys/"+n.key, "") // the key, by mistake for its id
	n.cli(t, "doctor", "--config", filepath.Join(n.dir, "node.toml"), "--bundle", file)
	packed := must(os.Open(file))(t)
	defer packed.Close()
	text := string(must(io.ReadAll(must(gzip.NewReader(packed))(t)))(t))
	wantText(t, text, "kiln-bundle/doctor.json", "kiln_memory_bytes", "secret_key = 'REMOVED'", b.ID)
	for _, secret := range []string{value, n.key, "a-secret-of-the-bucket"} {
		if strings.Contains(text, secret) {
			t.Errorf("the bundle has %s", secret)
		}
	}
	if strings.Contains(n.cli(t, "audit"), n.key) {
		t.Error("the audit trail has a key")
	}
}

func aBuildsLogIsKept(t *testing.T, n *testNode) {
	_, log := n.build(t, "logged", project(t, map[string]string{"Dockerfile": "FROM scratch\nCOPY Dockerfile /\n"}))
	wantText(t, log, n.cli(t, "template", "logs", "-f", "logged"), "COPY Dockerfile")
	wantError(t, failure(n.BuildTemplate(t.Context(), api.BuildRequest{Name: "logged"}, nil, nil)), api.CodeInvalidRequest)
	_, stderr, status := n.kiln(t, "", "template", "logs", "logged")
	wantText(t, fmt.Sprint(status, " ", stderr), "1 kiln: a template needs an image")
}
