package e2e

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/armor"
	"github.com/ProtonMail/go-crypto/openpgp/clearsign"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/template"
	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/debian/debiantest"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
	img "github.com/kilnvm/kiln/test/testimage"
	"github.com/kilnvm/kiln/test/workloads"
)

// harness is sdk with the programs of one of test/harnesses first in PATH. It runs in the node's
// world, where it can reach nothing else.
func (n *testNode) harness(t testing.TB, name, command string, env ...string) string {
	t.Helper()
	bin := filepath.Join(must(cache.Dir())(t), "harnesses", name, "bin")
	if _, err := os.Stat(bin); err != nil {
		t.Fatalf("%v; `make test-harnesses` installs it", err)
	}
	provider := must(filepath.Abs("../../integrations/harbor"))(t)
	command = strings.Join(n.wrapper, " ") + " " + command
	return n.sdk(t, "PATH="+bin+":$PATH; "+command, append(env, "PYTHONPATH="+provider, "PYTHONDONTWRITEBYTECODE=1", "HARBOR_TELEMETRY=0", "LITELLM_LOCAL_MODEL_COST_MAP=True")...)
}

// An internet stands in for what evaluations pull and install from: Docker Hub and PyPI.
type internet struct {
	*world
	hub       *img.Registry
	authority siteAuthority
}

func newInternet(t *testing.T) internet {
	sdkFolder(t)
	notInLab(t, "the harnesses")
	i := internet{newWorld(t), img.MemoryRegistry(t, nil), newSiteAuthority(t, "pypi.org", "download.docker.com")}
	go forwardTo(i.listen(t, "203.0.113.20:5000"), namespace{}, i.hub.Host)
	i.serve(t, "pypi.org", "203.0.113.21", pipRepository(t))
	i.push(t, "library/python:3.11-slim", must(template.BaseImage(t.Context(), template.BaseOptions{}))(t))
	i.hub.PushLayout(t, "library/busybox:1", strings.TrimPrefix(vmmtest.Busybox(t), "oci:"))
	return i
}

func (i internet) serve(t *testing.T, name, address string, files map[string][]byte) {
	i.resolve(name, address)
	server := &http.Server{TLSConfig: i.authority.config(), ErrorLog: log.New(io.Discard, "", 0), Handler: http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		for _, name := range []string{r.URL.Path[1:], r.URL.Path[1:] + "index.html"} {
			if content, ok := files[name]; ok {
				http.ServeContent(w, r, name, time.Time{}, bytes.NewReader(content))
				return
			}
		}
		http.NotFound(w, r)
	})}
	listener := i.listen(t, address+":443")
	go func() { _ = server.ServeTLS(listener, "", "") }()
	t.Cleanup(func() { _ = server.Close() })
}

// push makes one of Kiln's images as Docker Hub's are: run as root, and trusting this internet.
func (i internet) push(t *testing.T, name, ref string, more ...img.Entry) {
	index := must(layout.ImageIndexFromPath(strings.TrimPrefix(ref, "oci:")))(t)
	image := must(index.Image(must(index.IndexManifest())(t).Manifests[0].Digest))(t)
	roots := img.New(append(more, img.HostFile("etc/ssl/certs/ca-certificates.crt", i.authority.file))).V1(t)
	image = must(mutate.AppendLayers(image, must(roots.Layers())(t)...))(t)
	config := must(image.ConfigFile())(t).Config
	config.User, config.WorkingDir, config.Labels = "", "", nil
	i.hub.Push(t, name, must(mutate.Config(image, config))(t))
}

func (i internet) startNode(t *testing.T) *testNode {
	n := i.newNode(t, fmt.Sprintf(`[registries."docker.io"]
mirrors = ["http://203.0.113.20:5000"]
[secrets]
ca_file = %q
[sandbox]
memory = "256MiB"
disk = "1GiB"
start_timeout = "10m"
[builds]
memory = "512MiB"
disk = "2GiB"
`, i.authority.file))
	n.start(t)
	return n
}

func allHarnesses(t *testing.T) {
	if os.Getenv("KILN_TEST_HARNESSES") == "" {
		t.Skip("takes long under an emulator: run `make test-harnesses`")
	}
}

// This part is in CI.
func TestHarnessesQuickly(t *testing.T) {
	testenv.Slow(t)
	n := newInternet(t).startNode(t)
	n.harness(t, "harbor", unittest+"test_harbor.Quick")
	n.harness(t, "inspect", unittest+"test_inspect.Evaluation")
}

func TestHarnessHarbor(t *testing.T) {
	allHarnesses(t)
	n := newInternet(t).startNode(t)
	n.show(t, "template", "docker", "--memory=512MiB")
	n.harness(t, "harbor", unittest+"test_harbor.Tasks")
}

func TestHarnessHarborWithLittleRoom(t *testing.T) {
	allHarnesses(t)
	n := newInternet(t).startNode(t)
	n.cli(t, "tenant", "update", api.DefaultTenant, "--running=3")
	n.harness(t, "harbor", unittest+"test_harbor.Crowd")
}

func TestHarnessInspectSelfCheck(t *testing.T) {
	allHarnesses(t)
	n := newInternet(t).startNode(t)
	n.show(t, "template", "base", "--memory=1G")
	n.harness(t, "inspect", unittest+"test_inspect.SelfCheck")
}

// Inspect installs Docker's own packages on Ubuntu. Here the image has Debian's already, with
// no systemd, and the packages of those names are empty.
func TestHarnessInspectWithSeveralServices(t *testing.T) {
	allHarnesses(t)
	i := newInternet(t)
	i.relayDebian(t)
	keepDebians := img.File("etc/apt/apt.conf.d/keep", `APT::Update::Pre-Invoke { "sed -i '/^Conflicts: docker-ce/d' /var/lib/dpkg/status"; };`)
	i.push(t, "library/ubuntu:24.04", must(workloads.DockerWithoutSystemd(t.Context()))(t), keepDebians)
	i.serve(t, "download.docker.com", "203.0.113.22", dockerRepository(t))
	i.startNode(t).harness(t, "inspect", unittest+"test_inspect.Services", "BUSYBOX="+testenv.Program(t, "busybox"))
}

func dockerRepository(t *testing.T) map[string][]byte {
	const root, index = "linux/ubuntu/", "stable/binary-amd64/Packages"
	files, packages := map[string][]byte{}, []byte{}
	for _, name := range []string{"docker-ce", "docker-ce-cli", "containerd.io", "docker-buildx-plugin", "docker-compose-plugin"} {
		deb, entry := debianPackage(t, name, "5:29.5.2-1~ubuntu.24.04~noble", nil)
		files[root+name+".deb"], packages = deb, append(packages, entry+"\n"...)
	}
	key, keyring := debiantest.NewKey(t, "stand-in")
	var signed, public bytes.Buffer
	w := must(clearsign.Encode(&signed, key.PrivateKey, nil))(t)
	fmt.Fprintf(w, "Suite: noble\nComponents: stable\nArchitectures: amd64\nDate: %s\nSHA256:\n %x %d %s\n",
		time.Now().UTC().Format(time.RFC1123), sha256.Sum256(packages), len(packages), index)
	check(t, w.Close())
	w = must(armor.Encode(&public, openpgp.PublicKeyType, nil))(t)
	must(w.Write(must(os.ReadFile(keyring))(t)))(t)
	check(t, w.Close())
	files[root+"gpg"], files[root+"dists/noble/InRelease"], files[root+"dists/noble/"+index] = public.Bytes(), signed.Bytes(), packages
	return files
}

func TestHarnessSandboxClasses(t *testing.T) {
	allHarnesses(t)
	n := newInternet(t).startNode(t)
	n.show(t, "template", "base", "--memory=512MiB")
	t.Run("Deep Agents", func(t *testing.T) {
		wantText(t, n.harness(t, "deepagents", "pytest -q -rs -p no:cacheprovider -o asyncio_mode=auto test_deepagents.py"), " passed")
	})
	t.Run("OpenAI Agents", func(t *testing.T) { n.harness(t, "openai-agents", unittest+"test_openai_agents") })
	t.Run("verifiers", func(t *testing.T) { n.harness(t, "verifiers", unittest+"test_verifiers") })
	t.Run("smolagents", func(t *testing.T) {
		n.show(t, "template", "code-interpreter")
		n.harness(t, "smolagents", unittest+"test_smolagents")
	})
}
