// Package scratch shares out the disk for what tenants upload to build from.
package scratch

import (
	"io"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

// step is how much is written between two looks at the disk.
const step = 1 << 20

// A Disk says how much may be written. An admission.Gate is one.
type Disk interface {
	AdmitWrite() error
	SpareDisk() int64
}

// Space lets a tenant's uploads take as much of the disk as they leave to spare. It is safe
// for concurrent use.
type Space struct {
	disk Disk

	mu   sync.Mutex
	held map[string]int64
}

// New returns a space of which nobody holds any.
func New(disk Disk) *Space { return &Space{disk: disk, held: map[string]int64{}} }

// Copy writes an upload to a file. n counts towards the tenant's share, even after an error,
// until it is given to Release.
func (s *Space) Copy(tenant string, file io.Writer, upload io.Reader) (n int64, err error) {
	for {
		if err := s.Admit(tenant); err != nil {
			return n, err
		}
		more, err := io.CopyN(file, upload, step)
		s.Count(tenant, more)
		if n += more; err == io.EOF { //nolint:errorlint // only a bare EOF is the upload's own end
			return n, nil
		} else if err != nil {
			return n, err
		}
	}
}

// Admit refuses a tenant that may upload no more for now.
func (s *Space) Admit(tenant string) error {
	if err := s.disk.AdmitWrite(); err != nil {
		return err
	}
	spare := s.disk.SpareDisk()
	s.mu.Lock()
	defer s.mu.Unlock()
	if held := s.held[tenant]; held > spare {
		return api.Errorf(api.CodeQuotaExceeded, "the tenant's uploads take %s, which is its share of the node's spare disk; let some builds end first, or have a step download the large files", size.Format(held))
	}
	return nil
}

// Count adds bytes that are on the disk already.
func (s *Space) Count(tenant string, n int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.held[tenant] += n; s.held[tenant] == 0 {
		delete(s.held, tenant)
	}
}

// Release is for bytes that have left the disk.
func (s *Space) Release(tenant string, n int64) { s.Count(tenant, -n) }
