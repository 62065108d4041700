// Package disks keeps the disks that VMs run on, in a folder for each.
package disks

import (
	"context"
	"errors"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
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

// Size is the room that a VM's private disk and its writable volumes take.
func (s *Set) Size(name string) int64 { return sparse.Allocated(writable(s.Dir(name))...) }

// writable lists the paths of those in a folder.
func writable(dir string) []string { return vmm.WritableFiles(dir, vmm.DrivesIn(dir)) }

// Add copies the disks of a snapshot or a VM. Until a record names the copy, the
// next start of the node sweeps it away.
//
// The source may be deleted once that record is saved, so the copy must be on disk by
// then. flushed waits for that, which lets the flush hide behind the VM's start.
func (s *Set) Add(from string) (name string, flushed func() error, err error) {
	return s.add(func(name string) ([]string, error) {
		release, err := s.reserve(name, func() int64 { return sparse.Allocated(writable(from)...) })
		if err != nil {
			return nil, err
		}
		defer release()
		return nil, snapshot.CopyDisks(s.Dir(name), from)
	})
}

// AddLinks is Add for disks on which no VM will run, and which so need no copy. It flushes them.
func (s *Set) AddLinks(from string) (string, error) {
	name, flushed, err := s.add(func(name string) (_ []string, err error) {
		for _, path := range writable(from) {
			err = errors.Join(err, snapshot.LinkFile(filepath.Join(s.Dir(name), filepath.Base(path)), path))
		}
		return nil, err
	})
	if err != nil {
		return "", err
	}
	return name, flushed()
}

func (s *Set) reserve(name string, bytes func() int64) (release func(), err error) {
	if s.Reserve == nil {
		return func() {}, nil
	}
	return s.Reserve(s.Dir(name), bytes())
}

// add has a new folder filled by fill, which returns what it has written beside the disks.
func (s *Set) add(fill func(name string) ([]string, error)) (name string, flushed func() error, err error) {
	name = ids.New(s.node)
	if err := os.Mkdir(s.Dir(name), 0o700); err != nil {
		return "", nil, err
	}
	written, err := fill(name)
	if err != nil {
		s.Remove(name)
		return "", nil, err
	}
	return name, flush(slices.Concat(written, writable(s.Dir(name)), []string{s.Dir(name), s.dir})), nil
}

func flush(paths []string) (wait func() error) {
	var flushing errgroup.Group
	flushing.Go(func() error { return durable.SyncAll(paths...) })
	return flushing.Wait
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
