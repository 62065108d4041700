// Package disks keeps the disks that VMs run on, in a folder for each.
package disks

import (
	"log/slog"
	"os"
	"path/filepath"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// Set is safe for concurrent use.
type Set struct {
	// Reserve, if set, claims the room for a copy. With reflink there is no need.
	Reserve func(dir string, bytes int64) (release func(), err error)

	dir, node string
	log       *slog.Logger
}

// Open uses dir, making it if need be.
func Open(dir, node string, log *slog.Logger) (*Set, error) {
	return &Set{dir: dir, node: node, log: log}, os.MkdirAll(dir, 0o700)
}

// Dir is where a VM's disks are.
func (s *Set) Dir(name string) string { return filepath.Join(s.dir, name) }

// Size is the room that a VM's private disk takes.
func (s *Set) Size(name string) int64 {
	return sparse.Allocated(filepath.Join(s.Dir(name), vmm.DiskFile))
}

// Add copies the disks of a snapshot or a VM. Until a record names the copy, the
// next start of the node sweeps it away.
//
// The source may be deleted once that record is saved, so the copy must be on disk by
// then. flushed waits for that, which lets the flush hide behind the VM's start.
func (s *Set) Add(from string) (name string, flushed func() error, err error) {
	name = ids.New(s.node)
	dir := s.Dir(name)
	if s.Reserve != nil {
		release, err := s.Reserve(dir, sparse.Allocated(filepath.Join(from, vmm.DiskFile)))
		if err != nil {
			return "", nil, err
		}
		defer release()
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return "", nil, err
	}
	if err := snapshot.CopyDisks(dir, from); err != nil {
		s.Remove(name)
		return "", nil, err
	}
	var flushing errgroup.Group
	flushing.Go(func() error { return durable.SyncAll(filepath.Join(dir, vmm.DiskFile), dir, s.dir) })
	return name, flushing.Wait, nil
}

// Remove deletes a VM's disks. An empty name is none.
func (s *Set) Remove(name string) {
	if name == "" {
		return
	}
	if err := os.RemoveAll(s.Dir(name)); err != nil {
		s.log.Error("cannot remove a VM's disks", "error", err)
	}
}

// Sweep removes every machine that is not to be kept. Nothing else may be using the
// store meanwhile.
func (s *Set) Sweep(keep map[string]bool) error {
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		if !keep[entry.Name()] {
			s.Remove(entry.Name())
		}
	}
	return err
}
