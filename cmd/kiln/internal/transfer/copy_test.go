package transfer

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"encoding/json"
	"io"
	"io/fs"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// plant makes a tree from words such as dir/, file=content and link->target.
func plant(t *testing.T, words string) string {
	t.Helper()
	root := t.TempDir()
	for word := range strings.FieldsSeq(words) {
		if name, target, ok := strings.Cut(word, "->"); ok {
			must(t, os.Symlink(target, filepath.Join(root, name)))
		} else if name, content, ok := strings.Cut(word, "="); ok {
			must(t, os.WriteFile(filepath.Join(root, name), []byte(content), 0o644))
		} else {
			must(t, os.Mkdir(filepath.Join(root, word), 0o755))
		}
	}
	return root
}

// survey is the inverse of plant, sorted.
func survey(t *testing.T, root string) string {
	t.Helper()
	var words []string
	must(t, filepath.WalkDir(root, func(file string, entry fs.DirEntry, err error) error {
		name, _ := filepath.Rel(root, file)
		if err != nil || name == "." {
			return err
		}
		if target, err := os.Readlink(file); err == nil {
			words = append(words, name+"->"+target)
		} else if entry.IsDir() {
			words = append(words, name+"/")
		} else {
			content, _ := os.ReadFile(file)
			words = append(words, name+"="+string(content))
		}
		return nil
	}))
	return sorted(strings.Join(words, " "))
}

func sorted(words string) string {
	return strings.Join(slices.Sorted(strings.FieldsSeq(words)), " ")
}

// guestAt serves a folder as the files of a sandbox.
func guestAt(t *testing.T, root string) *api.Client {
	mux := http.NewServeMux()
	file := func(r *http.Request) string { return filepath.Join(root, r.URL.Query().Get("path")) }
	mux.HandleFunc("GET /v1/sandboxes/s/files/stat", func(w http.ResponseWriter, r *http.Request) {
		if _, err := os.Lstat(file(r)); err != nil {
			w.WriteHeader(http.StatusNotFound)
			_ = json.NewEncoder(w).Encode(api.Errorf(api.CodeFileNotFound, "no such file"))
			return
		}
		info := api.FileInfo{Type: api.FileTypeFile}
		info.LinkTarget, _ = os.Readlink(file(r))
		if target, err := os.Stat(file(r)); err == nil && target.IsDir() {
			info.Type = api.FileTypeDirectory
		}
		_ = json.NewEncoder(w).Encode(info)
	})
	mux.HandleFunc("GET /v1/sandboxes/s/files/archive", func(w http.ResponseWriter, r *http.Request) {
		if err := pack(w, file(r), filepath.Base(file(r)), nil); err != nil {
			t.Error(err)
		}
	})
	mux.HandleFunc("PUT /v1/sandboxes/s/files/archive", func(_ http.ResponseWriter, r *http.Request) {
		for members := tar.NewReader(r.Body); ; {
			h, err := members.Next()
			if err != nil {
				return
			}
			switch name := filepath.Join(file(r), h.Name); h.Typeflag {
			case tar.TypeDir:
				err = os.MkdirAll(name, 0o755)
			case tar.TypeSymlink:
				err = os.Symlink(h.Linkname, name)
			default:
				content, _ := io.ReadAll(members)
				err = os.WriteFile(name, content, 0o644)
			}
			if err != nil {
				t.Error(err)
			}
		}
	})
	server := httptest.NewServer(mux)
	t.Cleanup(server.Close)
	c, err := api.NewClient(server.URL, "key")
	must(t, err)
	return c
}

func TestRulesHoldInBothDirections(t *testing.T) {
	const sources = "f=1 d/ d/a=2 d/sub/ d/up->../f lf->f ld->d dangling->nowhere"
	tree := func(at string) string { return at + "a=2 " + at + "sub/ " + at + "up->../f" }
	for _, test := range []struct {
		from, to      string
		follow        bool
		before, after string
		fails         string
	}{
		{from: "f", to: "new", after: "new=1"},
		{from: "f", to: "old", before: "old=0", after: "old=1"},
		{from: "f", to: "x", before: "x/", after: "x/ x/f=1"},
		{from: "f", to: "x/.", before: "x/", after: "x/ x/f=1"},
		{from: "f", to: "l", before: "x/ l->x", after: "x/ l->x x/f=1"},
		{from: "f", to: "l/new", before: "x/ l->x", after: "x/ l->x x/new=1"},
		{from: "f", to: "new/", fails: "does not exist"},
		{from: "f", to: "no/new", fails: "does not exist"},
		{from: "f", to: "old/", before: "old=0", fails: "not a folder"},
		{from: "f/", to: "new", fails: "not a "},
		{from: "absent", to: "new", fails: "absent"},
		{from: "d", to: "new", after: "new/ " + tree("new/")},
		{from: "d/", to: "new/", after: "new/ " + tree("new/")},
		{from: "d/.", to: "new", after: "new/ " + tree("new/")},
		{from: "d", to: "x", before: "x/", after: "x/ x/d/ " + tree("x/d/")},
		{from: "d/", to: "x/", before: "x/", after: "x/ x/d/ " + tree("x/d/")},
		{from: "d/.", to: "x", before: "x/ x/a=0 x/kept=0", after: "x/ x/kept=0 " + tree("x/")},
		{from: "d/sub/..", to: "x", before: "x/", after: "x/ " + tree("x/")},
		{from: "d", to: "old", before: "old=0", fails: "onto the file"},
		{from: "d", to: "no/new", fails: "does not exist"},
		{from: "lf", to: "new", after: "new->f"},
		{from: "ld", to: "x", before: "x/", after: "x/ x/ld->d"},
		{from: "dangling", to: "new", after: "new->nowhere"},
		{from: "lf", to: "x", follow: true, before: "x/", after: "x/ x/lf=1"},
		{from: "ld", to: "x", follow: true, before: "x/", after: "x/ x/ld/ " + tree("x/ld/")},
		{from: "ld/", to: "x", before: "x/", after: "x/ x/ld/ " + tree("x/ld/")},
		{from: "ld/.", to: "x", before: "x/", after: "x/ " + tree("x/")},
		{from: "dangling", to: "new", follow: true, fails: "dangling"},
	} {
		for _, direction := range []string{"in", "out"} {
			t.Run(direction+" "+test.from+" "+test.to, func(t *testing.T) {
				source, destination := plant(t, sources), plant(t, test.before)
				guest, first, second := source, "s:"+test.from, destination+"/"+test.to
				if direction == "in" {
					guest, first, second = destination, source+"/"+test.from, "s:"+test.to
				}
				from, to, err := ParsePlaces(first, second)
				must(t, err)
				err = Copy(t.Context(), guestAt(t, guest), from, to, Options{FollowLink: test.follow})
				want := test.after
				if test.fails == "" {
					must(t, err)
				} else if want = test.before; err == nil || !strings.Contains(err.Error(), test.fails) {
					t.Errorf("error %v, want %q", err, test.fails)
				}
				if got := survey(t, destination); got != sorted(want) {
					t.Errorf("got  %s\nwant %s", got, sorted(want))
				}
			})
		}
	}
}

func TestTarStreams(t *testing.T) {
	source := guestAt(t, plant(t, "d/ d/a=1 l->d"))
	for from, want := range map[string]string{"/d": "d/ d/a=1", "/d/.": "a=1", "/l/": "l/ l/a=1", "/d/a": "a=1"} {
		var plain, packed bytes.Buffer
		z := gzip.NewWriter(&packed)
		must(t, Copy(t.Context(), source, Place{"s", from}, Place{Path: "-"}, Options{Out: io.MultiWriter(&plain, z)}))
		must(t, z.Close())
		for _, stream := range []io.Reader{&plain, &packed} {
			destination := plant(t, "")
			must(t, Copy(t.Context(), guestAt(t, destination), Place{Path: "-"}, Place{"s", "/"}, Options{In: stream}))
			if got := survey(t, destination); got != want {
				t.Errorf("%s: got %s, want %s", from, got, want)
			}
		}
	}
	for _, to := range []string{"/d/a", "/absent"} {
		if Copy(t.Context(), source, Place{Path: "-"}, Place{"s", to}, Options{}) == nil {
			t.Errorf("unpacked into %s", to)
		}
	}
}

func TestParsePlaces(t *testing.T) {
	for _, local := range []string{"./a:b", "/a:b", "dir/a:b", "a.txt:b", ":a", "-"} {
		from, to, err := ParsePlaces(local, "s:x:y")
		if err != nil || from != (Place{Path: local}) || to != (Place{"s", "x:y"}) {
			t.Errorf("%s: %#v %#v %v", local, from, to, err)
		}
	}
	for _, pair := range [][2]string{{"a", "b"}, {"s:a", "t:b"}, {"s:", "b"}, {"s:a", ""}} {
		if _, _, err := ParsePlaces(pair[0], pair[1]); err == nil {
			t.Errorf("accepted %q", pair)
		}
	}
}

func TestModesTimesAndHardLinksSurvive(t *testing.T) {
	source, destination := plant(t, "d/ d/a=1"), plant(t, "")
	when := time.Date(2020, 1, 2, 3, 4, 5, 0, time.UTC)
	must(t, os.Link(source+"/d/a", source+"/d/b"))
	must(t, syscall.Mkfifo(source+"/d/pipe", 0o600))
	modes := map[string]fs.FileMode{"/d/a": 0o751, "/d": 0o750}
	for name, mode := range modes {
		must(t, os.Chmod(source+name, mode))
		must(t, os.Chtimes(source+name, when, when))
	}
	var archive bytes.Buffer
	warnings := 0
	must(t, pack(&archive, source+"/d", "other", func(string) { warnings++ }))
	must(t, unpack(&archive, destination, "d", nil))
	for name, mode := range modes {
		if info, err := os.Stat(destination + name); err != nil || info.Mode().Perm() != mode || !info.ModTime().Equal(when) {
			t.Errorf("%s: %v, %v", name, info, err)
		}
	}
	a, _ := os.Stat(destination + "/d/a")
	b, _ := os.Stat(destination + "/d/b")
	if !os.SameFile(a, b) || warnings != 1 {
		t.Errorf("linked: %v, warnings: %d", os.SameFile(a, b), warnings)
	}
}
