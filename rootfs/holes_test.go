package rootfs_test

import (
	"archive/tar"
	"bytes"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"testing"

	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/rootfs"
)

// holeyFile has runs of data at random places, of which the last may end in a part of a block.
func holeyFile(t *testing.T, random *rand.Rand, size int64, runs int) *os.File {
	f, err := os.Create(filepath.Join(t.TempDir(), "holey"))
	must(t, err)
	t.Cleanup(func() { _ = f.Close() })
	for run := range runs {
		_, err = f.WriteAt(bytes.Repeat(fmt.Append(nil, run), 1+random.IntN(3000)), random.Int64N(size))
		must(t, err)
	}
	must(t, f.Truncate(size))
	return f
}

// debugfs and e2fsck are the judges of the disk.
func TestHolesTakeNoRoomAndStayWhereTheyAre(t *testing.T) {
	for seed, c := range []struct {
		size int64
		runs int
	}{{3 << 30, 0}, {9000, 1}, {1<<20 + 17, 4}, {8<<20 + 1, 5}, {32 << 20, 60}, {16<<20 + 4095, 900}, {292 << 30, 6}} {
		source := holeyFile(t, rand.New(rand.NewPCG(uint64(seed), 0)), c.size, c.runs)
		holes, err := sparse.MapOf(source, c.size)
		must(t, err)
		var layer bytes.Buffer
		w, h := tar.NewWriter(&layer), &tar.Header{Name: "holey", Mode: 0o644}
		holes.Mark(h)
		must(t, w.WriteHeader(h))
		_, err = io.Copy(w, holes.Gather(source))
		must(t, errors.Join(err, w.WriteHeader(&tar.Header{Name: "next", Size: 1})))
		_, err = w.Write([]byte("x"))
		must(t, errors.Join(err, w.Close()))

		dir := t.TempDir()
		disk, copied := filepath.Join(dir, "disk"), filepath.Join(dir, "copied")
		tree, err := rootfs.NewTree(dir, rootfs.Limits{})
		must(t, err)
		must(t, tree.Apply(t.Context(), &layer))
		must(t, tree.WriteDisk(t.Context(), disk, nil))
		if info, err := os.Stat(disk); err != nil || info.Size() > holes.Stored()+4<<20 {
			t.Errorf("%v: the disk has %d bytes for %d of data (%v)", c, info.Size(), holes.Stored(), err)
		}
		run(t, "e2fsck", "-fn", disk)
		wantSameWhenWrittenAgain(t, disk)
		if c.size < 1<<30 {
			run(t, "debugfs", "-R", "dump /holey "+copied, disk)
			run(t, "cmp", source.Name(), copied)
			whole, err := io.ReadAll(tree.Open(tree.Root().Child("holey")))
			if must(t, err); !bytes.Equal(whole, read(t, copied)) {
				t.Errorf("%v: the tree gives other bytes", c)
			}
			must(t, errors.Join(tree.FillHoles(), tree.WriteDisk(t.Context(), disk, nil)))
			if !bytes.Contains(read(t, disk), whole) {
				t.Errorf("%v: with its holes filled, the file is not in one piece", c)
			}
		} else if c.size > 128<<30 && !errors.Is(tree.FillHoles(), rootfs.ErrTooLarge) {
			t.Errorf("%v: its holes were filled past the limit", c)
		}
		must(t, tree.Close())
	}
}

func TestAHostileMapOfHolesIsRefused(t *testing.T) {
	for _, text := range []string{",", "x", "-1", "8192,0", "8192,0,8192", "4095,0,4096", "8192,1,4097", "9000,4096,8192,0,0", "99999999999999999,0,4096", "8192,4096,4096,0,4096"} {
		var layer bytes.Buffer
		w := tar.NewWriter(&layer)
		must(t, w.WriteHeader(&tar.Header{Name: "f", Size: 4096, PAXRecords: map[string]string{"KILN.sparse.v1": text}}))
		_, err := w.Write(make([]byte, 4096))
		must(t, errors.Join(err, w.Close()))
		tree, err := rootfs.NewTree(t.TempDir(), rootfs.Limits{})
		must(t, err)
		if err := tree.Apply(t.Context(), &layer); !errors.Is(err, rootfs.ErrInvalid) {
			t.Errorf("%q: %v", text, err)
		}
		must(t, tree.Close())
	}
}
