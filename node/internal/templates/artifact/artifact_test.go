package artifact

import (
	"bytes"
	"encoding/json"
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/rootfs"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func roomy() error { return nil }

func always(Sealed) bool { return true }

const token = "the-guests-token"

// machine makes a snapshot of files with random holes, one of which no release has yet.
func machine(t *testing.T, random *rand.Rand) *snapshot.Snapshot {
	dir := t.TempDir()
	for _, name := range append([]string{vmm.DiskFile, vmm.MemoryFile, vmm.StateFile, "a-later-file"}, vmm.SharedFiles...) {
		size := random.Int64N(1 << 20)
		check(t, create(filepath.Join(dir, name), size, func(f *os.File) (err error) {
			for range random.IntN(5) {
				data := bytes.Repeat([]byte(token), random.IntN(9000))
				if offset := random.Int64N(size + 1); err == nil {
					_, err = f.WriteAt(data[:min(int64(len(data)), size-offset)], offset)
				}
			}
			return err
		}))
	}
	s, err := snapshot.Seal(dir, snapshot.Manifest{Token: token})
	check(t, err)
	return s
}

func seal(t *testing.T, s *snapshot.Snapshot) []byte {
	var layer bytes.Buffer
	check(t, WriteSnapshot(&layer, Key{1}, []byte("recipe"), Sealed{Manifest: s.Manifest}, s.Dir))
	return layer.Bytes()
}

func TestLayersComeBackAsTheyWent(t *testing.T) {
	random := rand.New(rand.NewPCG(1, 2))
	for range 5 {
		s, dir := machine(t, random), t.TempDir()
		var disk bytes.Buffer
		size, err := WriteDisk(&disk, filepath.Join(s.Dir, vmm.BaseFile))
		check(t, err)
		check(t, ReadDisk(&disk, filepath.Join(dir, vmm.BaseFile), size, roomy))
		_, err = ReadSnapshot(bytes.NewReader(seal(t, s)), Key{1}, []byte("recipe"), dir, always, roomy)
		check(t, err)
		entries, err := os.ReadDir(s.Dir)
		check(t, err)
		for _, entry := range entries {
			sent, _ := os.ReadFile(filepath.Join(s.Dir, entry.Name()))
			if got, err := os.ReadFile(filepath.Join(dir, entry.Name())); err != nil || !bytes.Equal(got, sent) {
				t.Errorf("%s differs (%v)", entry.Name(), err)
			}
		}
	}
}

func TestASnapshotOpensOnlyAsItWasSealed(t *testing.T) {
	random := rand.New(rand.NewPCG(3, 4))
	layer := seal(t, machine(t, random))
	refuse := func(what string, layer []byte, key Key, recipe string) {
		dir := t.TempDir()
		if _, err := ReadSnapshot(bytes.NewReader(layer), key, []byte(recipe), dir, always, roomy); err == nil {
			t.Errorf("it opens with %s", what)
		}
		if _, err := snapshot.Open(dir); err == nil {
			t.Errorf("with %s, a snapshot is left", what)
		}
	}
	refuse("another key", layer, Key{2}, "recipe")
	refuse("another recipe", layer, Key{1}, "recipE")
	refuse("a byte added", append(bytes.Clone(layer), 0), Key{1}, "recipe")
	for range 20 {
		at, altered := random.IntN(len(layer)), bytes.Clone(layer)
		altered[at] ^= 1
		refuse("a bit changed", altered, Key{1}, "recipe")
		refuse("its end cut off", layer[:at], Key{1}, "recipe")
	}
	if bytes.Contains(layer, []byte(token)) || decompress(bytes.NewReader(layer), func(r io.Reader) error { return failure(io.ReadAll(r)) }) == nil {
		t.Error("the layer can be read without the key")
	}
}

func failure[T any](_ T, err error) error { return err }

func TestADiskCostsNoMoreThanItSays(t *testing.T) {
	const size = 64 << 20
	var layer bytes.Buffer
	check(t, compress(&layer, func(w io.Writer) error { return failure(w.Write(make([]byte, size))) }))
	read := func(says int64, room func() error) (path string, err error) {
		path = filepath.Join(t.TempDir(), "disk")
		return path, ReadDisk(bytes.NewReader(layer.Bytes()), path, says, room)
	}
	path, err := read(size, roomy)
	check(t, err)
	if info, err := os.Stat(path); err != nil || info.Sys().(*syscall.Stat_t).Blocks > 64 {
		t.Errorf("zeros take room: %+v, %v", info, err)
	}
	for _, says := range []int64{1, size - 1, size + 1, 2 * size} {
		if _, err := read(says, roomy); err == nil {
			t.Errorf("it passes for %d bytes", says)
		}
	}
	asked := 0
	_, err = read(size, func() error {
		if asked++; asked > 1 {
			return syscall.ENOSPC
		}
		return nil
	})
	if !errors.Is(err, syscall.ENOSPC) {
		t.Errorf("with no room left: %v", err)
	}
}

func TestRecipesAreChecked(t *testing.T) {
	read := func(field string, value any, edit func(*rootfs.Artifact)) error {
		encoded, err := Recipe{DiskDigest: "sha256:1", DiskBytes: 1}.Encode()
		check(t, err)
		fields := map[string]any{}
		check(t, json.Unmarshal(encoded, &fields))
		fields[field] = value
		a := &rootfs.Artifact{ConfigType: RecipeType, Layers: []rootfs.Blob{{MediaType: DiskType, Digest: "sha256:1"}}}
		a.Config, err = json.Marshal(fields)
		check(t, err)
		if edit != nil {
			edit(a)
		}
		return failure(Read(a))
	}
	check(t, read("a_later_field", 1, nil))
	for _, c := range []struct {
		phrase string
		err    error
	}{
		{"upgrade Kiln", read("format", Format+1, nil)},
		{"damaged", read("format", nil, nil)},
		{"damaged", read("disk_bytes", -1, nil)},
		{"damaged", read("size", "large", nil)},
		{"damaged", read("ready_timeout_seconds", 1<<62, nil)},
		{"damaged", read("", nil, func(a *rootfs.Artifact) { a.Config = nil })},
		{"architecture", read("architecture", "vax", nil)},
		{"layers", read("disk_digest", "sha256:2", nil)},
		{"layers", read("snapshot", Label{}, nil)},
		{"layers", read("", nil, func(a *rootfs.Artifact) { a.Layers = nil })},
		{"variables", read("env", map[string]string{"A=B": ""}, nil)},
		{"variables", read("env", map[string]string{"A": "\x00"}, nil)},
		{"variables", read("env", map[string]string{"A": strings.Repeat("x", 300<<10)}, nil)},
		{"recipe is larger", read("start", strings.Repeat("x", 1<<20), nil)},
		{"template build --image", read("", nil, func(a *rootfs.Artifact) { a.ConfigType = "application/vnd.oci.image.config.v1+json" })},
	} {
		if api.CodeOf(c.err) != api.CodeImageInvalid || !strings.Contains(c.err.Error(), c.phrase) {
			t.Errorf("got %v, want an error about %s", c.err, c.phrase)
		}
	}
}
