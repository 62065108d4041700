package templates

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"syscall"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Want says what a sandbox is to start from.
type Want struct {
	Tenant string
	// Template is NAME, NAME:TAG or a build id.
	Template string
	// Size is the build's own, but for the fields that are set.
	Size api.Size
	// Boot says that only the disks will be used, so any platform's will do.
	Boot bool
	// Bays says that it is to have volumes.
	Bays bool
	// Lazy says that a VM is to start from it, which can do with a partial snapshot.
	Lazy bool
	// NoWait has Open answer template_preparing instead of waiting for a bake.
	NoWait bool
	// Patience is how long that bake may wait for room.
	Patience time.Duration
}

// outdated reports that a bake's memory was made for another platform or fleet, and that
// the build's recipe can make it anew.
func (c *Catalog) outdated(t *state.Build, b state.Bake) bool {
	return !t.FromCheckpoint && (b.Foreign || vmm.Platform(b.Platform).Mismatch(c.Host.Driver.Platform()) != "")
}

// A choice is the build that a Want means, and the bake.
type choice struct {
	build      *state.Build
	bake       state.Bake // has only its tenant and size if it is yet to be made
	size       api.Size   // that was asked for, if any
	lazy, bays bool       // see Want
}

// choose reads only the index. The caller holds c.mu.
func (c *Catalog) choose(want Want) (choice, error) {
	t, err := c.index.find(want.Tenant, want.Template)
	if err != nil {
		return choice{}, err
	}
	size, err := SizeOver(want.Size, t.Size)
	if err != nil {
		return choice{}, err
	}
	usable := slices.DeleteFunc(slices.Clone(t.Bakes), func(b state.Bake) bool {
		return !mayUse(want.Tenant, t, b) || !want.Boot && c.outdated(t, b) || want.Bays && b.Hardware.Fixed()
	})
	exact := func(b state.Bake) bool { return b.Size == size }
	grows := func(b state.Bake) bool {
		return b.Takes(size) || want.Boot && size.DiskBytes >= b.DiskBytes && (t.FromCheckpoint || !b.Hardware.Fixed())
	}
	for _, fits := range []func(state.Bake) bool{exact, grows} {
		if i := slices.IndexFunc(usable, fits); i >= 0 {
			return choice{build: t, bake: usable[i], size: size}, nil
		}
	}
	// A tenant's or a platform's first bake is of the template's own size, and so serves all that that does.
	first, asked := t.Bake(), size
	if own := c.Builder.shapeOf(t, false); (state.Bake{Size: t.Size, Hardware: own.Hardware}).Takes(size) && !slices.ContainsFunc(usable, func(b state.Bake) bool { return b.Size == t.Size && !b.Hardware.Fixed() }) {
		size = t.Size
	}
	switch {
	case t.FromCheckpoint && want.Bays && first.Hardware.Fixed():
		return choice{}, api.Errorf(api.CodeInvalidRequest, "the template %s was made from a checkpoint of an earlier release, which cannot take volumes; make it again from a new sandbox", t.Name)
	case t.FromCheckpoint:
		return choice{}, api.Errorf(api.CodeNeedsBoot, "the template %s was made from a checkpoint that cannot take that size and keep its processes; "+
			`leave the size out, or ask for a boot (--boot, or "boot": true), which takes any with no less disk`, t.Name)
	case want.Bays && c.holdsFormats():
		return choice{}, api.Errorf(api.CodeInvalidRequest, "volumes: %v", c.HoldNewFormats())
	case size == first.Size && mayUse(want.Tenant, t, first):
		return choice{build: t, bake: state.Bake{Tenant: t.Tenant, Size: size}, size: asked}, nil
	case size != first.Size && c.MaxSizes == 0:
		return choice{}, api.Errorf(api.CodeLimitReached, "this node bakes no other sizes (templates.max_sizes); build a template of the size that you need")
	}
	return choice{build: t, bake: state.Bake{Tenant: want.Tenant, Size: size}, size: asked}, nil
}

// view is the build as a tenant's sandbox gets it, with the chosen bake alone.
func (ch choice) view(tenant string) *state.Build {
	t := *ch.build
	t.Bakes, t.Size, t.Kernel, t.Platform = []state.Bake{ch.bake}, ch.size.Over(ch.bake.Size), ch.bake.Kernel, ch.bake.Platform
	if t.Tenant != tenant {
		t.Secrets = nil
	}
	return &t
}

// Peek returns the template that Open would, if that needs no bake. It reads no disk.
func (c *Catalog) Peek(want Want) (t *state.Build, ok bool) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	ch, err := c.choose(want)
	if err != nil || ch.bake.ID == "" {
		return nil, false
	}
	return ch.view(want.Tenant), true
}

// Open holds the snapshot that want asks for until release is called, and first has it
// baked or fetched if need be. t has the size that was asked for, and t.Bake() describes the snapshot.
func (c *Catalog) Open(ctx context.Context, want Want) (t *state.Build, s *snapshot.Snapshot, release func(), err error) {
	if c.Fleet != nil {
		_, _ = c.Find(ctx, want.Tenant, want.Template)
	}
	until := time.Now().Add(want.Patience)
	for mended := false; ; {
		ch, letGo, err := c.hold(want)
		if err != nil {
			return nil, nil, nil, err
		}
		if ch.lazy, ch.bays = want.Lazy, want.Bays; ch.bake.ID == "" || c.needsFetch(ch.bake.ID) {
			letGo()
			if err := c.baking.prepare(ctx, ch, until, want.NoWait); err != nil {
				return nil, nil, nil, err
			}
			continue
		}
		s, release, err = c.Snapshots.Open(ctx, c.wantOf(ch, !want.Boot))
		letGo()
		switch {
		case err == nil:
			c.touch(ch.build, ch.bake)
			return ch.view(want.Tenant), s, release, nil
		case mended || ch.bake == ch.build.Bake() || !errors.Is(err, snapshot.ErrDamaged):
			return nil, nil, nil, damaged(ch.build, err)
		}
		// The first bake has all that is needed to make any other again.
		c.Log.Warn("dropping a damaged bake", "template", ch.build.Name, "error", err)
		if err := c.dropBakes(ch.build.BuildID, func(b state.Bake) bool { return b == ch.bake }); err != nil {
			return nil, nil, nil, err
		}
		mended = true
	}
}

// hold chooses, and keeps the bake, if there is one, from being removed meanwhile.
func (c *Catalog) hold(want Want) (ch choice, release func(), err error) {
	c.mu.RLock()
	defer c.mu.RUnlock()
	if ch, err = c.choose(want); ch.bake.ID == "" {
		return ch, func() {}, err
	}
	return ch, c.Snapshots.Hold(ch.bake.ID), nil
}

// openBase holds a build's first bake, whatever its platform. Unless the tenant owns the
// build, only the base disk of s may be used, which no guest can have written to.
func (c *Catalog) openBase(ctx context.Context, tenant, ref string) (t *state.Build, s *snapshot.Snapshot, release func(), err error) {
	if err := c.Secrets.CheckKey(tenant); err != nil {
		return nil, nil, nil, err
	}
	c.mu.RLock()
	t, err = c.index.find(tenant, ref)
	if err == nil {
		defer c.Snapshots.Hold(t.Bake().ID)()
	}
	c.mu.RUnlock()
	if err != nil {
		return nil, nil, nil, err
	}
	if s, release, err = c.Snapshots.Open(ctx, c.wantOf(choice{build: t, bake: t.Bake()}, false)); err != nil {
		return nil, nil, nil, damaged(t, err)
	}
	return choice{build: t, bake: t.Bake()}.view(tenant), s, release, nil
}

// wantOf names a bake to the cache. A fleet has each in the store, under the tenant that
// it was made for.
func (c *Catalog) wantOf(ch choice, memory bool) snapshots.Want {
	want := snapshots.Want{Tenant: ch.bake.Tenant, ID: ch.bake.ID, Memory: memory, Lazy: ch.lazy, Uploaded: c.Fleet != nil, Build: ch.build.BuildID, Bake: ch.bake.ID}
	if !c.needsFetch(want.ID) {
		return want
	}
	if i := slices.IndexFunc(ch.build.Bakes, func(b state.Bake) bool { return b != ch.bake && b.Tenant == want.Tenant && !c.needsFetch(b.ID) }); i >= 0 {
		want.Like = []string{ch.build.Bakes[i].ID}
	} else {
		want.Like = c.alike(&state.Build{Tenant: want.Tenant, Sketch: ch.build.Sketch}, c.Snapshots.IsWhole)
	}
	return want
}

func damaged(t *state.Build, err error) error {
	if errors.Is(err, store.ErrUnavailable) || errors.Is(err, keyring.ErrKey) || errors.Is(err, context.Canceled) || errors.Is(err, syscall.ENOSPC) {
		return fmt.Errorf("template %s: %w", t.Name, err)
	}
	return api.Errorf(api.CodeSnapshotDamaged, "template %s: %v; build it again", t.Name, err)
}
