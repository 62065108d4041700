package testimage

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"syscall"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/registry"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"golang.org/x/crypto/bcrypt"

	"github.com/kilnvm/kiln/test/testenv"
)

// Registry is a registry on loopback that lives until its test ends.
type Registry struct {
	Host string // with the port

	// Only a secure registry has these.
	CAFile, Username, Password string

	roots *x509.CertPool
}

// MemoryRegistry starts a registry within the test's process. Unless wrap is
// nil, requests go to the handler that it puts in front.
func MemoryRegistry(t testing.TB, wrap func(http.Handler) http.Handler) *Registry {
	handler := registry.New(registry.Logger(log.New(io.Discard, "", 0)))
	if wrap != nil {
		handler = wrap(handler)
	}
	server := httptest.NewServer(handler)
	t.Cleanup(server.Close)
	return &Registry{Host: server.Listener.Addr().String()}
}

// StartRegistry starts Debian's docker-registry, with plain HTTP and no login.
func StartRegistry(t testing.TB) *Registry {
	t.Helper()
	r := &Registry{}
	r.start(t, t.TempDir(), "")
	return r
}

// StartSecureRegistry starts Debian's docker-registry with a certificate of its
// own and a password.
func StartSecureRegistry(t testing.TB) *Registry {
	t.Helper()
	dir := t.TempDir()
	r := &Registry{CAFile: filepath.Join(dir, "ca.crt"), Username: "tester", Password: rand.Text(), roots: x509.NewCertPool()}
	key, err := ecdsa.GenerateKey(elliptic.P256(), rand.Reader)
	check(t, err)
	template := &x509.Certificate{
		Subject: pkix.Name{CommonName: "test registry"}, IPAddresses: []net.IP{net.IPv4(127, 0, 0, 1)},
		NotBefore: time.Now().Add(-time.Hour), NotAfter: time.Now().Add(24 * time.Hour),
		IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign | x509.KeyUsageDigitalSignature,
	}
	certDER, err := x509.CreateCertificate(rand.Reader, template, template, key.Public(), key)
	check(t, err)
	keyDER, err := x509.MarshalPKCS8PrivateKey(key)
	check(t, err)
	hash, err := bcrypt.GenerateFromPassword([]byte(r.Password), bcrypt.MinCost)
	check(t, err)
	cert := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: certDER})
	r.roots.AppendCertsFromPEM(cert)
	check(t, os.WriteFile(r.CAFile, cert, 0o644))
	check(t, os.WriteFile(filepath.Join(dir, "key.pem"), pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: keyDER}), 0o600))
	check(t, os.WriteFile(filepath.Join(dir, "htpasswd"), fmt.Appendf(nil, "%s:%s\n", r.Username, hash), 0o600))
	r.start(t, dir, "  tls: {certificate: ca.crt, key: key.pem}\nauth:\n  htpasswd: {realm: test, path: htpasswd}\n")
	return r
}

var listening = regexp.MustCompile(`listening on (127\.0\.0\.1:\d+)\D`)

// start runs the server in dir. The settings continue its http section.
func (r *Registry) start(t testing.TB, dir, settings string) {
	t.Helper()
	config := fmt.Sprintf("version: 0.1\nstorage:\n  filesystem: {rootdirectory: %q}\nhttp:\n  addr: 127.0.0.1:0\n%s", filepath.Join(dir, "data"), settings)
	check(t, os.WriteFile(filepath.Join(dir, "config.yml"), []byte(config), 0o644))
	logFile, err := os.Create(filepath.Join(dir, "log"))
	check(t, err)
	defer logFile.Close()
	cmd := exec.Command(testenv.Program(t, "docker-registry"), "serve", "config.yml")
	cmd.Dir, cmd.Stdout, cmd.Stderr = dir, logFile, logFile
	cmd.Env = []string{} // REGISTRY_* variables would override the file
	cmd.SysProcAttr = &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
	check(t, cmd.Start())
	exited := make(chan struct{})
	go func() {
		_ = cmd.Wait()
		close(exited)
	}()
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		<-exited
	})
	for deadline, over := time.After(2*time.Minute), false; ; {
		output, err := os.ReadFile(logFile.Name())
		check(t, err)
		if over {
			t.Fatalf("docker-registry did not start:\n%s", output)
		}
		if m := listening.FindSubmatch(output); m != nil {
			r.Host = string(m[1])
			return
		}
		select {
		case <-time.After(20 * time.Millisecond):
		case <-exited:
			over = true
		case <-deadline:
			over = true
		}
	}
}

// Push uploads an image or an index under a name such as "team/app:v1", and
// returns its full reference.
func (r *Registry) Push(t testing.TB, repoTag string, what remote.Taggable) string {
	t.Helper()
	full := r.Host + "/" + repoTag
	ref, err := name.ParseReference(full)
	check(t, err)
	transport := &http.Transport{TLSClientConfig: &tls.Config{RootCAs: r.roots}}
	defer transport.CloseIdleConnections()
	auth := authn.FromConfig(authn.AuthConfig{Username: r.Username, Password: r.Password})
	check(t, remote.Push(ref, what, remote.WithTransport(transport), remote.WithAuth(auth)))
	return full
}

// PushLayout is Push for the first image of the OCI layout in dir.
func (r *Registry) PushLayout(t testing.TB, repoTag, dir string) string {
	t.Helper()
	index, err := layout.ImageIndexFromPath(dir)
	check(t, err)
	manifest, err := index.IndexManifest()
	check(t, err)
	if len(manifest.Manifests) == 0 {
		t.Fatalf("%s holds no image", dir)
	}
	im, err := index.Image(manifest.Manifests[0].Digest)
	check(t, err)
	return r.Push(t, repoTag, im)
}
