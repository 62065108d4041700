package envfile

import (
	"maps"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

func save(t *testing.T, content string) []string {
	file := filepath.Join(t.TempDir(), "env")
	if err := os.WriteFile(file, []byte(content), 0o600); err != nil {
		t.Fatal(err)
	}
	return []string{file}
}

func TestMerge(t *testing.T) {
	t.Setenv("MINE", "here")
	files := save(t, "\ufeffA=1\r\n\r\n  # comment\nB=x=y #z \nexport C=\"q\"\nMINE\nNOT_SET_ANYWHERE\nD=file\nE=")
	got, err := Merge(files, []string{"D=flag,too"})
	want := map[string]string{"A": "1", "B": "x=y #z ", "C": `"q"`, "MINE": "here", "D": "flag,too", "E": ""}
	if err != nil || !maps.Equal(got, want) {
		t.Fatal(got, err)
	}
}

func TestErrorsNameTheLineButNotItsSecret(t *testing.T) {
	for _, line := range []string{"=hunter2", "A =hunter2", "A hunter2", "A=hunter2\xff", "A=hunter2\x00"} {
		_, err := Merge(save(t, "OK=1\n"+line), nil)
		if err == nil || !strings.Contains(err.Error(), "line 2") || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%q: %v", line, err)
		}
	}
}
