package clone_test

import (
	"bytes"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/test/testenv"
)

const block = 4096

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func create(t *testing.T, dir string, content []byte) *os.File {
	t.Helper()
	f, err := os.CreateTemp(dir, "")
	must(t, err)
	t.Cleanup(func() { _ = f.Close() })
	_, err = f.Write(content)
	must(t, err)
	return f
}

func noise(seed byte, size int) []byte {
	content := make([]byte, size)
	_, _ = rand.NewChaCha8([32]byte{seed}).Read(content)
	return content
}

// Nothing here is flushed, and the last rounds make more extents than one request returns.
func TestSharedIsWhatNeitherFileHasChanged(t *testing.T) {
	dir, random := testenv.XFS(t, 512<<20), rand.New(rand.NewPCG(3, 4))
	for round := range 10 {
		const blocks = 4000
		a, b := create(t, dir, noise(byte(round), blocks*block+random.IntN(block))), create(t, dir, nil)
		must(t, clone.File(b, a))
		changed := make([]bool, blocks)
		for range round * round * 10 {
			f, first, count := []*os.File{a, b}[random.IntN(2)], random.IntN(blocks-2), 1+random.IntN(2)
			offset, length := int64(first*block), int64(count*block)
			switch random.IntN(4) {
			case 0:
				must(t, sparse.Punch(f, offset, length))
			case 1:
				must(t, unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_ZERO_RANGE, offset, length))
			case 2: // the other file's blocks, from another offset
				must(t, unix.IoctlFileCloneRange(int(b.Fd()), &unix.FileCloneRange{Src_fd: int64(a.Fd()), Src_offset: uint64(offset + length), Src_length: block, Dest_offset: uint64(offset)}))
				count = 1
			default:
				_, err := f.WriteAt(noise(byte(first), int(length)-100), offset+50)
				must(t, err)
			}
			for i := range count {
				changed[first+i] = true
			}
		}
		var want []sparse.Range
		for i := range int64(blocks) {
			if !changed[i] {
				want = sparse.Extend(want, sparse.Range{Start: i * block, End: (i + 1) * block})
			}
		}
		got := clone.Shared(a, b)
		if !slices.Equal(got, want) || !slices.Equal(clone.Shared(b, a), want) {
			t.Fatalf("round %d: %d ranges are shared, want %d:\n%v\n%v", round, len(got), len(want), got, want)
		}
		left, _ := os.ReadFile(a.Name())
		right, _ := os.ReadFile(b.Name())
		for _, r := range got {
			if !bytes.Equal(left[r.Start:r.End], right[r.Start:r.End]) {
				t.Fatalf("round %d: the files differ in %v", round, r)
			}
		}
	}
}

// Two new file systems put their first files at the same places.
func TestNothingIsSharedByCopiesOrAcrossDisks(t *testing.T) {
	var files []*os.File
	for seed := range byte(2) {
		dir := testenv.XFS(t, 512<<20)
		f := create(t, dir, noise(seed, 1<<20))
		must(t, clone.To(filepath.Join(dir, "reflink"), f))
		if shared := clone.Shared(f, create(t, dir, noise(seed, 1<<20))); shared != nil {
			t.Errorf("a copy shares %v", shared)
		}
		files = append(files, f)
	}
	if shared := clone.Shared(files[0], files[1]); shared != nil {
		t.Errorf("files on two disks share %v", shared)
	}
}

func TestDedupeSharesOnlyWhatIsEqual(t *testing.T) {
	const size = 9 << 20
	dir, content := testenv.XFS(t, 512<<20), slices.Concat(noise(1, size), noise(2, block))
	src, dst := create(t, dir, slices.Concat(noise(1, size), noise(3, block))), create(t, dir, content)
	shared, err := clone.Dedupe(t.Context(), dst, src, []clone.Run{{Dst: size, Src: size, Length: block}, {Length: size}})
	must(t, err)
	got, _ := os.ReadFile(dst.Name())
	if ranges := clone.Shared(dst, src); shared != size || !slices.Equal(ranges, []sparse.Range{{End: size}}) || !bytes.Equal(got, content) {
		t.Errorf("%d bytes are shared, in %v, and that the content is the same is %v", shared, ranges, bytes.Equal(got, content))
	}
}
