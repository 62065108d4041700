package flatten

import (
	"archive/tar"
	"bytes"
	"fmt"
	"io"
	"io/fs"
	"math/rand/v2"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/test/testenv"
	ti "github.com/kilnvm/kiln/test/testimage"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// list flattens layers and gives each entry as "dir/", "link>target" or
// "file=contents". Detail adds modes, owners and the first name of each inode.
func list(t *testing.T, layers []ti.Layer, detail bool) (lines []string) {
	t.Helper()
	tree, err := New(t.TempDir(), Limits{Size: 1 << 30, Entries: 1000, Depth: 64})
	must(t, err)
	defer tree.Close()
	for _, l := range layers {
		must(t, tree.Apply(t.Context(), bytes.NewReader(l.Tar(t))))
	}
	first := map[*Inode]string{}
	var walk func(string, *Inode)
	walk = func(prefix string, dir *Inode) {
		for _, name := range dir.Names() {
			n := dir.Child(name)
			body, err := io.ReadAll(tree.Open(n))
			must(t, err)
			line := prefix + name + map[byte]string{tar.TypeDir: "/", tar.TypeSymlink: ">" + n.Target, tar.TypeReg: "=" + string(body)}[n.Type]
			if first[n] == "" {
				first[n] = prefix + name
			}
			if detail {
				line += fmt.Sprintf("(%o,%d,%s)", n.Mode, n.UID, first[n])
			}
			lines = append(lines, line)
			walk(prefix+name+"/", n)
		}
	}
	walk("", tree.Root())
	return lines
}

func TestStacking(t *testing.T) {
	f, d, ln, hard, rm := ti.File, ti.Dir, ti.Symlink, ti.Hardlink, ti.Whiteout
	bin := ti.Layer{f("usr/bin/sh", "1"), ln("bin", "usr/bin")}
	old := ti.Layer{d("d"), f("d/old", "1")}
	for name, c := range map[string]struct {
		layers []ti.Layer
		want   string
	}{
		"whiteout":                    {[]ti.Layer{old, {rm("d/old")}}, "d/"},
		"opaque marker first":         {[]ti.Layer{old, {ti.Opaque("d"), f("d/new", "2")}}, "d/ d/new=2"},
		"opaque marker last":          {[]ti.Layer{old, {f("d/new", "2"), ti.Opaque("d")}}, "d/ d/new=2"},
		"opaque reaches down":         {[]ti.Layer{{f("d/e/old", "1")}, {f("d/e/new", "2"), ti.Opaque("d")}}, "d/ d/e/ d/e/new=2"},
		"opaque root":                 {[]ti.Layer{old, {ti.Opaque("."), f("a", "2")}}, "a=2"},
		"recreated later":             {[]ti.Layer{old, {rm("d")}, {f("d/new", "2")}}, "d/ d/new=2"},
		"recreated in the same layer": {[]ti.Layer{old, {rm("d"), f("d/new", "2")}}, "d/ d/new=2"},
		"whiteout after the new file": {[]ti.Layer{old, {f("d/new", "2"), rm("d")}}, "d/ d/new=2"},
		"directory, file, directory":  {[]ti.Layer{old, {f("d", "2")}, {d("d")}}, "d/"},
		"directory over symlink":      {[]ti.Layer{bin, {d("bin")}}, "bin/ usr/ usr/bin/ usr/bin/sh=1"},
		"hard link to a lower layer":  {[]ti.Layer{{f("a", "1")}, {hard("b", "a")}}, "a=1 b=1"},
		"link's target deleted":       {[]ti.Layer{{f("a", "1"), hard("b", "a")}, {rm("a")}}, "b=1"},
		"link's target overwritten":   {[]ti.Layer{{f("a", "1"), hard("b", "a")}, {f("a", "2")}}, "a=2 b=1"},
		"through a lower symlink":     {[]ti.Layer{bin, {f("bin/foo", "2")}}, "bin>usr/bin usr/ usr/bin/ usr/bin/foo=2 usr/bin/sh=1"},
		"through a symlink beside it": {[]ti.Layer{{ln("bin", "usr/bin"), f("bin/foo", "2")}}, "bin>usr/bin usr/ usr/bin/ usr/bin/foo=2"},
		"whiteout through a symlink":  {[]ti.Layer{bin, {rm("bin/sh")}}, "bin>usr/bin usr/ usr/bin/"},
		"symlinks stay in the root":   {[]ti.Layer{{ln("a", "../../x"), ln("b", "/x"), f("a/1", ""), f("b/2", "")}}, "a>../../x b>/x x/ x/1= x/2="},
		"odd symlinks are kept":       {[]ti.Layer{{ln("etc/l", "../../usr/x"), ln("s", "..data")}}, "etc/ etc/l>../../usr/x s>..data"},
		"spellings of one path":       {[]ti.Layer{{f("etc/x", "1"), f("./etc/y", "1")}, {f("/etc/x", "2"), rm("/etc/y")}}, "etc/ etc/x=2"},
		"a path twice in a layer":     {[]ti.Layer{{f("a", "1"), f("a", "2")}}, "a=2"},
		"colon and backslash":         {[]ti.Layer{{f("a:b", "1"), f(`c\d`, "2")}}, `a:b=1 c\d=2`},
	} {
		if got := strings.Join(list(t, c.layers, false), " "); got != c.want {
			t.Errorf("%s: got %q, want %q", name, got, c.want)
		}
	}
}

// randomStack draws from few names, so that entries often meet. It keeps only
// those that leave the stack valid.
func randomStack(t *testing.T, r *rand.Rand) (layers []ti.Layer) {
	name := func() (p string) {
		for range 1 + r.IntN(3) {
			p = path.Join(p, string(rune('a'+r.IntN(3))))
		}
		return p
	}
	dir := t.TempDir()
	valid := func() bool {
		tree, err := New(dir, Limits{Size: 1 << 30, Entries: 1000, Depth: 64})
		must(t, err)
		defer tree.Close()
		for _, l := range layers {
			if tree.Apply(t.Context(), bytes.NewReader(l.Tar(t))) != nil {
				return false
			}
		}
		return true
	}
	for i := range 2 + r.IntN(3) {
		layers = append(layers, nil)
		// Whiteouts go first, as the specification advises; runtimes differ on the rest.
		for j := range 12 {
			choices := []ti.Entry{ti.Whiteout(name()), ti.Opaque(name())}
			if j >= 2 {
				choices = []ti.Entry{
					ti.File(name(), fmt.Sprint(i, j)).Mode(r.Int64N(0o10000)).Owner(r.IntN(99_999), 0),
					ti.Dir(name()).Mode(r.Int64N(0o2000)).Owner(r.IntN(99_999), 0),
					ti.Symlink(name(), []string{"", "/", "../"}[r.IntN(3)]+name()),
					ti.Hardlink("link"+fmt.Sprint(i, j), name()),
				}
			}
			if layers[i] = append(layers[i], choices[r.IntN(len(choices))]); !valid() {
				layers[i] = layers[i][:len(layers[i])-1]
			}
		}
	}
	return layers
}

func TestAgreesWithUmoci(t *testing.T) {
	testenv.Slow(t)
	if os.Geteuid() != 0 {
		t.Skip("umoci needs root to keep owners")
	}
	defer syscall.Umask(syscall.Umask(0o022))
	const stacks = 100
	refused := 0
	for seed := range uint64(stacks) {
		layers := randomStack(t, rand.New(rand.NewPCG(seed, 0)))
		root := filepath.Join(t.TempDir(), "rootfs")
		image := strings.TrimPrefix(ti.New(layers...).Layout(t), "oci:")
		if out, err := exec.Command(testenv.Program(t, "umoci"), "raw", "unpack", "--image", image, root).CombinedOutput(); err != nil {
			t.Logf("seed %d: umoci refuses: %s", seed, out)
			refused++
			continue
		}
		var want []string
		first := map[uint64]string{}
		must(t, filepath.Walk(root, func(p string, info fs.FileInfo, err error) error {
			if err != nil || p == root {
				return err
			}
			name, st, what := p[len(root)+1:], info.Sys().(*syscall.Stat_t), "/"
			if target, err := os.Readlink(p); err == nil {
				what = ">" + target
			} else if body, err := os.ReadFile(p); err == nil {
				what = "=" + string(body)
			}
			if first[st.Ino] == "" {
				first[st.Ino] = name
			}
			want = append(want, fmt.Sprintf("%s%s(%o,%d,%s)", name, what, st.Mode&0o7777, st.Uid, first[st.Ino]))
			return nil
		}))
		if got := list(t, layers, true); fmt.Sprint(got) != fmt.Sprint(want) {
			t.Errorf("seed %d:\n  got %v\numoci %v", seed, got, want)
		}
	}
	if refused > stacks/3 {
		t.Errorf("umoci refused %d of %d stacks, so too few were compared", refused, stacks)
	}
}
