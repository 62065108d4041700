package chunkstore

import (
	"encoding/binary"
	"encoding/json"
	"path/filepath"
	"slices"
	"testing"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/test/testenv"
)

func FuzzManifestName(f *testing.F) {
	testenv.Seed(f, `{"name":"memory","size":40960}`, `{"name":"../a/.","size":9223372036854775807}`)
	f.Fuzz(func(t *testing.T, text string) {
		var entry file
		if json.Unmarshal([]byte(text), &entry) != nil || entry.unpack(1) != nil {
			return
		}
		if filepath.Dir(filepath.Join("/snapshot", entry.Name)) != "/snapshot" || entry.Size < 0 {
			t.Errorf("it has a file %q of %d bytes", entry.Name, entry.Size)
		}
	})
}

func FuzzManifestExtents(f *testing.F) {
	const chunks, packs = 1000, 3
	testenv.Seed(f, appendNumbers(nil, 0, 10, 0, 0, 200, 300, 2, packChunks-300, 0, 490, 1, 5))
	f.Fuzz(func(t *testing.T, packed []byte) {
		entry := file{Name: "memory", Size: chunks * chunkSize, Packed: packed}
		if entry.unpack(packs) != nil {
			return
		}
		var end int64
		for _, e := range entry.extents {
			if e.start < end || e.start+int64(e.count) > chunks || e.pack >= packs {
				t.Fatalf("after chunk %d comes %+v", end, e)
			}
			end = e.start + int64(e.count)
		}
		entry.pack()
		again := file{Name: entry.Name, Size: entry.Size, Packed: entry.Packed}
		if err := again.unpack(packs); err != nil || !slices.Equal(again.extents, entry.extents) {
			t.Errorf("%v is read back as %v: %v", entry.extents, again.extents, err)
		}
	})
}

// With no tenant key, whoever writes to the store can give any index a right checksum.
func FuzzPackIndex(f *testing.F) {
	testenv.Seed(f, append(appendNumbers(nil, 2, 100), make([]byte, 2*nameSize)...), append(appendNumbers(nil, 65, 9000, 70), make([]byte, 65*nameSize)...))
	f.Fuzz(func(t *testing.T, index []byte) {
		p := pack{object: "pack", key: &keyring.Key{}}
		sealed := p.key.Seal(nil, p.object, []byte(packMagic), index)
		if p.decodeIndex(append(binary.BigEndian.AppendUint32([]byte(packMagic), uint32(len(sealed))), sealed...)) != nil {
			return
		}
		frames := len(p.offsets) - 1
		if len(p.names) > min(packChunks, frames*frameChunks) || !slices.IsSorted(p.offsets) || p.offsets[frames]-p.offsets[0] > int64(frames)*maxFrame {
			t.Errorf("it has %d chunks in frames at %v", len(p.names), p.offsets)
		}
	})
}
