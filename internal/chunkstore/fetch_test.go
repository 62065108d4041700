package chunkstore

import (
	"bytes"
	"context"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync"
	"sync/atomic"
	"testing"

	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

// counted counts the bytes of frames that are read from a store.
type counted struct {
	store.Store
	bytes atomic.Int64
}

func (c *counted) GetRange(ctx context.Context, key string, offset, length int64) ([]byte, error) {
	if offset > 0 {
		c.bytes.Add(length)
	}
	return c.Store.GetRange(ctx, key, offset, length)
}

const fetchedSize = 6<<20 + 1000

// scattered has a hole, chunks that are in both files, and a short last chunk.
func scattered(seed uint64) content {
	c := content{"memory": noise(seed, fetchedSize), "disk": noise(seed+1, 1<<20)}
	clear(c["memory"][1<<20 : 2<<20])
	copy(c["memory"][3<<20:], c["disk"][:300*chunkSize/2])
	return c
}

// fetchInPieces has several readers ask for random parts at once, and then for the rest.
func (c content) fetchInPieces(t *testing.T, cs *Store, id string, adjust func(*Fetcher)) {
	t.Helper()
	layout, dir := must(cs.Layout(t.Context(), tenant, id)), t.TempDir()
	fetcher, targets := cs.NewFetcher(layout), map[string]Target{}
	for _, f := range layout.Files() {
		out := must(os.Create(filepath.Join(dir, f.Name)))
		defer out.Close()
		targets[f.Name] = &plainTarget{file: out, size: f.Size, present: sparse.NewSet(f.Size)}
	}
	fetcher.Target = func(name string) Target { return targets[name] }
	adjust(fetcher)
	var readers sync.WaitGroup
	for seed := range uint64(8) {
		readers.Go(func() {
			for random, i := rand.New(rand.NewPCG(seed, 0)), 0; i < 10; i++ {
				start := random.Int64N(fetchedSize)
				r := sparse.Range{Start: start, End: min(start+1+random.Int64N(600<<10), fetchedSize)}
				err := fetcher.Fetch(t.Context(), Ranges{"memory": {r}})
				if got := make([]byte, r.Len()); err != nil || must(targets["memory"].(*plainTarget).file.ReadAt(got, start)) == 0 || !bytes.Equal(got, c["memory"][r.Start:r.End]) {
					t.Errorf("%v is not there after its fetch: %v", r, err)
				}
			}
		})
	}
	readers.Wait()
	for name, want := range c {
		expect(t, fetcher.Fetch(t.Context(), Ranges{name: {{End: int64(len(want))}}}), nil)
		if !bytes.Equal(must(os.ReadFile(filepath.Join(dir, name))), want) {
			t.Errorf("%s came back with other content", name)
		}
	}
}

func TestNothingIsFetchedTwiceAndNoSourceIsTrusted(t *testing.T) {
	objects := &counted{Store: &storetest.Memory{}}
	cs, parent, child := New(objects, ageKeys(t)), scattered(1), scattered(1)
	// The child has the parent's chunks in other places, and 1 MiB of its own.
	copy(child["memory"][4<<20:], parent["memory"][:1<<20])
	copy(child["memory"], noise(9, 1<<20))
	all := parent.upload(t, cs, "parent").Uploaded + child.upload(t, cs, "child", Base{ID: "parent"}).Uploaded

	spoilt := func(c content) content {
		c = content{"memory": bytes.Clone(c["memory"]), "disk": c["disk"][:len(c["disk"])-100]}
		c["memory"][5<<20] ^= 1
		return c
	}
	copyOf := func(c content) func(*Fetcher) {
		return func(f *Fetcher) { f.Copies = must(cs.Copies(t.Context(), tenant, Base{"parent", c.write(t)})) }
	}
	peerWith := func(c content) func(*Fetcher) {
		return func(f *Fetcher) {
			f.Peer = func(_ context.Context, name string, ranges []sparse.Range) (data []byte) {
				for _, r := range ranges {
					data = append(data, c[name][r.Start:min(r.End, int64(len(c[name])))]...)
				}
				return data
			}
		}
	}
	const frame = maxFrame
	for name, c := range map[string]struct {
		adjust      func(*Fetcher)
		least, most int64
	}{
		"the store alone":  {func(*Fetcher) {}, 5 << 20, all},
		"a local copy":     {copyOf(parent), 1 << 20, 1<<20 + frame},
		"a damaged copy":   {copyOf(spoilt(parent)), 1<<20 + frame, 1<<20 + 3*frame},
		"a copy that went": {copyOf(content{}), 5 << 20, all},
		"a peer":           {peerWith(child), 0, 0},
		"a lying peer":     {peerWith(spoilt(child)), frame - 2000, 2 << 20},
	} {
		objects.bytes.Store(0)
		child.fetchInPieces(t, cs, "child", c.adjust)
		if got := objects.bytes.Load(); got < c.least || got > c.most {
			t.Errorf("with %s, %d bytes came from the store, want %d to %d", name, got, c.least, c.most)
		}
	}
}

// putCounter counts the writes to a file.
type putCounter struct {
	Target
	puts atomic.Int64
}

func (c *putCounter) Put(offset int64, data []byte, from *os.File, fromOffset int64) error {
	c.puts.Add(1)
	return c.Target.Put(offset, data, from, fromOffset)
}

func TestAChunkThatRepeatsIsWrittenInRuns(t *testing.T) {
	const times = 1000
	cs, c := New(&storetest.Memory{}, ageKeys(t)), content{"memory": append(bytes.Repeat(noise(1, chunkSize), times), noise(2, 100)...)}
	c.upload(t, cs, "id")
	out, size := must(os.Create(filepath.Join(t.TempDir(), "memory"))), int64(len(c["memory"]))
	defer out.Close()
	fetcher, target := cs.NewFetcher(must(cs.Layout(t.Context(), tenant, "id"))), &putCounter{Target: &plainTarget{file: out, size: size, present: sparse.NewSet(size)}}
	fetcher.Target = func(string) Target { return target }
	expect(t, fetcher.Fetch(t.Context(), Ranges{"memory": {{End: size}}}), nil)
	if puts := target.puts.Load(); puts > times/frameChunks+1 || !bytes.Equal(must(os.ReadFile(out.Name())), c["memory"]) {
		t.Errorf("the file has taken %d writes, or is wrong", puts)
	}
}

func TestADuplicateKeepsPacksUntilItGoes(t *testing.T) {
	objects, c := folderStore(t), sample(1)
	cs := small(objects, ageKeys(t))
	c.upload(t, cs, "original")
	layout := must(cs.Layout(t.Context(), tenant, "original"))
	expect(t, cs.Duplicate(t.Context(), layout, "pin-a-1"), nil)
	expect(t, cs.Delete(t.Context(), tenant, "original"), nil)
	expect(t, cs.Duplicate(t.Context(), layout, "pin-a-late"), store.ErrNotFound)
	must(impatient(objects).Collect(t.Context()))
	expect(t, cs.DeleteAll(t.Context(), tenant, "pin-b-"), nil)
	expect(t, c.check(t, cs, "pin-a-1"), nil)
	expect(t, cs.DeleteAll(t.Context(), tenant, "pin-a-"), nil)
	expectEmptied(t, objects)
}
