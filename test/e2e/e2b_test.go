package e2e

import (
	"crypto/x509"
	"embed"
	"fmt"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/test/testenv"
)

// The scripts are embedded, since the lab has no checkout.
//
//go:embed testdata/sdk/*.py testdata/sdk/*.mjs
var sdkScripts embed.FS

// sdkFolder returns where test/sdk/install.sh has put E2B's SDKs.
func sdkFolder(t testing.TB) string {
	t.Helper()
	testenv.Guests(t)
	testenv.Slow(t)
	folder := os.Getenv("KILN_TEST_SDK")
	if folder == "" {
		t.Skip("needs E2B's SDKs: run `make test-sdk`")
	}
	return folder
}

// sdk runs a shell command among the scripts, set up as a user would, and returns its output.
func (n *testNode) sdk(t testing.TB, command string, env ...string) string {
	t.Helper()
	folder, dir := sdkFolder(t), t.TempDir()
	check(t, os.CopyFS(dir, must(fs.Sub(sdkScripts, "testdata/sdk"))(t)))
	check(t, os.Symlink(filepath.Join(folder, "node_modules"), filepath.Join(dir, "node_modules")))
	cmd := exec.CommandContext(t.Context(), "sh", "-ec", `variables=$(kiln env); eval "$variables"; `+command)
	cmd.Dir, cmd.Env = dir, []string{
		"KILN_URL=" + n.url, "KILN_API_KEY=" + n.key, "HOME=" + dir, "TMPDIR=" + dir, "NO_UPDATE_NOTIFIER=1", "NO_COLOR=1",
		fmt.Sprintf("PATH=%s/bin:%[1]s/node_modules/.bin:%s:/usr/bin:/bin", folder, filepath.Dir(n.bin)),
	}
	cmd.Env = append(cmd.Env, env...)
	output, err := cmd.CombinedOutput()
	if t.Logf("$ %s\n%s", command, output); err != nil {
		t.Fatal(err)
	}
	return string(output)
}

const unittest = "python -m unittest -v "

func TestE2BPythonSDK(t *testing.T) {
	sdkFolder(t)
	withBase(t).sdk(t, unittest+"test_sandbox test_refusals test_template test_field_cases test_volumes")
}

func TestE2BJavaScriptSDK(t *testing.T) {
	sdkFolder(t)
	withBase(t).sdk(t, "node --test sandbox.test.mjs")
}

func TestE2BCommandLine(t *testing.T) {
	sdkFolder(t)
	n := withBase(t)
	b := n.own(t, api.Sandbox{ID: strings.TrimSpace(n.sdk(t, "e2b sandbox create base --detach"))})
	equal(t, "the template", b.get().Template, "base")
	wantText(t, n.sdk(t, "e2b sandbox list"), b.ID)
	wantText(t, n.sdk(t, "e2b template list"), "base")
	wantText(t, n.sdk(t, "e2b sandbox exec "+b.ID+" 'echo $((6 * 7))'"), "42")
	wantText(t, n.sdk(t, "e2b sandbox logs "+b.ID), "echo $((6 * 7))")
	n.sdk(t, "e2b sandbox kill "+b.ID)
	wantError(t, failure(n.GetSandbox(t.Context(), b.ID)), api.CodeSandboxNotFound)
}

func TestE2BCodeInterpreter(t *testing.T) {
	sdkFolder(t)
	n := shared(t)
	build := n.command(t.Context(), "template", "code-interpreter")
	build.Stdout, build.Stderr = t.Output(), t.Output()
	check(t, build.Run())
	n.sdk(t, unittest+"test_interpreter")

	// A tenant's first create needs no bake, and its cells trust its own CA.
	must(n.CreateTenant(t.Context(), api.CreateTenantRequest{Name: "newcomer"}))(t)
	newcomer := n.AsTenant("newcomer")
	first := must(newcomer.CreateSandbox(t.Context(), api.CreateRequest{Template: api.InterpreterTemplate, NoWait: true}))(t)
	const roots = "cat $NODE_EXTRA_CA_CERTS"
	if theirs := must(newcomer.Exec(t.Context(), first.ID, api.ExecRequest{Shell: roots}))(t).Stdout; strings.Contains(theirs, n.create(t, api.CreateRequest{}).sh(roots)) {
		t.Error("the newcomer has the operator's CA")
	}
	check(t, newcomer.DeleteSandbox(t.Context(), first.ID))
	n.sdk(t, "node --test interpreter.test.mjs")
}

func (n *testNode) bakeBase(t testing.TB) {
	t.Helper()
	image := must(template.BaseImage(t.Context(), template.BaseOptions{}))(t)
	must(n.bake(t, api.BuildRequest{Name: "base", Size: api.Size{MemoryBytes: 256 << 20}}, image))(t)
}

func TestE2BWithAPrivateCA(t *testing.T) {
	sdkFolder(t)
	n := newNode(t, "")
	certificate, _ := n.startWithTLS(t, x509.NewCertPool())
	n.bakeBase(t)
	wantText(t, n.sdk(t, `SSL_CERT_FILE=$KILN_CA_FILE python -c 'import e2b
with e2b.Sandbox.create(request_timeout=900) as box: print(box.commands.run("echo $((6 * 7))", timeout=900).stdout)'
		node --input-type=module -e 'import { Sandbox } from "e2b"
const box = await Sandbox.create({ requestTimeoutMs: 900000 })
console.log((await box.commands.run("echo $((6 * 9))", { timeoutMs: 900000 })).stdout)
await box.kill()'`, "KILN_CA_FILE="+certificate), "42\n", "54\n")
}

func TestE2BNetworkRulesAndSecrets(t *testing.T) {
	sdkFolder(t)
	w, token := newWorld(t), madeUpToken()
	site := startTokenSite(t, w, token)
	n := w.newNode(t, fmt.Sprintf("[secrets]\nca_file = %q\n", site.caFile))
	n.config += fmt.Sprintf("[identity]\nissuer = %q\n", n.url)
	n.start(t)
	n.bakeBase(t)
	heard := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, site.last().credential) }))
	defer heard.Close()
	n.sdk(t, unittest+"test_network", "SITE_TOKEN="+token, "LAST_HEARD="+heard.URL)
	if strings.Contains(n.log(), token) {
		t.Error("the node's log has the secret")
	}
}

// The node that the SDKs call is cordoned, so it never has their sandboxes.
func TestFleetServesE2BThroughAnotherNode(t *testing.T) {
	longFleetTest(t)
	sdkFolder(t)
	f := newFleet(t, "", "")
	f.start(t)
	f.b.bakeBase(t)
	f.a.cli(t, "cluster", "cordon", f.a.id)
	equal(t, "the node of a new sandbox", f.a.create(t, api.CreateRequest{Template: "base"}).Node, f.b.id)
	f.a.sdk(t, unittest+"test_sandbox test_volumes")
	f.a.sdk(t, "node --test sandbox.test.mjs")
}
