// Package disks keeps the disks that VMs run on, in a folder for each.
package disks

import (
	"context"
	"log/slog"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// Set is safe for concurrent use.
type Set struct {
	// Reserve, if set, claims the room for a copy. With reflink there is no need.
	Reserve func(dir string, bytes int64) (release func(), err error)

	snapshots *snapshots.Cache
	dir, node string
	log       *slog.Logger

	life    context.Context
	end     context.CancelFunc
	work    sync.WaitGroup
	origins sync.Map // *origin, by the name of the disks
}

// Open uses dir, making it if need be.
func Open(dir, node string, cache *snapshots.Cache, log *slog.Logger) (*Set, error) {
	s := &Set{snapshots: cache, dir: dir, node: node, log: log}
	s.life, s.end = context.WithCancel(context.Background())
	return s, os.MkdirAll(dir, 0o700)
}

// Close leaves the disks that are not settled to the next node. It keeps their snapshots held.
func (s *Set) Close() {
	s.end()
	s.work.Wait()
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
	return s.add(from, true, func(name string) ([]string, error) { return nil, snapshot.CopyDisks(s.Dir(name), from) })
}

// add has a new folder filled by fill, which returns what it has written beside the private disk.
func (s *Set) add(from string, copies bool, fill func(name string) ([]string, error)) (name string, flushed func() error, err error) {
	name = ids.New(s.node)
	dir := s.Dir(name)
	if s.Reserve != nil && copies {
		release, err := s.Reserve(dir, sparse.Allocated(filepath.Join(from, vmm.DiskFile)))
		if err != nil {
			return "", nil, err
		}
		defer release()
	}
	if err := os.Mkdir(dir, 0o700); err != nil {
		return "", nil, err
	}
	written, err := fill(name)
	if err != nil {
		s.Remove(name)
		return "", nil, err
	}
	var flushing errgroup.Group
	flushing.Go(func() error { return durable.SyncAll(append(written, filepath.Join(dir, vmm.DiskFile), dir, s.dir)...) })
	return name, flushing.Wait, nil
}

// Remove deletes a VM's disks. An empty name is none.
func (s *Set) Remove(name string) {
	if name == "" {
		return
	}
	defer s.forget(name)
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
