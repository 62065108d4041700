package transfer

import (
	"archive/tar"
	"bytes"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/test/testenv"
)

func TestWhatAContextHolds(t *testing.T) {
	const all = "a.md doc/ doc/keep/ doc/keep/b.md doc/x src/ src/c.md"
	for _, c := range []struct{ file, ignore, want string }{
		{".dockerignore", "", all},
		{".dockerignore", "\ufeff# notes\r\n\r\n  /doc/ \r\n*.md", "src/ src/c.md"},
		{".dockerignore", "**/*.md\n", "doc/ doc/keep/ doc/x src/"},
		{".dockerignore", "*\n!doc/keep\n", "doc/ doc/keep/ doc/keep/b.md"},
		{".dockerignore", "*\n!**/c.md\n", "src/ src/c.md"},
		{".dockerignore", "doc\nsrc\n!d*/k*/absent\n", "a.md"},
		{".dockerignore", testenv.UTF16("/doc/\n*.md\n"), "src/ src/c.md"},
		{".dockerignore", "d\x00o\x00c\x00", "UTF-16"},
		{".dockerignore", "[", "syntax error"},
		{"Dockerfile.dockerignore", "doc\nsrc\n", "a.md"},
	} {
		dir := t.TempDir()
		files := map[string]string{"a.md": "", "doc/keep/b.md": "", "doc/x": "", "src/c.md": "", "Dockerfile": "", ".dockerignore": "*"}
		files[c.file] = c.ignore
		for name, content := range files {
			path := filepath.Join(dir, name)
			if os.MkdirAll(filepath.Dir(path), 0o755) != nil || os.WriteFile(path, []byte(content), 0o644) != nil {
				t.Fatalf("cannot write %s", path)
			}
		}
		if err := unix.Mkfifo(dir+"/pipe", 0o644); err != nil { // reading it would never end
			t.Fatal(err)
		}
		context := Context{Dir: dir}
		var packed bytes.Buffer
		ignored, err := context.ignored(dir + "/Dockerfile")
		if err == nil {
			err = context.pack(&packed, ignored)
		}
		var names []string
		for archive := tar.NewReader(&packed); ; {
			h, end := archive.Next()
			if end != nil {
				break
			}
			if !strings.Contains(h.Name, "ocker") {
				names = append(names, h.Name)
			}
		}
		if got := strings.Join(names, " "); err == nil && got != c.want || err != nil && !strings.Contains(err.Error(), c.want) {
			t.Errorf("with %q in %s, got %q and the error %v, want %q", c.ignore, c.file, got, err, c.want)
		}
	}
}
