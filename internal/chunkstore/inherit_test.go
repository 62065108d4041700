package chunkstore

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/keyring"
	folder "github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/test/testenv"
)

// descend makes a folder beside parent's, whose memory is a reflink of that one's. It returns the memory's path.
func descend(t testing.TB, parent Base, id string) (Base, string) {
	child := Base{id, filepath.Join(filepath.Dir(parent.Dir), id)}
	expect(t, os.Mkdir(child.Dir, 0o700), nil)
	memory := filepath.Join(child.Dir, "memory")
	expect(t, clone.Path(memory, filepath.Join(parent.Dir, "memory")), nil)
	return child, memory
}

// ancestor uploads the first of a line, from a disk with reflink.
func ancestor(t testing.TB, a *Store, memory []byte) Base {
	b := Base{"ancestor", filepath.Join(testenv.XFS(t, 2<<30), "ancestor")}
	expect(t, os.Mkdir(b.Dir, 0o700), nil)
	expect(t, os.WriteFile(filepath.Join(b.Dir, "memory"), memory, 0o600), nil)
	must(a.Upload(t.Context(), tenant, b.ID, b.Dir))
	return b
}

// digestOfRelease1 follows the format, and shares no code with an upload.
func digestOfRelease1(key *keyring.Key, data []byte) []byte {
	digest := key.NewHash()
	digest.Write(binary.BigEndian.AppendUint64(nil, uint64(len(data))))
	for offset := 0; offset < len(data); offset += chunkSize {
		var chunk [chunkSize]byte
		if copy(chunk[:], data[offset:]); chunk != zeros {
			name := key.NewHash()
			name.Write(chunk[:])
			digest.Write(append(binary.BigEndian.AppendUint64(nil, uint64(offset)), name.Sum(nil)[:nameSize]...))
		}
	}
	return digest.Sum(nil)
}

func expectStored(t *testing.T, a *Store, b Base) {
	t.Helper()
	memory := must(os.ReadFile(filepath.Join(b.Dir, "memory")))
	expect(t, content{"memory": memory}.check(t, a, b.ID), nil)
	if s := must(a.open(t.Context(), tenant, b.ID)); !bytes.Equal(s.files[0].Digest, digestOfRelease1(s.key, memory)) {
		t.Fatalf("%s has the wrong digest", b.ID)
	}
}

func TestOnlyWhatChangedIsRead(t *testing.T) {
	const size = 32 << 20
	a := New(newMemoryStore(), ageKeys(t))
	parent := ancestor(t, a, append(noise(1, size-1<<20), make([]byte, 1<<20)...))
	child, memory := descend(t, parent, "child")
	dirty := map[int64][]byte{}
	for _, page := range rand.New(rand.NewPCG(1, 1)).Perm(size / chunkSize)[:256] {
		dirty[int64(page)*chunkSize] = noise(uint64(page+10), chunkSize)
	}
	patch(t, memory, size, dirty)
	if stats := must(a.Upload(t.Context(), tenant, child.ID, child.Dir, parent)); stats.Read != 1<<20 || stats.Reused < size-2<<20 {
		t.Errorf("a change of 1 MiB cost %+v", stats)
	}
	expectStored(t, a, child)
	if stats := must(a.Upload(t.Context(), tenant, "blind", child.Dir, Base{ID: parent.ID})); stats.Read != size || stats.Uploaded > 2<<20 {
		t.Errorf("without the base's folder it cost %+v", stats)
	}
}

// Each generation writes, zeroes, punches and resizes, and builds on any two of its ancestors, whose
// packs may be lost.
func TestInheritedExtentsAreRight(t *testing.T) {
	s, random := newMemoryStore(), rand.New(rand.NewPCG(5, 6))
	a := small(s, ageKeys(t))
	line := []Base{ancestor(t, a, noise(1, 100*chunkSize+9))}
	var read, held int64
	for i := range 40 {
		child, memory := descend(t, line[len(line)-1], fmt.Sprint(i))
		size, pieces := int64(95*chunkSize+random.IntN(10*chunkSize)), map[int64][]byte{}
		for range random.IntN(4) {
			pieces[random.Int64N(size)] = [][]byte{noise(random.Uint64(), 1+random.IntN(3*chunkSize)), make([]byte, 2*chunkSize)}[random.IntN(2)]
		}
		patch(t, memory, size, pieces)
		f := must(os.OpenFile(memory, os.O_RDWR, 0))
		expect(t, sparse.Punch(f, random.Int64N(size), 1+random.Int64N(2*chunkSize)), nil)
		expect(t, f.Close(), nil)
		if object := objects(s)[random.IntN(len(s.objects))]; bytes.HasPrefix(s.objects[object], []byte(packMagic)) {
			delete(s.objects, object)
		}
		stats := must(a.Upload(t.Context(), tenant, child.ID, child.Dir, line[random.IntN(len(line))], line[max(0, len(line)-1-random.IntN(2))]))
		expectStored(t, a, child)
		line, read, held = append(line, child), read+stats.Read, held+sparse.Allocated(memory)
	}
	if read > held*9/10 {
		t.Errorf("%d of %d bytes were read, so next to nothing was inherited", read, held)
	}
}

func TestLongLineageOfReflinksStaysCompact(t *testing.T) {
	s := newMemoryStore()
	a := New(s, nil)
	last := ancestor(t, a, make([]byte, 140*chunkSize))
	for i := range 60 {
		child, memory := descend(t, last, fmt.Sprint(i))
		patch(t, memory, 140*chunkSize, map[int64][]byte{0: noise(uint64(i), 30*chunkSize), int64(30+i) * chunkSize: noise(uint64(1000+i), chunkSize)})
		must(a.Upload(t.Context(), tenant, child.ID, child.Dir, last))
		expect(t, a.Delete(t.Context(), tenant, last.ID), nil)
		must(a.Collect(t.Context()))
		last = child
	}
	expectStored(t, a, last)
	if n := len(objects(s)); n > thinAllowed+8 {
		t.Errorf("the last snapshot holds %d objects", n)
	}
}

// The clock is synctest's, so this counts the requests that wait for one another.
func TestRoundTripsDoNotGrowWithTheBases(t *testing.T) {
	trips := func(bases, packs int) (count time.Duration) {
		s := newMemoryStore()
		var earlier []Base
		for i := range bases {
			content{"memory": noise(uint64(i), 3*packs*chunkSize)}.upload(t, small(s, nil), fmt.Sprint(i))
			earlier = append(earlier, Base{ID: fmt.Sprint(i)})
		}
		synctest.Test(t, func(t *testing.T) {
			start := time.Now()
			sample(9).upload(t, New(hooked{s, func(_, _ string, call func() error) error {
				time.Sleep(time.Second)
				return call()
			}}, nil), "next", earlier...)
			count = time.Since(start) / time.Second
		})
		return count
	}
	if few, many := trips(1, 3), trips(3, indexesAtOnce/3); many != few {
		t.Errorf("an upload waits %d times on a small base, and %d times on large ones", few, many)
	}
}

func TestWhatAStartNeedsComesFirst(t *testing.T) {
	const block = 64 << 10 // of a working set
	files := content{
		"base.ext4": noise(1, 9*block), "disk.ext4": noise(2, 3*block+100), "kernel": noise(3, block), "memory": noise(4, 9*block), "state": noise(5, 5000),
	}
	m := folder.Manifest{Sizes: map[string]int64{}, First: map[string]folder.WorkingSet{"memory": {{2, 1}, {7, 1}}, "base.ext4": {{5, 2}}, "disk.ext4": {{3, 9}}}}
	var total int64
	for name, data := range files {
		m.Sizes[name], total = int64(len(data)), total+int64(len(data))
	}
	files[folder.ManifestFile] = must(json.Marshal(m))
	a, dir := New(newMemoryStore(), nil), files.write(t)
	expect(t, os.Symlink("nowhere", filepath.Join(dir, ".sidecar")), nil)
	if stats := must(a.Upload(t.Context(), tenant, "id", dir)); stats.Read != total+int64(len(files[folder.ManifestFile])) {
		t.Errorf("%d bytes were read, of about %d", stats.Read, total)
	}
	expect(t, files.check(t, a, "id"), nil)
	var order []string
	for _, f := range must(a.open(t.Context(), tenant, "id")).files {
		for _, e := range f.extents {
			order = append(order, fmt.Sprintf("%03d:%s@%d", e.chunk, f.Name, e.start))
		}
	}
	slices.Sort(order)
	const want = "000:snapshot.json@0 001:state@0 003:memory@32 019:memory@112 035:base.ext4@80 067:disk.ext4@48 068:base.ext4@0 "
	if got := strings.Join(order, " "); !strings.HasPrefix(got, want) {
		t.Errorf("the pack has\n%s\nand should start with\n%s", got, want)
	}
}

// Each request takes 20 ms, and 10 MiB have changed in scattered pages.
func BenchmarkSmallChange(b *testing.B) {
	for _, size := range []int{64 << 20, 512 << 20} {
		b.Run(fmt.Sprint(size>>20, "MiB"), func(b *testing.B) {
			s, keys := newMemoryStore(), ageKeys(b)
			parent := ancestor(b, New(s, keys), noise(1, size))
			child, memory := descend(b, parent, "child")
			dirty := map[int64][]byte{}
			for _, page := range rand.New(rand.NewPCG(1, 1)).Perm(size / chunkSize)[:10<<20/chunkSize] {
				dirty[int64(page)*chunkSize] = noise(uint64(page+10), chunkSize)
			}
			patch(b, memory, int64(size), dirty)
			expect(b, durable.SyncDir(child.Dir), nil)
			for b.Loop() {
				distant := hooked{sharedRanges{s.clone()}, func(op, _ string, call func() error) error {
					if op != "relist" {
						time.Sleep(20 * time.Millisecond)
					}
					return call()
				}}
				b.ReportMetric(float64(must(New(distant, keys).Upload(b.Context(), tenant, child.ID, child.Dir, parent)).Read)/(1<<20), "MiB-read")
			}
		})
	}
}

// sharedRanges does not copy a whole pack to answer for its index.
type sharedRanges struct{ *memoryStore }

func (s sharedRanges) GetRange(_ context.Context, key string, offset, length int64) ([]byte, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	data := s.objects[key][offset:]
	return bytes.Clone(data[:min(length, int64(len(data)))]), nil
}
