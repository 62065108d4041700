// Package debiantest serves a small signed Debian mirror on loopback.
package debiantest

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"crypto/sha256"
	"fmt"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/ProtonMail/go-crypto/openpgp"
	"github.com/ProtonMail/go-crypto/openpgp/clearsign"
	"github.com/ProtonMail/go-crypto/openpgp/packet"

	"github.com/kilnvm/kiln/test/testenv"
)

// Paths on the mirror.
const (
	ReleasePath = "/dists/trixie/InRelease"
	IndexPath   = "/dists/trixie/main/binary-amd64/Packages.gz"
)

// A Package is served at /pool/NAME_VERSION.deb.
type Package struct {
	Name, Version, Depends string
	// Files maps absolute names to contents.
	Files map[string][]byte
}

// A Mirror is a running server.
type Mirror struct {
	// Keyring is the path of the key that signed the mirror.
	Keyring string

	key      *openpgp.Entity
	mu       sync.Mutex
	files    map[string][]byte
	requests int
}

// Serve starts a mirror, and points KILN_DEBIAN_MIRROR and KILN_DEBIAN_KEYRING
// at it for the rest of the test.
func Serve(t *testing.T, packages ...Package) *Mirror {
	t.Helper()
	m := &Mirror{files: map[string][]byte{}}
	m.key, m.Keyring = NewKey(t, "13/trixie")
	var index bytes.Buffer
	for _, p := range packages {
		name, deb := fmt.Sprintf("pool/%s_%s.deb", p.Name, p.Version), p.deb(t)
		m.files["/"+name] = deb
		fmt.Fprintf(&index, "Package: %s\nVersion: %s\nDepends: %s\nDescription: short\n Filename: only prose\nFilename: %s\nSize: %d\nSHA256: %x\n\n",
			p.Name, p.Version, p.Depends, name, len(deb), sha256.Sum256(deb))
	}
	var packed bytes.Buffer
	fill(t, gzip.NewWriter(&packed), index.Bytes())
	m.files[IndexPath] = packed.Bytes()
	m.Sign(t, "Codename: trixie\n")

	server := httptest.NewServer(m)
	t.Cleanup(server.Close)
	t.Setenv("KILN_DEBIAN_MIRROR", server.URL)
	t.Setenv("KILN_DEBIAN_KEYRING", m.Keyring)
	return m
}

// NewKey makes a signing key, and a keyring file with its public half.
func NewKey(t *testing.T, comment string) (key *openpgp.Entity, keyring string) {
	t.Helper()
	key, err := openpgp.NewEntity("Test archive", comment, "archive@example.com", &packet.Config{Algorithm: packet.PubKeyAlgoEdDSA})
	check(t, err)
	var public bytes.Buffer
	check(t, key.Serialize(&public))
	keyring = filepath.Join(t.TempDir(), "keyring.gpg")
	check(t, os.WriteFile(keyring, public.Bytes(), 0o644))
	return key, keyring
}

// Sign publishes an InRelease with the given fields and the index's digest.
func (m *Mirror) Sign(t *testing.T, fields string) {
	t.Helper()
	m.mu.Lock()
	defer m.mu.Unlock()
	var signed bytes.Buffer
	w, err := clearsign.Encode(&signed, m.key.PrivateKey, nil)
	check(t, err)
	index := m.files[IndexPath]
	fill(t, w, fmt.Appendf(nil, "%sSHA256:\n %x %d main/binary-amd64/Packages.gz\n", fields, sha256.Sum256(index), len(index)))
	m.files[ReleasePath] = signed.Bytes()
}

// Edit replaces a file with what change makes of it, and signs nothing anew.
func (m *Mirror) Edit(path string, change func([]byte) []byte) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.files[path] = change(slices.Clone(m.files[path]))
}

// Requests returns how many requests have come so far.
func (m *Mirror) Requests() int {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.requests
}

func (m *Mirror) ServeHTTP(w http.ResponseWriter, r *http.Request) {
	m.mu.Lock()
	m.requests++
	content, ok := m.files[r.URL.Path]
	m.mu.Unlock()
	if !ok {
		http.NotFound(w, r)
		return
	}
	_, _ = w.Write(content)
}

func (p Package) deb(t *testing.T) []byte {
	deb := []byte("!<arch>\n")
	member := func(name string, content []byte) {
		deb = fmt.Appendf(deb, "%-16s%-12d%-6d%-6d%-8s%-10d`\n%s", name, 0, 0, 0, "100644", len(content), content)
		if len(content)%2 == 1 {
			deb = append(deb, '\n')
		}
	}
	member("debian-binary", []byte("2.0\n"))
	member("control.tar", []byte("odd"))
	member("data.tar.xz", XZ(t, Tar(t, p.Files)))
	return deb
}

// Tar archives files, which are keyed by absolute name.
func Tar(t *testing.T, files map[string][]byte) []byte {
	t.Helper()
	var out bytes.Buffer
	w := tar.NewWriter(&out)
	for _, name := range slices.Sorted(maps.Keys(files)) {
		check(t, w.WriteHeader(&tar.Header{Name: "." + name, Mode: 0o644, Size: int64(len(files[name]))}))
		_, err := w.Write(files[name])
		check(t, err)
	}
	check(t, w.Close())
	return out.Bytes()
}

// XZ compresses content.
func XZ(t *testing.T, content []byte) []byte {
	t.Helper()
	cmd := exec.Command(testenv.Program(t, "xz"), "-0")
	cmd.Stdin = bytes.NewReader(content)
	packed, err := cmd.Output()
	check(t, err)
	return packed
}

func fill(t *testing.T, w io.WriteCloser, content []byte) {
	t.Helper()
	_, err := w.Write(content)
	check(t, err)
	check(t, w.Close())
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}
