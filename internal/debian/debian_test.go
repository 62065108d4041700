package debian

import (
	"bytes"
	"io"
	"maps"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/debian/debiantest"
)

var hello = debiantest.Package{
	Name: "hello", Version: "1.10-1", Depends: "libc6 (>= 2.34), a | b",
	Files: map[string][]byte{"/usr/bin/hello": []byte("new"), "/etc/hello": {}},
}

// fetch returns the files of hello, and checks that nothing is left on disk.
func fetch(t *testing.T) (map[string][]byte, error) {
	t.Helper()
	scratch := t.TempDir()
	defer func() {
		if left, _ := os.ReadDir(scratch); len(left) > 0 {
			t.Errorf("left behind: %v", left)
		}
	}()
	a, err := Open(t.Context(), "amd64", scratch, nil)
	if err != nil {
		return nil, err
	}
	p, err := a.Package("hello")
	if err != nil {
		return nil, err
	}
	if want := []string{"libc6", "a"}; !slices.Equal(p.Depends, want) {
		t.Errorf("Depends = %q, want %q", p.Depends, want)
	}
	files := map[string][]byte{}
	return files, a.Walk(t.Context(), p, func(name string, content io.Reader) (err error) {
		files[name], err = io.ReadAll(content)
		return err
	})
}

func wantError(t *testing.T, err error, text string) {
	t.Helper()
	if (err == nil) != (text == "") || err != nil && !strings.Contains(err.Error(), text) {
		t.Fatalf("error = %v, want %q", err, text)
	}
}

func TestFetchesTheNewestVersion(t *testing.T) {
	debiantest.Serve(t, debiantest.Package{Name: "hello", Version: "1.9-1"}, hello,
		debiantest.Package{Name: "hello", Version: "1.10~rc1-1"}, debiantest.Package{Name: "hello-doc", Version: "2"})
	files, err := fetch(t)
	if err != nil || !maps.EqualFunc(files, hello.Files, bytes.Equal) {
		t.Fatalf("got %q, %v", files, err)
	}
}

func TestEveryLinkOfTheChainIsChecked(t *testing.T) {
	flip := func(b []byte) []byte { b[len(b)/2] ^= 1; return b }
	for name, c := range map[string]struct {
		path   string
		change func([]byte) []byte
		fields string
		want   string
	}{
		"edited release": {path: debiantest.ReleasePath, want: "does not verify",
			change: func(b []byte) []byte { return bytes.Replace(b, []byte("Codename"), []byte("A: b\nCodename"), 1) }},
		"login page":     {path: debiantest.ReleasePath, want: "not a signed", change: func([]byte) []byte { return []byte("<html>") }},
		"another suite":  {fields: "Codename: sid\n", want: `for "sid"`},
		"expired":        {fields: "Codename: trixie\nValid-Until: Sat, 01 Jan 2000 00:00:00 UTC\n", want: "expired on 2000-01-01"},
		"edited index":   {path: debiantest.IndexPath, change: flip, want: "wrong checksum"},
		"edited package": {path: "/pool/hello_1.10-1.deb", change: flip, want: "wrong checksum"},
	} {
		t.Run(name, func(t *testing.T) {
			m := debiantest.Serve(t, hello)
			if c.fields != "" {
				m.Sign(t, c.fields)
			} else {
				m.Edit(c.path, c.change)
			}
			files, err := fetch(t)
			wantError(t, err, c.want)
			if len(files) > 0 {
				t.Errorf("unverified files were unpacked: %q", files)
			}
		})
	}
}

func TestMissingPackage(t *testing.T) {
	debiantest.Serve(t)
	_, err := fetch(t)
	wantError(t, err, "no package hello")
}

// serveTLS moves the mirror behind HTTPS that this process trusts.
func serveTLS(t *testing.T, m *debiantest.Mirror) {
	server := httptest.NewTLSServer(m)
	original := http.DefaultTransport
	http.DefaultTransport = server.Client().Transport
	t.Cleanup(func() { http.DefaultTransport = original; server.Close() })
	t.Setenv("KILN_DEBIAN_MIRROR", server.URL+"/")
}

func useSystemKeyring(t *testing.T, path string) {
	original := systemKeyring
	systemKeyring = path
	t.Cleanup(func() { systemKeyring = original })
	t.Setenv("KILN_DEBIAN_KEYRING", "")
}

func TestHTTPSStandsInOnlyForAMissingKey(t *testing.T) {
	_, old := debiantest.NewKey(t, "11/bullseye")
	_, current := debiantest.NewKey(t, "13/trixie")
	absent := filepath.Join(t.TempDir(), "absent")
	for name, c := range map[string]struct {
		keyring string
		https   bool
		want    string
	}{
		"no keyring, HTTPS":    {absent, true, ""},
		"old keyring, HTTPS":   {old, true, ""},
		"no keyring, HTTP":     {absent, false, "not HTTPS"},
		"old keyring, HTTP":    {old, false, "not HTTPS"},
		"another's key, HTTPS": {current, true, "does not verify"},
	} {
		t.Run(name, func(t *testing.T) {
			m := debiantest.Serve(t, hello)
			if c.https {
				serveTLS(t, m)
			}
			useSystemKeyring(t, c.keyring)
			_, err := fetch(t)
			wantError(t, err, c.want)
		})
	}
}

func TestKeyringComesFromTheMirrorOnlyIfTheHostHasNone(t *testing.T) {
	m := debiantest.Serve(t, debiantest.Package{Name: "debian-archive-keyring", Version: "1",
		Files: map[string][]byte{"/usr/share/keyrings/debian-archive-keyring.pgp": []byte("keys")}})
	own, _ := os.ReadFile(m.Keyring)
	if got, err := Keyring(t.Context(), t.TempDir(), nil); err != nil || !bytes.Equal(got, own) || m.Requests() > 0 {
		t.Fatalf("with a keyring: %q, %v after %d requests", got, err, m.Requests())
	}
	serveTLS(t, m)
	useSystemKeyring(t, filepath.Join(t.TempDir(), "absent"))
	if got, err := Keyring(t.Context(), t.TempDir(), nil); err != nil || string(got) != "keys" {
		t.Fatalf("without: %q, %v", got, err)
	}
}
