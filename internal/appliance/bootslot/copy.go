package bootslot

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/kilnvm/kiln/internal/durable"
)

// ownDir, on the ESP, has the host's config and identity.
const ownDir = "kiln"

// commonFiles reads those files of the ESP that belong to neither slot.
func (s *Slots) commonFiles() (map[string][]byte, error) {
	files, esp := map[string][]byte{}, os.DirFS(s.esp(""))
	return files, fs.WalkDir(esp, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
		case name == entryDir || name == path.Dir(kernelFile("a")):
			return fs.SkipDir
		case !entry.IsDir() && name != "loader/random-seed": // which no two disks may share
			files[name], err = fs.ReadFile(esp, name)
		}
		return err
	})
}

// Edition changes whenever CopyTo would do something else. It is empty while the running slot
// is on trial.
func (s *Slots) Edition() (string, error) {
	running, _, err := s.Status()
	if err != nil || running.State != Good {
		return "", err
	}
	files, err := s.commonFiles()
	return fmt.Sprintf("%x", sha256.Sum256(fmt.Appendf(nil, "%v %x", running, files))), err
}

// CopyTo makes another system disk, whose ESP is mounted below root, boot the running slot as
// this one does. That disk's other slot stays as its way back. writeRoot fills one of its slots.
func (s *Slots) CopyTo(root string, writeRoot func(slot string) error) error {
	twin := &Slots{root: root}
	running, _, err := s.Status()
	if err := errors.Join(err, os.MkdirAll(twin.esp(entryDir), 0o700)); err != nil {
		return err
	}
	files, err := s.commonFiles()
	for _, name := range []string{kernelFile(running.Name), releaseFile(running.Name)} {
		if err == nil {
			files[name], err = os.ReadFile(s.esp(name))
		}
	}
	entries, readErr := readEntries(twin.esp(entryDir))
	if err := errors.Join(err, readErr); err != nil {
		return err
	}
	// The kernel has its root's hash, and an entry is written only after both.
	if _, whole := entries[running.Name]; !whole || !twin.has(kernelFile(running.Name), files[kernelFile(running.Name)]) {
		if err := twin.markEmpty(running); err != nil {
			return err
		}
		if err := writeRoot(running.Name); err != nil {
			return err
		}
	}
	for name, content := range files {
		if err := twin.put(name, content); err != nil {
			return err
		}
	}
	if err := twin.put(running.entry.path(), running.entry.content(running.Release)); err != nil {
		return err
	}
	return twin.removeAllBut(running.entry, files)
}

func (s *Slots) has(name string, content []byte) bool {
	kept, err := os.ReadFile(s.esp(name))
	return err == nil && bytes.Equal(kept, content)
}

func (s *Slots) put(name string, content []byte) error {
	if s.has(name, content) {
		return nil
	}
	if err := os.MkdirAll(filepath.Dir(s.esp(name)), 0o700); err != nil {
		return err
	}
	return durable.WriteFile(s.esp(name), content, 0o600)
}

// removeAllBut removes the entries that could be chosen before one, and what an earlier
// installation has left of its config.
func (s *Slots) removeAllBut(chosen entry, files map[string][]byte) error {
	esp := os.DirFS(s.esp(""))
	own, _ := fs.Glob(esp, ownDir+"/*")
	entries, _ := fs.Glob(esp, entryDir+"/*")
	for _, name := range slices.Concat(own, entries) {
		_, wanted := files[name]
		e, isEntry := parseEntry(path.Base(name))
		if wanted || isEntry && (e == chosen || e.slot != chosen.slot && e.sequence < chosen.sequence && e.counter == "") {
			continue
		}
		if err := os.RemoveAll(s.esp(name)); err != nil {
			return err
		}
	}
	return durable.Sync(s.esp(entryDir))
}
