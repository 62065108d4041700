package templates

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/fleet/kv/kvtest"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/rootfs"
	"github.com/kilnvm/kiln/test/testenv"
	"github.com/kilnvm/kiln/test/testimage"
)

func randomSums(seed uint64, count int) []uint32 {
	random, sums := rand.New(rand.NewPCG(seed, 1)), make([]uint32, count)
	for i := range sums {
		sums[i] = random.Uint32()
	}
	return sums
}

func TestASketchIsTheLeastSums(t *testing.T) {
	for seed := range uint64(200) {
		sums := randomSums(seed, int(seed))
		for i := range sums {
			sums[i] %= 150 // for repeats and zeros
		}
		least := slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(sums))), func(sum uint32) bool { return sum == 0 })
		var want []byte
		for _, sum := range least[:min(len(least), sketchSize)] {
			want = append(want, 0, 0, 0, byte(sum))
		}
		if got := sketchOf(sums); !bytes.Equal(got, want) {
			t.Fatalf("seed %d: %v, want %v", seed, got, want)
		}
	}
}

func TestAlikeBuilds(t *testing.T) {
	s := newShelf(t)
	system, runtime, other := randomSums(1, 6000), randomSums(2, 3000), randomSums(3, 6000)
	build := func(tenant, name string, layers ...[]uint32) string {
		return s.mustBuild(tenant, name, func(t *state.Build) { t.Sketch = sketchOf(slices.Concat(layers...)) })
	}
	var systems []string
	for i := range 4 {
		systems = append(systems, build("acme", fmt.Sprint("system", i), system))
	}
	withRuntime := build("acme", "runtime", runtime)
	build("acme", "other", other)
	s.mustBuild("acme", "of-release-1")
	foreign := build("default", "same", system, runtime)

	wanted := &state.Build{Tenant: "acme", Sketch: sketchOf(slices.Concat(runtime, system))}
	all := func(string) bool { return true }
	s.want("all", s.alike(wanted, all), []string{systems[3], withRuntime, systems[2]})
	s.want("those that are kept", s.alike(wanted, func(id string) bool { return id == systems[0] || id == foreign }), systems[:1])
	s.want("of another tenant", s.alike(&state.Build{Tenant: "default", Sketch: wanted.Sketch}, all), []string{foreign})
	s.want("with no sketch", s.alike(&state.Build{Tenant: "acme"}, all), []string{})
	s.want("with a damaged one", s.alike(&state.Build{Tenant: "acme", Sketch: wanted.Sketch[1:]}, all), []string{})
}

func TestRunsAreFoundWhereverTheyLie(t *testing.T) {
	random := rand.New(rand.NewPCG(7, 8))
	for round := range uint64(200) {
		theirs, want := randomSums(round, 500), 0
		var ours []uint32
		for range random.IntN(8) {
			first := random.IntN(len(theirs))
			piece := theirs[first:min(first+random.IntN(60), len(theirs))]
			if ours = append(slices.Concat(ours, piece), random.Uint32N(2)); len(piece) >= minRun {
				want += len(piece)
			}
		}
		left, got := slices.Clone(ours), 0
		for _, r := range takeRuns(left, theirs) {
			dst, src, count := r.Dst/sparse.Block, r.Src/sparse.Block, r.Length/sparse.Block
			if got += int(count); !slices.Equal(ours[dst:][:count], theirs[src:][:count]) || slices.Max(left[dst:][:count]) != 0 {
				t.Fatalf("round %d: %+v is not equal, or not cleared", round, r)
			}
		}
		if got != want {
			t.Fatalf("round %d: the runs have %d blocks, want %d", round, got, want)
		}
	}
}

// layerOf has files of all sizes that do not compress, in folders that other layers have too.
func layerOf(seed byte, size int) (layer testimage.Layer) {
	source := rand.NewChaCha8([32]byte{seed})
	for random := rand.New(source); size > 0; {
		body := make([]byte, min(size, 1+random.IntN(1<<(8+random.IntN(12)))))
		_, _ = source.Read(body)
		layer, size = append(layer, testimage.File(fmt.Sprintf("usr/%d/%x", random.IntN(40), random.Uint64()), string(body))), size-len(body)
	}
	return layer
}

// deliverImage adds a build whose base disk is that of an image.
func (s *shelf) deliverImage(tenant, name string, layers ...testimage.Layer) (id string) {
	return s.mustDeliver(tenant, name, func(t *state.Build) {
		dir := s.Snapshots.Path(t.BuildID)
		_, err := rootfs.Build(s.t.Context(), testimage.New(layers...).Archive(s.t), filepath.Join(dir, vmm.BaseFile), rootfs.Options{})
		s.check(err)
		s.check(os.Remove(filepath.Join(dir, snapshot.ManifestFile)))
		_, err = snapshot.Seal(dir, snapshot.Manifest{})
		s.check(err)
	})
}

func (s *shelf) bytesIn(st store.Store) (total int64) {
	objects, err := st.List(s.t.Context(), "tenants/")
	s.check(err)
	for _, o := range objects {
		total += o.Size
	}
	return total
}

func (s *shelf) baseDisk(id string) []byte {
	content, err := os.ReadFile(s.baseOf(id))
	s.check(err)
	return content
}

// reopenWith starts s anew with another cache of snapshots.
func (s *shelf) reopenWith(cache snapshots.Config) {
	config := s.Config
	var err error
	config.Snapshots, err = snapshots.New(cache)
	s.check(err)
	s.open(config)
}

const mebibyte = 1 << 20

func TestTemplatesOfATenantShareTheirLayersInTheStore(t *testing.T) {
	f := kvtest.New(t)
	a, b := newMember(t, f, "x"), newMember(t, f, "x")
	system, extra := layerOf(1, 64*mebibyte), layerOf(2, 10*mebibyte)
	first := a.deliverImage("acme", "first", system)
	before := a.bytesIn(f)
	b.check(b.Fleet.sync(t.Context()))
	second := b.deliverImage("acme", "second", system, extra)
	grown := a.bytesIn(f) - before
	t.Logf("the first template takes %.1f MiB, and the second, built on another node, %.1f", float64(before)/mebibyte, float64(grown)/mebibyte)
	if grown > 12*mebibyte {
		t.Errorf("a layer of 10 MiB has added %d bytes", grown)
	}

	a.check(a.Snapshots.DeleteUpload(t.Context(), "acme", first))
	_, err := a.Snapshots.Chunks.Collect(t.Context())
	a.check(err)
	want := b.baseDisk(second)
	b.Snapshots.Remove(second)
	_, _, release, err := b.Open(t.Context(), Want{Tenant: "acme", Template: "second"})
	b.check(err)
	defer release()
	if !bytes.Equal(b.baseDisk(second), want) {
		t.Error("without the first template, the second comes back with another disk")
	}

	before = a.bytesIn(f)
	if b.deliverImage("default", "second", system, extra); a.bytesIn(f)-before < 74*mebibyte {
		t.Errorf("another tenant's has added only %d bytes", a.bytesIn(f)-before)
	}
}

func TestALoneNodeSharesLayersOnItsDiskAndInItsStore(t *testing.T) {
	s, st := newShelf(t), &storetest.Memory{}
	cache := s.Snapshots.Config
	cache.Dir, cache.Chunks, s.Host.Reflink = testenv.XFS(t, 1<<30), chunkstore.New(st, nil), true
	s.reopenWith(cache)
	used := func() int64 {
		// A freeze waits for what the file system frees in the background.
		dir, err := os.Open(cache.Dir)
		s.check(err)
		defer dir.Close()
		const freeze, thaw = 0xc0045877, 0xc0045878
		s.check(unix.IoctlSetInt(int(dir.Fd()), freeze, 0))
		s.check(unix.IoctlSetInt(int(dir.Fd()), thaw, 0))
		var stat unix.Statfs_t
		s.check(unix.Statfs(cache.Dir, &stat))
		return int64(stat.Blocks-stat.Bfree) * stat.Bsize
	}
	system, extra := layerOf(1, 64*mebibyte), layerOf(2, 10*mebibyte)
	s.check(s.Store(t.Context(), "acme", s.deliverImage("acme", "first", system)))
	disk, stored := used(), s.bytesIn(st)
	second := s.deliverImage("acme", "second", system, extra)
	s.check(s.Store(t.Context(), "acme", second))
	disk, stored = used()-disk, s.bytesIn(st)-stored
	t.Logf("the second template takes %.1f MiB of the disk, and %.1f of the store", float64(disk)/mebibyte, float64(stored)/mebibyte)
	if disk > 20*mebibyte || stored > 12*mebibyte {
		t.Errorf("a layer of 10 MiB has taken %d bytes of the disk, and %d of the store", disk, stored)
	}
	disk = used()
	if foreign := s.deliverImage("default", "second", system, extra); used()-disk < 74*mebibyte || !bytes.Equal(s.baseDisk(foreign), s.baseDisk(second)) {
		t.Errorf("another tenant's takes only %d bytes, or differs", used()-disk)
	}
}
