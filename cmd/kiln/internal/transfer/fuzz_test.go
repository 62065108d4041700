package transfer

import (
	"bytes"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/test/testenv"
	"github.com/kilnvm/kiln/test/testimage"
)

// The target lies some folders deep, and no name is absolute or climbs further than
// that, so even a faulty unpack would stay in the test's own folder.
func FuzzUnpack(f *testing.F) {
	testenv.Seed(f,
		"5 t\n0 t/a\n5 t/d\n1 t/d/b t/a\n2 t/l d\n0 t/l/c",
		"5 t\n2 t/up ..\n0 t/up/neighbour\n",
		"5 t\n2 t/l ../neighbour\n0 t/l\n1 t/h t/../neighbour",
		"2 t neighbour\n0 t",
	)
	f.Fuzz(func(t *testing.T, script string) {
		if strings.Contains(script, " /") || strings.Count(script, "..") > 2 || strings.Count(script, "/") > 16 {
			return
		}
		top := t.TempDir()
		dir := filepath.Join(top, strings.Repeat("d/", 8))
		neighbour, target := filepath.Join(dir, "neighbour"), filepath.Join(dir, "target")
		if err := os.MkdirAll(dir, 0o700); err != nil {
			t.Fatal(err)
		}
		if err := os.WriteFile(neighbour, []byte("mine"), 0o600); err != nil {
			t.Fatal(err)
		}
		_ = unpack(bytes.NewReader(testimage.Script(script)), dir, "target", func(string) {})

		if content, err := os.ReadFile(neighbour); string(content) != "mine" {
			t.Errorf("the neighbour holds %q: %v", content, err)
		}
		err := filepath.Walk(top, func(path string, info fs.FileInfo, err error) error {
			if err != nil {
				return err
			}
			inside := path == target || strings.HasPrefix(path, target+"/")
			if !inside && !strings.HasPrefix(neighbour, path) || info.Mode()&^(fs.ModePerm|fs.ModeDir|fs.ModeSymlink) != 0 {
				t.Errorf("it made %q, with the mode %v", path, info.Mode())
			}
			return nil
		})
		if err != nil {
			t.Error(err)
		}
	})
}
