package snapshots

import (
	"context"
	"errors"
	"path/filepath"
	"slices"

	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
)

// Want says which snapshot to open. A VM that starts lazily keeps it, as JSON.
type Want struct {
	Tenant string `json:"tenant"`
	ID     string `json:"id"`
	// Memory is false when only the disks will be used.
	Memory bool `json:"memory,omitempty"`
	// Lazy says that a VM is to start from it, which can do with a partial snapshot.
	Lazy bool `json:"-"`
	// Uploaded says that the store has the snapshot.
	Uploaded bool `json:"uploaded,omitempty"`
	// Borrow says that no record of this node names it. What is fetched then goes after
	// its use, unless MarkStored is called meanwhile.
	Borrow bool `json:"borrow,omitempty"`
	// Like lists snapshots that have much of it, if they are here.
	Like []string `json:"like,omitempty"`
	// Build and Bake are what it is, or came from, and Node is where it was last. They say which
	// peers to ask, and may be empty.
	Build string `json:"build,omitempty"`
	Bake  string `json:"bake,omitempty"`
	Node  string `json:"node,omitempty"`
}

// files lists those of s that will be used.
func (w Want) files(s *snapshot.Snapshot) []string {
	restores := w.Memory && s.HasMemory()
	names := s.Files(restores)
	if w.Lazy && restores && s.Platform.VMM == firecracker.Name {
		return slices.DeleteFunc(names, func(name string) bool { return name == vmm.KernelFile || name == vmm.InitramfsFile })
	}
	return names
}

// Open checks a snapshot, and holds it until release is called. It fetches one whose folder is gone,
// and mends one that is damaged. That goes on if ctx ends, and a later call joins it.
func (c *Cache) Open(ctx context.Context, want Want) (s *snapshot.Snapshot, release func(), err error) {
	c.mu.Lock()
	h, release := c.hold(want.ID)
	c.mu.Unlock()
	for err = errEnded; errors.Is(err, errEnded); {
		var f *fill
		if s, f, err = c.find(want); f != nil {
			s, err = f.open(ctx, want)
		}
	}
	if err != nil {
		release()
		return nil, nil, err
	}
	c.mu.Lock()
	if h.opened = true; s.Partial {
		h.origin = want
	}
	c.mu.Unlock()
	if want.Uploaded {
		c.Touch(want.ID)
	}
	return s, release, nil
}

// Origin says how to get the rest of a partial snapshot, which the caller holds.
func (c *Cache) Origin(s *snapshot.Snapshot, memory bool) Want {
	c.mu.Lock()
	defer c.mu.Unlock()
	want := c.held[filepath.Base(s.Dir)].origin
	want.Memory, want.Lazy = memory, false
	return want
}

// find returns a snapshot that the caller holds if it can be used as it is, or else the fill that
// makes it so.
func (c *Cache) find(want Want) (*snapshot.Snapshot, *fill, error) {
	if f := c.fillOf(want.ID); f != nil {
		return nil, f, nil
	}
	s, err := c.openWhole(want)
	if err == nil && !slices.ContainsFunc(want.files(s), func(name string) bool { return c.trust.judge(filepath.Join(s.Dir, name)) != trusted }) {
		return s, nil, nil
	}
	if err != nil && (!want.Uploaded || !errors.Is(err, snapshot.ErrDamaged)) {
		return nil, nil, err
	}
	return nil, c.joinFill(want, false), nil
}

func (c *Cache) openWhole(want Want) (*snapshot.Snapshot, error) {
	s, err := snapshot.Open(c.Path(want.ID))
	if err != nil {
		return nil, err
	}
	return s, s.Check(want.Memory && s.HasMemory())
}

// Adopt goes on with a snapshot that the last node left partial under a VM that still runs. The
// caller holds it. It returns once it has the VM's maps, which a new check of a shared file would replace.
func (c *Cache) Adopt(want Want) { <-c.joinFill(want, true).prepared }

// Await returns once all that want names has arrived, without hurrying that. The caller holds the
// snapshot. It outlasts every fault but the loss of a block that a guest has asked for.
func (c *Cache) Await(ctx context.Context, want Want) error {
	want.Lazy = false
	for backoff := patience; ; {
		_, f, err := c.find(want)
		if f != nil {
			err = f.await(ctx, want)
		}
		if err == nil || f == nil || f.lostBlock() != nil {
			return err
		}
		if err := backoff.Wait(ctx); err != nil {
			return err
		}
	}
}

// Progress returns how many bytes of a snapshot are still to come, and why they do not, if so.
func (c *Cache) Progress(id string) (remaining int64, problem error) {
	if f := c.fillOf(id); f != nil {
		return f.progress()
	}
	return 0, nil
}

// Lacking is Progress for one file.
func (c *Cache) Lacking(id, name string) int64 {
	if f := c.fillOf(id); f != nil && f.isPrepared() && f.parts[name] != nil {
		return f.parts[name].Remaining()
	}
	return 0
}
