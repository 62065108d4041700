package rootfs_test

import (
	"bytes"
	"errors"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/rootfs"
	ti "github.com/kilnvm/kiln/test/testimage"
)

func applyDisk(t *testing.T, path string, limits rootfs.Limits) (*rootfs.Tree, error) {
	disk, err := os.Open(path)
	must(t, err)
	defer disk.Close()
	tree, err := rootfs.NewTree(filepath.Dir(path), limits)
	must(t, err)
	return tree, tree.ApplyDisk(t.Context(), disk)
}

// wantSameWhenWrittenAgain checks that all of a disk can be read back.
func wantSameWhenWrittenAgain(t *testing.T, disk string) {
	tree, err := applyDisk(t, disk, rootfs.Limits{})
	must(t, err)
	defer tree.Close()
	must(t, tree.WriteDisk(t.Context(), disk+".again", nil))
	run(t, "cmp", disk, disk+".again")
}

func TestADamagedDiskIsRefusedOrRead(t *testing.T) {
	path, _ := build(t, ti.New(ti.Layer{
		ti.File("a/b/file", "content").Xattr("user.a", "b").Xattr("user.long", strings.Repeat("v", 200)), ti.Hardlink("a/link", "a/b/file"),
		ti.Symlink("long", strings.Repeat("t", 100)), ti.Symlink("short", "t"), ti.CharDevice("null", 1, 3),
	}).Layout(t), rootfs.Options{})
	wantSameWhenWrittenAgain(t, path)
	sound, err := os.ReadFile(path)
	must(t, err)
	// Damage goes where the structures are: beside bytes that are in use.
	var used []int
	for at, b := range sound[:len(sound)-8] {
		if b != 0 && b != 0xff {
			used = append(used, at)
		}
	}
	random, refused := rand.New(rand.NewPCG(1, 2)), 0
	for range 300 {
		damaged := bytes.Clone(sound)
		for range 8 {
			damaged[used[random.IntN(len(used))]+random.IntN(4)] = []byte{0, 2, 12, 0x7f, 0xff}[random.IntN(5)]
		}
		must(t, os.WriteFile(path, damaged, 0o644))
		tree, err := applyDisk(t, path, rootfs.Limits{Size: 8 << 20})
		must(t, tree.Close())
		if errors.Is(err, rootfs.ErrInvalid) || errors.Is(err, rootfs.ErrTooLarge) {
			refused++
		} else if err != nil {
			t.Errorf("an error of no kind: %v", err)
		}
	}
	if refused == 0 {
		t.Error("no damage was noticed")
	}
}

func TestInspectPinsAnImage(t *testing.T) {
	registry, options := ti.MemoryRegistry(t, nil), rootfs.Options{CacheDir: t.TempDir()}
	first := ti.New(ti.Layer{ti.File("first", "")})
	first.User = "app"
	image, pinned, err := rootfs.Inspect(t.Context(), first.Push(t, registry, "a:v1"), options)
	must(t, err)
	ti.New(ti.Layer{ti.File("second", "")}).Push(t, registry, "a:v1")
	tree, err := rootfs.NewTree(t.TempDir(), rootfs.Limits{})
	must(t, err)
	defer tree.Close()
	must(t, tree.ApplyImage(t.Context(), pinned, options))
	if names := tree.Root().Names(); image.User != "app" || len(names) != 1 || names[0] != "first" {
		t.Errorf("got the user %q and the files %q", image.User, names)
	}
}
