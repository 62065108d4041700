package flatten

import (
	"archive/tar"
	"bytes"
	"io"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/rootfs/internal/fault"
	"github.com/kilnvm/kiln/test/testenv"
	ti "github.com/kilnvm/kiln/test/testimage"
)

// Layers are parted by an empty line.
func FuzzLayers(f *testing.F) {
	testenv.Seed(f,
		"5 usr/bin\n0 usr/bin/sh\n2 bin usr/bin\n\n1 bin/bash bin/sh\n0 bin/.wh.sh",
		"2 up ../../..\n0 up/etc/passwd\n2 root /\n\n0 root/up/.wh..wh..opq\n3 dev/null\n6 fifo",
		"2 a b\n2 b a/c\n5 d/./e/../f\n\n0 .wh.a\n0 b/x\n1 d/f/y /b/x\n0 .wh..wh.plnk/1",
	)
	f.Fuzz(func(t *testing.T, script string) {
		var layers [][]byte
		for text := range strings.SplitSeq(script, "\n\n") {
			layers = append(layers, ti.Script(text))
		}
		soundOrRefused(t, layers...)
	})
}

func FuzzLayerBytes(f *testing.F) {
	testenv.Seed(f, ti.Layer{ti.Dir("d"), ti.File("d/"+strings.Repeat("n", 120), "text").Xattr("user.a", "b"), ti.Symlink("l", "d")}.Tar(f))
	f.Fuzz(func(t *testing.T, layer []byte) { soundOrRefused(t, layer) })
}

// soundOrRefused wants an error that blames the layers, or a tree that Linux could hold.
func soundOrRefused(t *testing.T, layers ...[]byte) {
	limits := Limits{Size: 1 << 20, Entries: 200, Depth: 16}
	tree, err := New(t.TempDir(), limits)
	must(t, err)
	defer tree.Close()
	for _, layer := range layers {
		if err := tree.Apply(t.Context(), bytes.NewReader(layer)); fault.Known(err) {
			return
		} else if err != nil {
			t.Fatalf("an error of no known kind: %v", err)
		}
	}
	seen := map[*Inode]bool{}
	var walk func(n *Inode, depth int)
	walk = func(n *Inode, depth int) {
		if size, err := io.Copy(io.Discard, tree.Open(n)); err != nil || size != n.Size {
			t.Fatalf("a file of %d bytes gives %d: %v", n.Size, size, err)
		}
		if depth > limits.Depth || n.Type == tar.TypeDir && seen[n] || n.Type != tar.TypeDir && len(n.Names()) > 0 {
			t.Fatalf("this is no tree: %+v at depth %d", n, depth)
		}
		seen[n] = true
		for _, name := range n.Names() {
			if name == "" || name == "." || name == ".." || len(name) > maxName || strings.ContainsAny(name, "/\x00") || strings.HasPrefix(name, whiteoutPrefix) {
				t.Fatalf("the tree has the name %q", name)
			}
			walk(n.Child(name), depth+1)
		}
	}
	walk(tree.Root(), 0)
}
