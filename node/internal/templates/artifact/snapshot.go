package artifact

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"filippo.io/age"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

// The snapshot's layer, once decrypted and unpacked, is the length of a Sealed, that as
// JSON, and then each of the snapshot's files but the base disk, in the order of their
// names. A file is a list of extents, each followed by its bytes, and then an empty one.

// Sealed is what goes with a snapshot, and is as private.
type Sealed struct {
	Manifest snapshot.Manifest   `json:"manifest"`
	Kernel   api.Kernel          `json:"kernel"`
	Env      map[string]string   `json:"env,omitempty"`
	Secrets  []api.SecretBinding `json:"secrets,omitempty"`
	// Egress is the policy of the sandbox that a checkpoint was taken of.
	Egress *api.EgressPolicy `json:"egress,omitempty"`
	// Agent is the bake's: see state.Bake.
	Agent int `json:"agent,omitempty"`
}

type extent struct{ Start, End int64 }

func (s Sealed) files() []string {
	return slices.DeleteFunc(slices.Sorted(maps.Keys(s.Manifest.Sizes)), func(name string) bool { return name == vmm.BaseFile })
}

// WriteSnapshot writes the layer of the snapshot in dir. It opens only with the same key,
// and beside the same encoded recipe, which names the base disk.
func WriteSnapshot(w io.Writer, key Key, recipe []byte, sealed Sealed, dir string) error {
	header, err := json.Marshal(sealed)
	if err != nil {
		return err
	}
	encrypted, err := age.Encrypt(w, wrapper{key, recipe})
	if err != nil {
		return err
	}
	err = compress(encrypted, func(w io.Writer) error {
		_, err := w.Write(append(binary.BigEndian.AppendUint32(nil, uint32(len(header))), header...))
		for _, name := range sealed.files() {
			if err == nil {
				err = writeFile(w, filepath.Join(dir, name))
			}
		}
		return err
	})
	if err != nil {
		return err
	}
	return encrypted.Close()
}

func writeFile(w io.Writer, path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	for e := (extent{}); ; {
		if e.Start, e.End, err = sparse.NextData(f, e.End); err != nil {
			return err
		}
		if err := binary.Write(w, binary.BigEndian, e); err != nil || e.Start == e.End {
			return err
		}
		if _, err := io.Copy(w, io.NewSectionReader(f, e.Start, e.End-e.Start)); err != nil {
			return err
		}
	}
}

// ErrUnwanted is ReadSnapshot's error if wanted says no.
var ErrUnwanted = errors.New("the snapshot is not wanted")

// ReadSnapshot completes the snapshot in dir, which has the base disk already. It writes
// nothing unless wanted agrees, and asks room now and then whether to go on.
func ReadSnapshot(r io.Reader, key Key, recipe []byte, dir string, wanted func(Sealed) bool, room func() error) (sealed Sealed, err error) {
	plain, err := age.Decrypt(r, wrapper{key, recipe})
	if err != nil {
		return sealed, err
	}
	// All that is read from here on was written by a node that has the key.
	err = decompress(plain, func(r io.Reader) error {
		var length uint32
		if err := binary.Read(r, binary.BigEndian, &length); err != nil {
			return err
		}
		header, err := io.ReadAll(io.LimitReader(r, int64(length)))
		if err == nil {
			err = json.Unmarshal(header, &sealed)
		}
		switch {
		case err != nil:
			return err
		case sealed.Manifest.Format > snapshot.Format || !wanted(sealed):
			return ErrUnwanted
		}
		for _, name := range sealed.files() {
			if err := readFile(r, filepath.Join(dir, filepath.Base(name)), sealed.Manifest.Sizes[name], room); err != nil {
				return err
			}
		}
		return nil
	})
	if err == nil {
		_, err = snapshot.Seal(dir, sealed.Manifest)
	}
	return sealed, err
}

func readFile(r io.Reader, path string, size int64, room func() error) error {
	return create(path, size, func(f *os.File) error {
		for {
			var e extent
			if err := binary.Read(r, binary.BigEndian, &e); err != nil || e.Start >= e.End {
				return err
			}
			if err := fill(f, r, e.Start, min(e.End, size), room); err != nil {
				return err
			}
		}
	})
}
