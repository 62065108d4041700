package e2e

import (
	"archive/zip"
	"bytes"
	"compress/zlib"
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha1"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"io"
	"log"
	"net/http"
	"net/http/cgi"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/debian/debiantest"
)

// A siteAuthority is a certificate that signs itself, and a file for those who trust it.
type siteAuthority struct {
	file        string
	certificate tls.Certificate
}

func newSiteAuthority(t testing.TB, names ...string) siteAuthority {
	key := must(ecdsa.GenerateKey(elliptic.P256(), rand.Reader))(t)
	self := &x509.Certificate{DNSNames: names, NotAfter: time.Now().Add(24 * time.Hour), IsCA: true, BasicConstraintsValid: true}
	self.Subject.CommonName = "test site"
	der := must(x509.CreateCertificate(rand.Reader, self, self, key.Public(), key))(t)
	a := siteAuthority{filepath.Join(t.TempDir(), "ca.pem"), tls.Certificate{Certificate: [][]byte{der}, PrivateKey: key}}
	check(t, os.WriteFile(a.file, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der}), 0o644))
	return a
}

func (a siteAuthority) config() *tls.Config {
	return &tls.Config{Certificates: []tls.Certificate{a.certificate}}
}

// A tokenSite is an HTTPS server for api.test and other.test, which share one address.
// It logs every request, serves a repository each for git, pip and apt to whoever has
// its token, and echoes what it is sent at /echo.
type tokenSite struct {
	caFile string

	mu    sync.Mutex
	token string
	log   []siteRequest
}

type siteRequest struct {
	host, path    string
	authorization string // as it was sent
	credential    string // the Bearer token or the Basic password
	body          [sha256.Size]byte
}

func startTokenSite(t *testing.T, w *world, token string) *tokenSite {
	dir := t.TempDir()
	authority := newSiteAuthority(t, "api.test", "other.test")
	site := &tokenSite{caFile: authority.file, token: token}
	for _, files := range []map[string][]byte{gitRepository(t), pipRepository(t), aptRepository(t)} {
		for name, content := range files {
			check(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, name)), 0o755))
			check(t, os.WriteFile(filepath.Join(dir, name), content, 0o644))
		}
	}
	routes := http.NewServeMux()
	routes.Handle("/", http.FileServer(http.Dir(dir)))
	// Without git on this side, the client falls back on fetching plain files.
	if git, err := exec.LookPath("git"); err == nil {
		routes.Handle("/repo.git/", &cgi.Handler{Path: git, Args: []string{"http-backend"}, Env: []string{"GIT_PROJECT_ROOT=" + dir, "GIT_HTTP_EXPORT_ALL=1"}})
	}
	server := &http.Server{Handler: site.guard(routes), ErrorLog: log.New(io.Discard, "", 0), TLSConfig: authority.config()}
	listener := w.listen(t, "203.0.113.10:443")
	go func() { _ = server.ServeTLS(listener, "", "") }()
	t.Cleanup(func() { _ = server.Close() })
	w.resolve("api.test", "203.0.113.10")
	w.resolve("other.test", "203.0.113.10")
	return site
}

func (s *tokenSite) guard(routes http.Handler) http.Handler {
	return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		body, _ := io.ReadAll(r.Body)
		r.Body = io.NopCloser(bytes.NewReader(body))
		request := siteRequest{host: r.Host, path: r.URL.Path, authorization: r.Header.Get("Authorization"), body: sha256.Sum256(body)}
		request.credential = strings.TrimPrefix(request.authorization, "Bearer ")
		if _, password, ok := r.BasicAuth(); ok {
			request.credential = password
		}
		s.mu.Lock()
		s.log = append(s.log, request)
		admitted := request.credential == s.token
		s.mu.Unlock()
		switch {
		case !admitted:
			w.Header().Set("WWW-Authenticate", `Basic realm="test"`)
			http.Error(w, "refused", http.StatusUnauthorized)
		case r.URL.Path == "/echo":
			w.Header().Set("Echo", request.authorization)
			fmt.Fprintln(w, "admitted", request.credential)
		default:
			// The mux would redirect apt's "./", and apt drops its login on a redirect.
			r.URL.Path = strings.ReplaceAll(r.URL.Path, "/./", "/")
			routes.ServeHTTP(w, r)
		}
	})
}

func (s *tokenSite) admit(token string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.token = token
}

func (s *tokenSite) requests() []siteRequest {
	s.mu.Lock()
	defer s.mu.Unlock()
	return slices.Clone(s.log)
}

func (s *tokenSite) last() siteRequest {
	all := s.requests()
	return all[len(all)-1]
}

// gitRepository has one commit, with the file greeting.
func gitRepository(t *testing.T) map[string][]byte {
	files := map[string][]byte{"repo.git/HEAD": []byte("ref: refs/heads/main\n")}
	add := func(kind, content string) []byte {
		object := fmt.Sprintf("%s %d\x00%s", kind, len(content), content)
		id := sha1.Sum([]byte(object))
		var packed bytes.Buffer
		z := zlib.NewWriter(&packed)
		must(io.WriteString(z, object))(t)
		check(t, z.Close())
		files[fmt.Sprintf("repo.git/objects/%x/%x", id[:1], id[1:])] = packed.Bytes()
		return id[:]
	}
	tree := add("tree", "100644 greeting\x00"+string(add("blob", "from git\n")))
	commit := add("commit", fmt.Sprintf("tree %x\nauthor Test <test@example.com> 0 +0000\ncommitter Test <test@example.com> 0 +0000\n\nGreet\n", tree))
	files["repo.git/refs/heads/main"] = fmt.Appendf(nil, "%x\n", commit)
	files["repo.git/info/refs"] = fmt.Appendf(nil, "%x\trefs/heads/main\n", commit)
	return files
}

// pipRepository has the package greeting.
func pipRepository(t *testing.T) map[string][]byte {
	var wheel bytes.Buffer
	z := zip.NewWriter(&wheel)
	for name, content := range map[string]string{
		"greeting.py":                   "print('from pip')\n",
		"greeting-1.dist-info/METADATA": "Metadata-Version: 2.1\nName: greeting\nVersion: 1\n",
		"greeting-1.dist-info/WHEEL":    "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
		"greeting-1.dist-info/RECORD":   "",
	} {
		must(io.WriteString(must(z.Create(name))(t), content))(t)
	}
	check(t, z.Close())
	const name = "greeting-1-py3-none-any.whl"
	return map[string][]byte{
		"simple/greeting/" + name:    wheel.Bytes(),
		"simple/greeting/index.html": fmt.Appendf(nil, `<!DOCTYPE html><a href="%s#sha256=%x">%[1]s</a>`, name, sha256.Sum256(wheel.Bytes())),
	}
}

// aptRepository is flat and unsigned, and has the package greeting.
func aptRepository(t *testing.T) map[string][]byte {
	deb, entry := debianPackage(t, "greeting", "1", map[string][]byte{"/etc/greeting": []byte("from apt\n")})
	return map[string][]byte{"apt/greeting.deb": deb, "apt/Packages": []byte(entry)}
}

// debianPackage returns the file NAME.deb, and its entry in an index.
func debianPackage(t *testing.T, name, version string, files map[string][]byte) (deb []byte, entry string) {
	control := fmt.Sprintf("Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: Test <test@example.com>\nDescription: test\n", name, version)
	deb = []byte("!<arch>\n")
	member := func(name string, content []byte) { // all have even lengths
		deb = fmt.Appendf(deb, "%-16s%-12d%-6d%-6d%-8s%-10d`\n%s", name, 0, 0, 0, "100644", len(content), content)
	}
	member("debian-binary", []byte("2.0\n"))
	member("control.tar", debiantest.Tar(t, map[string][]byte{"/control": []byte(control)}))
	member("data.tar", debiantest.Tar(t, files))
	return deb, fmt.Sprintf("%sFilename: %s.deb\nSize: %d\nSHA256: %x\n", control, name, len(deb), sha256.Sum256(deb))
}
