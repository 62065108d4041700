package templates

import (
	"context"
	"fmt"
	"os"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A result is a build and its snapshot, which orders give their names to. It is either new, and
// in no catalog, or an earlier build that turned out to be the same.
type result struct {
	catalog  *Catalog
	template *state.Build
	snapshot *snapshot.Snapshot
	release  func()
	earlier  bool

	naming keylock.Mutex     // guards the rest
	named  map[string]string // the ids of the builds that orders have made of it, by name
	stored string            // a bake with the same files that a fleet's store has
}

// fingerprint stands for all that goes into the build's bake, but for the platform. source stands
// for its disk and its image's settings.
func (b *build) fingerprint(ctx context.Context, source string, log func(string)) (string, error) {
	t := b.template
	k, err := b.Kernel(ctx, log)
	if err != nil {
		return "", fmt.Errorf("find a guest kernel: %w", err)
	}
	inputs := []any{source, t.Start, t.Ready, t.ReadyTimeoutSeconds, t.Secrets, t.Published, t.Size, b.shapeOf(t, false), t.Egress, b.request.Init, t.SharedBake}
	for _, path := range []string{k.Path, b.Guest} {
		info, err := os.Stat(path)
		if err != nil {
			return "", err
		}
		inputs = append(inputs, path, info.Size(), info.ModTime().UnixNano())
	}
	return digestOf(inputs...)
}

// baked returns the result that t, which has just been baked, is. That owns the snapshot.
func (c *Catalog) baked(t *state.Build) (*result, error) {
	remove := func() { c.Snapshots.Remove(t.BuildID) }
	s, err := snapshot.Open(c.Snapshots.Path(t.BuildID))
	if err != nil {
		remove()
		return nil, err
	}
	return &result{catalog: c, template: t, snapshot: s, release: remove, named: map[string]string{}}, nil
}

// findSame returns a build of t's tenant and fingerprint, or nil. It prefers t's name, and then the
// newest. It passes over a damaged build, for which building again is the remedy.
func (c *Catalog) findSame(ctx context.Context, t *state.Build) *result {
	same := slices.DeleteFunc(c.all(), func(other *state.Build) bool {
		return other.Tenant != t.Tenant || other.Fingerprint != t.Fingerprint || c.outdated(other, other.Bake())
	})
	slices.SortFunc(same, func(a, b *state.Build) int { return b.CreatedAt.Compare(a.CreatedAt) })
	named := slices.DeleteFunc(slices.Clone(same), func(other *state.Build) bool { return other.Name != t.Name })
	for _, other := range slices.Concat(named, same) {
		if s, release, err := c.Snapshots.Open(ctx, snapshots.Want{Tenant: t.Tenant, ID: other.Bake().ID, Memory: true}); err == nil {
			return &result{catalog: c, template: other, snapshot: s, release: release, earlier: true, named: map[string]string{}, stored: other.Bake().ID}
		}
	}
	return nil
}

// name gives tags to the build that the result is under that name. If there is none, it adds
// one, which shares the result's files.
func (r *result) name(ctx context.Context, name string, tags []string) (*api.Template, error) {
	if r.naming.Lock(ctx) == nil {
		defer r.naming.Unlock()
	}
	if ctx.Err() != nil { // whoever has cancelled must find the tags where they were
		return nil, context.Cause(ctx)
	}
	c, t := r.catalog, *r.template
	t.Name, t.Tags, t.CreatedAt, t.Keeper, t.Used = name, tags, time.Now().UTC(), "", nil
	if r.earlier && r.named[name] == "" {
		if same := c.findSame(ctx, &t); same != nil {
			if same.release(); same.template.Name == name {
				r.named[name] = same.template.BuildID
			}
		}
	}
	if id := r.named[name]; id != "" {
		if view, err := c.Tag(t.Tenant, id, tags...); api.CodeOf(err) != api.CodeTemplateNotFound {
			return &view, err
		}
	}
	var err error
	if t.BuildID, err = c.Snapshots.Copy(r.snapshot); err != nil {
		return nil, err
	}
	if err := c.storeAndAdd(ctx, &t, r.stored, c.publish); err != nil {
		return nil, err
	}
	r.named[name], r.stored = t.BuildID, t.BuildID
	return &t.Template, nil
}
