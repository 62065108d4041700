package launch

import (
	"context"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/sandbox/disks"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
)

// A Source is what a VM starts from. It is only read.
type Source struct {
	Disks  string             // a snapshot's folder, or a failed sandbox's
	Memory *snapshot.Snapshot // nil for a boot
	// Partial is the snapshot in Disks if not all of it is there yet.
	Partial *snapshot.Snapshot
	// Size and Hardware are those that its guest had.
	Size     api.Size
	Hardware vmm.Hardware
	// Unmounted says that its guest has none of the sandbox's volumes. Volumes has those that need a bay.
	Unmounted bool
	Volumes   []Volume
	// Poolable lets a pooled guest of Memory stand in for a restore.
	Poolable bool
	// Resumes says that Memory is the sandbox's own pause, and lets its standby do so.
	Resumes bool
}

// A Volume is the content that a bay is to be loaded with.
type Volume = disks.Volume

// SourceOf never falls back to a boot unasked.
func SourceOf(s *snapshot.Snapshot, boot bool) (Source, error) {
	from := Source{Disks: s.Dir, Size: templates.SizeOf(s), Hardware: s.Shape.Hardware}
	if s.Partial {
		from.Partial = s
	}
	if boot {
		return from, nil
	}
	if !s.HasMemory() {
		return Source{}, api.Errorf(api.CodeNoMemory, `the snapshot is of the disk alone, so no process can go on; ask for a boot (--boot, or "boot": true)`)
	}
	from.Memory = s
	return from, nil
}

// Want names one of a sandbox's snapshots.
type Want struct {
	Record   *state.Sandbox
	Snapshot *state.Snapshot
	// Boot says that only the disks will be used.
	Boot bool
	// Borrow says that the sandbox is not this node's.
	Borrow bool
}

func (w Want) inCache(lazy bool) snapshots.Want {
	r := w.Record
	like := []string{r.BakeID, r.Store.Base}
	for _, m := range r.Mounts {
		like = append(like, m.Content)
	}
	return snapshots.Want{
		Tenant: r.Tenant, ID: w.Snapshot.ID, Memory: !w.Boot, Lazy: lazy, Uploaded: w.Snapshot.Uploaded, Borrow: w.Borrow,
		Like: slices.DeleteFunc(like, func(id string) bool { return id == "" }), Build: r.BuildID, Bake: r.BakeID, Node: r.Node,
	}
}

// Open holds a whole snapshot until u is run, fetching it from the store if need be.
func (l *Launcher) Open(ctx context.Context, u *undo.Stack, w Want) (*snapshot.Snapshot, error) {
	return l.open(ctx, u, w.inCache(false))
}

func (l *Launcher) open(ctx context.Context, u *undo.Stack, want snapshots.Want) (*snapshot.Snapshot, error) {
	s, release, err := l.Snapshots.Open(ctx, want)
	if err == nil {
		u.Push(release)
	}
	return s, err
}

// OpenSource is Open for a VM to start from, which need not wait for all of it. It spares the
// fetch of a snapshot that could not be restored here.
func (l *Launcher) OpenSource(ctx context.Context, u *undo.Stack, w Want) (Source, error) {
	if err := l.CheckPlatform(w.Snapshot); err != nil && !w.Boot {
		return Source{}, err
	}
	// Its own copy of a volume that it reads is then the one that all readers on the host have.
	for _, m := range w.Record.Mounts {
		if m.ReadOnly && !m.Shared && !l.Snapshots.IsWhole(w.Snapshot.ID) {
			if release, err := l.Volumes.OpenMounted(ctx, w.Record.Tenant, m); err == nil {
				u.Push(release)
			}
		}
	}
	s, err := l.open(ctx, u, w.inCache(true))
	if err != nil {
		return Source{}, err
	}
	return SourceOf(s, w.Boot)
}

// OpenPause is OpenSource for a resume. A pause of the disk alone is booted.
func (l *Launcher) OpenPause(ctx context.Context, u *undo.Stack, w Want) (Source, error) {
	w.Snapshot, w.Boot = w.Record.Pause, w.Boot || w.Record.Pause.DiskOnly
	from, err := l.OpenSource(ctx, u, w)
	from.Resumes = from.Memory != nil
	return from, err
}

// CheckPlatform refuses a snapshot with memory that this node cannot restore.
func (l *Launcher) CheckPlatform(s *state.Snapshot) (err error) {
	if !s.DiskOnly {
		_, err = l.Host.DriverFor(vmm.Platform(s.Platform))
	}
	return err
}
