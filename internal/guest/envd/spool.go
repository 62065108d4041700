package envd

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"
)

// maxInMemory is how much of an upload needs no room on the disk while it arrives, so
// that a small file can be replaced on a full one.
const maxInMemory = 64 << 10

// A Spool keeps an upload away from the file that it replaces until all of it has arrived.
type Spool struct {
	scratch func() (*os.File, error)
	writing sync.RWMutex // shared by replacements, and held alone while frozen
	frozen  bool
}

// NewSpool takes a source of empty files that have no name, and so cannot be left behind.
func NewSpool(scratch func() (*os.File, error)) *Spool {
	return &Spool{scratch: scratch}
}

// Freeze waits for the replacements under way and holds back others until Thaw, so that
// a snapshot of the disk has none half done. It does neither once its patience is spent.
// Freeze and Thaw must not be called concurrently.
func (s *Spool) Freeze(patience time.Duration) {
	for deadline := time.Now().Add(patience); !s.frozen && time.Now().Before(deadline); {
		if s.frozen = s.writing.TryLock(); !s.frozen {
			time.Sleep(time.Millisecond)
		}
	}
}

// Thaw undoes any Freeze.
func (s *Spool) Thaw() {
	if s.frozen {
		s.frozen = false
		s.writing.Unlock()
	}
}

// receive reads content to its end, and only then calls replace with all of it.
func (s *Spool) receive(content io.Reader, replace func(whole io.Reader, size int64) error) error {
	var head bytes.Buffer
	size, err := head.ReadFrom(io.LimitReader(content, maxInMemory))
	if err != nil {
		return err
	}
	var whole io.Reader = &head
	if size == maxInMemory {
		f, err := s.scratch()
		if err != nil {
			return err
		}
		defer f.Close()
		if size, err = io.Copy(f, io.MultiReader(&head, content)); err != nil {
			if failed, ok := errors.AsType[*os.PathError](err); ok {
				return fmt.Errorf("keep the upload on the disk until it is whole: %w; make room, or remove the old file first", failed.Err)
			}
			return err
		}
		whole = io.NewSectionReader(f, 0, size)
	}
	s.writing.RLock()
	defer s.writing.RUnlock()
	return replace(whole, size)
}
