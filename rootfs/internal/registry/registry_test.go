package registry

import (
	"encoding/pem"
	"errors"
	"net/http"
	"net/http/httptest"
	"net/netip"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/rootfs/internal/fault"
	"github.com/kilnvm/kiln/rootfs/internal/layercache"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func pull(t *testing.T, server *httptest.Server, dockerDir string, patience time.Duration) error {
	cache, err := layercache.Open(t.TempDir(), 0)
	must(t, err)
	ref, err := Parse(server.Listener.Addr().String() + "/app")
	must(t, err)
	c := &Client{Anonymous: true, DockerDir: dockerDir, Cache: cache, Patience: patience, Note: func(string) {}}
	_, err = c.Pull(t.Context(), ref)
	return err
}

func TestSilentRegistryFails(t *testing.T) {
	server := httptest.NewServer(http.HandlerFunc(func(_ http.ResponseWriter, r *http.Request) { <-r.Context().Done() }))
	defer server.Close()
	if err := pull(t, server, t.TempDir(), 100*time.Millisecond); err == nil || !strings.Contains(err.Error(), "did not answer") {
		t.Errorf("got %v", err)
	}
}

func TestDockerCertificates(t *testing.T) {
	server := httptest.NewTLSServer(http.NotFoundHandler())
	defer server.Close()
	dir := t.TempDir()
	certs := filepath.Join(dir, "certs.d", server.Listener.Addr().String())
	must(t, os.MkdirAll(certs, 0o755))
	must(t, os.WriteFile(certs+"/ca.crt", pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o644))
	if err := pull(t, server, dir, time.Minute); !errors.Is(err, fault.ErrNotFound) {
		t.Errorf("got %v, want the server's own answer", err)
	}
}

func TestDaemonConfig(t *testing.T) {
	c := &Client{DockerDir: t.TempDir()}
	config := "\ufeff" + `{"registry-mirrors":["https://m.example/v2/hub/","10.1.2.3:5000"],"insecure-registries":["10.0.0.0/8"]}` + "\r\n"
	must(t, os.WriteFile(c.DockerDir+"/daemon.json", []byte(config), 0o644))
	ref, err := Parse("debian")
	must(t, err)
	got, err := c.endpoints(ref.Context())
	if want := []endpoint{
		{host: "m.example", repo: "hub/library/debian", mirror: true},
		{host: "10.1.2.3:5000", repo: "library/debian", mirror: true, plainHTTP: true, skipVerify: true},
		{host: "index.docker.io", repo: "library/debian"},
	}; !slices.Equal(got, want) {
		t.Errorf("got %+v (%v), want %+v", got, err, want)
	}
	c.StrictTLS = true
	if got, err = c.endpoints(ref.Context()); err != nil || got[1].plainHTTP || got[1].skipVerify {
		t.Errorf("with StrictTLS, got %+v (%v)", got, err)
	}
}

// The addresses are only judged; none is dialled.
func TestCheckAddress(t *testing.T) {
	for addr, allowed := range map[string]bool{"192.0.2.1": true, "10.0.0.1": true, "127.0.0.1": false, "::": false, "::ffff:169.254.0.1": false, "fe80::1%x": false} {
		if err := checkAddress(netip.MustParseAddr(addr), false); (err == nil) != allowed {
			t.Errorf("%s: got %v", addr, err)
		}
	}
}
