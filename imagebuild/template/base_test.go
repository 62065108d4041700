package template

import (
	"archive/tar"
	"bytes"
	"errors"
	"io"
	"os"
	"path"
	"path/filepath"
	"strings"
	"testing"

	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kilnvm/kiln/test/testenv"
)

// readBase returns the entries of the image in dir, and the text of those in /etc.
func readBase(t *testing.T, dir string) (headers map[string]*tar.Header, etc map[string]string) {
	t.Helper()
	must := func(err error) {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
	}
	index, err := layout.ImageIndexFromPath(dir)
	must(err)
	list, err := index.IndexManifest()
	must(err)
	image, err := index.Image(list.Manifests[0].Digest)
	must(err)
	config, err := image.ConfigFile()
	must(err)
	layers, err := image.Layers()
	must(err)
	if kind, _ := layers[0].MediaType(); len(layers) != 1 || kind != types.OCILayerZStd || config.Config.User != "user" {
		t.Errorf("%d layers of %s, config %+v", len(layers), kind, config.Config)
	}
	content, err := layers[0].Uncompressed()
	must(err)
	defer content.Close()

	headers, etc = map[string]*tar.Header{}, map[string]string{}
	for files := tar.NewReader(content); ; {
		h, err := files.Next()
		if errors.Is(err, io.EOF) {
			return headers, etc
		}
		must(err)
		name := path.Clean(h.Name)
		if headers[name] != nil {
			t.Errorf("%s is there twice", name)
		}
		if headers[name] = h; strings.HasPrefix(name, "etc/") {
			text, err := io.ReadAll(files)
			must(err)
			etc[name] = string(text)
		}
	}
}

func TestBaseLayoutKeepsNothingOfTheBuilder(t *testing.T) {
	kept := map[string]bool{
		"usr/bin/sudo": true, "usr/share/doc/git/copyright": true, "usr/lib/python3/__pycache__/a.pyc": true, "etc/resolv.conf": true,
		"usr/share/doc/git/README": false, "usr/share/man/man1/git.1.gz": false, "usr/share/locale/de/LC_MESSAGES/git.mo": false,
		"dev/null": false, "etc/apt/sources.list": false, "etc/dpkg/dpkg.cfg.d/99mmdebstrap": false,
	}
	var tree bytes.Buffer
	w := tar.NewWriter(&tree)
	for name := range kept {
		_ = w.WriteHeader(&tar.Header{Name: "./" + name, Mode: 0o4755, Gid: 42, Size: 7, PAXRecords: map[string]string{
			"SCHILY.xattr.security.selinux": "builder", "SCHILY.xattr.security.capability": "cap",
		}})
		_, _ = io.WriteString(w, "builder")
	}
	if err := w.Close(); err != nil {
		t.Fatal(err)
	}
	if err := base.writeLayout(t.TempDir(), bytes.NewReader(tree.Bytes()[:1540])); err == nil {
		t.Error("a truncated tree made an image")
	}
	dir := t.TempDir()
	if err := base.writeLayout(dir, &tree); err != nil {
		t.Fatal(err)
	}

	headers, etc := readBase(t, dir)
	for name, want := range kept {
		if got := headers[name] != nil; got != want {
			t.Errorf("%s kept: %v", name, got)
		}
	}
	if h := headers["usr/bin/sudo"]; h.Mode != 0o4755 || h.Gid != 42 || len(h.PAXRecords) != 1 || etc["etc/resolv.conf"] != "" {
		t.Errorf("sudo is %+v, resolv.conf is %q", h, etc["etc/resolv.conf"])
	}

	blobs, _ := filepath.Glob(filepath.Join(dir, "blobs", "*", "*"))
	if len(blobs) != 3 || !baseIsWhole(dir) {
		t.Fatalf("not whole, with blobs %v", blobs)
	}
	for _, blob := range blobs {
		if err := os.Rename(blob, blob+".gone"); err != nil || baseIsWhole(dir) {
			t.Errorf("whole without %s (%v)", blob, err)
		}
		_ = os.Rename(blob+".gone", blob)
	}
}

// The image goes to the shared cache, where the tests that boot it find it.
func TestBaseImage(t *testing.T) {
	testenv.Guests(t)
	ref, err := BaseImage(t.Context(), BaseOptions{Progress: func(line string) { t.Log(line) }})
	if err != nil {
		t.Fatal(err)
	}
	headers, etc := readBase(t, strings.TrimPrefix(ref, "oci:"))
	for name, want := range map[string][3]int64{
		"usr/bin/sudo": {0o4755, 0, 0}, "usr/bin/chage": {0o2755, 0, 42}, "etc/shadow": {0o640, 0, 42}, "tmp": {0o1777, 0, 0},
		"home/user/.bashrc": {0o644, 1000, 1000}, "etc/sudoers.d/user": {0o440, 0, 0}, "etc/ssl/certs/ca-certificates.crt": {0o644, 0, 0},
		"usr/bin/git": {0o755, 0, 0}, "usr/bin/curl": {0o755, 0, 0}, "usr/bin/pip": {0o755, 0, 0}, "usr/bin/python": {0o777, 0, 0},
		"usr/lib/python3.13/json/__pycache__/decoder.cpython-313.pyc": {0o644, 0, 0},
	} {
		if h := headers[name]; h == nil || [3]int64{h.Mode, int64(h.Uid), int64(h.Gid)} != want {
			t.Errorf("%s is %+v, want mode %o and owner %v", name, h, want[0], want[1:])
		}
	}
	if !strings.Contains(etc["etc/passwd"], "\nuser:x:1000:1000::/home/user:/bin/bash\n") {
		t.Errorf("passwd:\n%s", etc["etc/passwd"])
	}
	for name, h := range headers {
		if strings.Contains(name+h.Linkname+etc[name], "mmdebstrap") {
			t.Errorf("%s has a trace of the build", name)
		}
	}
}
