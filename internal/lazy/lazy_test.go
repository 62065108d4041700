package lazy

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/blocksum"
	"github.com/kilnvm/kiln/internal/sparse"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// A fixture is a partial file with holes, whose faults are served unless it is down.
type fixture struct {
	t       *testing.T
	random  *rand.Rand
	path    string
	content []byte
	writer  *Writer
	down    bool
}

func newFixture(t *testing.T, seed uint64) *fixture { return newFixtureIn(t, t.TempDir(), seed) }

func newFixtureIn(t *testing.T, dir string, seed uint64) *fixture {
	f := &fixture{t: t, random: rand.New(rand.NewPCG(seed, 0)), path: filepath.Join(dir, "file")}
	f.content = make([]byte, 60*sparse.Block+f.random.IntN(8)*512)
	var data []sparse.Range
	for at := 0; at < len(f.content); at += sparse.Block {
		if end := min(at+sparse.Block, len(f.content)); f.random.IntN(4) > 0 {
			copy(f.content[at:end], f.noise(end-at))
			data = sparse.Extend(data, sparse.Range{Start: int64(at), End: int64(end)})
		}
	}
	var err error
	f.writer, err = Create(f.path, int64(len(f.content)), data)
	check(t, err)
	t.Cleanup(func() { f.writer.Close() })
	return f
}

func (f *fixture) noise(size int) []byte {
	data := make([]byte, size)
	for i := range data {
		data[i] = byte(1 + f.random.IntN(255))
	}
	return data
}

// some returns a range of whole sectors.
func (f *fixture) some() (offset int64, length int) {
	start := f.random.IntN(len(f.content) / 512)
	return int64(start) * 512, 512 * (1 + f.random.IntN(min(40, len(f.content)/512-start)))
}

func (f *fixture) put(r sparse.Range) {
	for _, absent := range f.writer.Absent(r) {
		check(f.t, f.writer.Put(absent.Start, f.content[absent.Start:absent.End], nil, 0))
	}
}

func (f *fixture) finish() {
	f.put(f.writer.All())
	check(f.t, f.writer.Finish(f.path))
}

func (f *fixture) reader() *Reader {
	data, present, err := OpenFiles(f.path)
	check(f.t, err)
	r, err := NewReader(data, present, func(fault Fault) {
		if !f.down {
			f.put(fault.Range)
		}
	})
	check(f.t, err)
	return r
}

func (f *fixture) overlay(disk string) *Overlay {
	data, own, err := OpenOverlayFiles(disk)
	check(f.t, err)
	o, err := NewOverlay(data, own, f.reader())
	check(f.t, err)
	return o
}

func TestAReaderWaitsForBlocksThroughAChangeOfWriter(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		f := newFixture(t, 1)
		r := f.reader()
		defer r.Close()
		got := make([]byte, len(f.content))
		check(t, r.Read(t.Context(), got[:9000], 0))
		lacking := f.writer.Remaining()

		f.down = true
		ctx, cancel := context.WithTimeout(t.Context(), time.Hour)
		defer cancel()
		if err := r.Read(ctx, got, 0); !errors.Is(err, context.DeadlineExceeded) {
			t.Fatalf("a read of absent blocks has ended with %v", err)
		}
		f.writer.Close()
		var err error
		f.writer, err = Reopen(f.path, false)
		if check(t, err); f.writer.Remaining() != lacking || f.writer.Finish(f.path) == nil {
			t.Errorf("the next writer lacks %d bytes, not %d", f.writer.Remaining(), lacking)
		}
		f.down = false
		if check(t, r.Read(t.Context(), got, 0)); !bytes.Equal(got, f.content) {
			t.Error("the reader got other bytes")
		}
		f.finish()
		if check(t, r.Read(t.Context(), got, 0)); IsPartial(f.path) || blocksum.StateOf(f.path) != blocksum.Sealed {
			t.Error("the finished file is partial, or has no sums")
		}
		check(t, blocksum.Scrub(t.Context(), f.path, func(int) error { return nil }))
	})
}

// The disk grows by a block at a time, so that each write of the data and of the sums fails once.
func TestABlockThatFindsNoRoomStaysAbsent(t *testing.T) {
	dir, room := t.TempDir(), 1
	if err := unix.Mount("tmpfs", dir, "tmpfs", 0, "nr_blocks=1"); err != nil {
		t.Skipf("a full disk needs root, to mount one: %v", err)
	}
	t.Cleanup(func() { check(t, unix.Unmount(dir, 0)) })
	f := newFixtureIn(t, dir, 1)
	r := f.reader()
	defer r.Close()
	for err := f.writer.Put(0, f.content, nil, 0); err != nil; err = f.writer.Put(0, f.content, nil, 0) {
		if !errors.Is(err, unix.ENOSPC) {
			t.Fatal(err)
		}
		for _, present := range f.writer.All().Without(f.writer.Absent(f.writer.All())) {
			got := make([]byte, present.Len())
			if check(t, r.Read(t.Context(), got, present.Start)); !bytes.Equal(got, f.content[present.Start:present.End]) {
				t.Fatalf("with room for %d blocks, %v is present and wrong", room, present)
			}
		}
		room++
		check(t, unix.Mount("tmpfs", dir, "tmpfs", unix.MS_REMOUNT, fmt.Sprint("nr_blocks=", room)))
	}
	check(t, f.writer.Finish(f.path))
	if err := blocksum.Scrub(t.Context(), f.path, func(int) error { return nil }); err != nil || room < 30 {
		t.Errorf("after %d writes that failed, a scrub gives %v", room-1, err)
	}
}

func TestADoubtedFileLacksJustWhatIsDamaged(t *testing.T) {
	for seed := range uint64(20) {
		f := newFixture(t, seed)
		f.finish()
		at := f.random.Int64N(int64(len(f.content)))
		file, err := os.OpenFile(f.path, os.O_WRONLY, 0)
		check(t, err)
		_, err = file.WriteAt([]byte{^f.content[at]}, at)
		check(t, errors.Join(err, file.Close()))

		f.writer.Close()
		f.writer, err = Doubt(f.path)
		check(t, err)
		check(t, f.writer.Check(f.writer.All()))
		want := sparse.Range{Start: at, End: at + 1}.Blocks()
		if want.End = min(want.End, int64(len(f.content))); !slices.Equal(f.writer.Absent(f.writer.All()), []sparse.Range{want}) {
			t.Fatalf("with damage at %d, it lacks %v", at, f.writer.Absent(f.writer.All()))
		}
		f.finish()
		if got, _ := os.ReadFile(f.path); !bytes.Equal(got, f.content) {
			t.Fatal("it has not been mended")
		}
	}
}

// After a crash each sector must be as it was flushed, or as some later write left it.
func TestAnOverlayAgainstAModel(t *testing.T) {
	for seed := range uint64(60) {
		synctest.Test(t, func(t *testing.T) {
			f, disk := newFixture(t, seed), filepath.Join(t.TempDir(), "disk")
			check(t, CreateOverlay(disk, int64(len(f.content))))
			o, model := f.overlay(disk), bytes.Clone(f.content)
			sinceFlush := [][]byte{bytes.Clone(model)}
			for step := range 60 {
				switch offset, length := f.some(); f.random.IntN(10) {
				case 0:
					check(t, o.Flush())
					sinceFlush = [][]byte{bytes.Clone(model)}
				case 1:
					o.Close()
					o = f.overlay(disk)
					check(t, o.Read(t.Context(), model, 0))
					for at := 0; at < len(model); at += 512 {
						if !slices.ContainsFunc(sinceFlush, func(was []byte) bool { return bytes.Equal(was[at:at+512], model[at:at+512]) }) {
							t.Fatalf("seed %d: a crash has left a sector at %d that was never there", seed, at)
						}
					}
				case 2, 3, 4:
					got := make([]byte, length)
					if check(t, o.Read(t.Context(), got, offset)); !bytes.Equal(got, model[offset:][:length]) {
						t.Fatalf("seed %d: other bytes at %d", seed, offset)
					}
				default:
					data := f.noise(length)
					if f.random.IntN(4) == 0 {
						clear(data)
					}
					check(t, o.Write(t.Context(), data, offset))
					copy(model[offset:], data)
					sinceFlush = append(sinceFlush, bytes.Clone(model))
				}
				if step == 40 && seed%2 == 0 {
					f.finish()
					check(t, o.Merge(t.Context()))
				}
			}
			f.finish()
			if err := MergeDisk(t.Context(), disk, f.path); !errors.Is(err, ErrInUse) {
				t.Errorf("a disk that is in use was merged: %v", err)
			}
			check(t, o.Flush())
			o.Close()
			check(t, MergeDisk(t.Context(), disk, f.path))
			if got, _ := os.ReadFile(disk); !bytes.Equal(got, model) || IsPartial(disk) {
				t.Fatalf("seed %d: the merged disk differs", seed)
			}
		})
	}
}

func TestWholeBlocksAreWrittenWithNothingFromBelow(t *testing.T) {
	f, disk := newFixture(t, 1), filepath.Join(t.TempDir(), "disk")
	f.down = true
	check(t, CreateOverlay(disk, int64(len(f.content))))
	o := f.overlay(disk)
	defer o.Close()
	over, cancel := context.WithCancel(t.Context())
	cancel() // so that any wait fails
	data, got := f.noise(20*sparse.Block), make([]byte, 20*sparse.Block)
	if check(t, errors.Join(o.Write(over, data, sparse.Block), o.Flush(), o.Read(over, got, sparse.Block))); !bytes.Equal(got, data) {
		t.Error("other bytes came back")
	}
}

func TestAnOverlayGrowsPastItsLowerFile(t *testing.T) {
	f, disk := newFixture(t, 2), filepath.Join(t.TempDir(), "disk")
	size := int64(len(f.content))
	check(t, CreateOverlay(disk, size))
	o := f.overlay(disk)
	defer o.Close()
	f.finish()
	check(t, os.Truncate(disk, 2*size))
	want, across := append(bytes.Clone(f.content), make([]byte, size)...), f.noise(3*sparse.Block)
	copy(want[size-100:], across)
	got := make([]byte, o.Size())
	if check(t, errors.Join(o.Write(t.Context(), across, size-100), o.Flush(), o.Read(t.Context(), got, 0))); !bytes.Equal(got, want) {
		t.Error("the overlay gives other bytes")
	}
	check(t, o.Merge(t.Context()))
	if got, _ := os.ReadFile(disk); !bytes.Equal(got, want) {
		t.Error("the merged disk has other bytes")
	}
}
