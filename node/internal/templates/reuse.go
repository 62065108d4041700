package templates

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"os"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
)

// fingerprint stands for all that goes into the build's bake, but for the platform.
func (b *Build) fingerprint(ctx context.Context, log func(string)) (string, error) {
	t := b.template
	k, err := b.catalog.Kernel(ctx, log)
	if err != nil {
		return "", fmt.Errorf("find a guest kernel: %w", err)
	}
	inputs := []any{t.ImageDigest, t.Start, t.Ready, t.ReadyTimeoutSeconds, t.Secrets, t.Published, t.Size, t.Egress}
	for _, path := range []string{k.Path, b.catalog.Guest} {
		info, err := os.Stat(path)
		if err != nil {
			return "", err
		}
		inputs = append(inputs, path, info.Size(), info.ModTime().UnixNano())
	}
	encoded, err := json.Marshal(inputs)
	return fmt.Sprintf("%x", sha256.Sum256(encoded)), err
}

// reuse gives t's tags to a sound build of the same name and fingerprint, if there is one.
func (c *Catalog) reuse(ctx context.Context, t *state.Build) (view *api.Template, err error) {
	err = c.edit(func() (change, error) {
		view = nil
		same := c.identicalBuild(ctx, t)
		if same == nil {
			return change{}, nil
		}
		tags, err := addTags(same.Tags, t.Tags...)
		next := edited(same)
		next.Tags = tags
		if view = &c.seenBy(t.Tenant, next).Template; err != nil || slices.Equal(tags, same.Tags) {
			return change{}, err
		}
		return c.tagged(next), nil
	})
	return view, err
}

// identicalBuild passes over a damaged build, for which building again is the remedy.
func (c *Catalog) identicalBuild(ctx context.Context, t *state.Build) (same *state.Build) {
	for _, other := range c.index.names[subjectOf(t)] {
		if other.Fingerprint == t.Fingerprint && !c.outdated(other, other.Bake()) && (same == nil || other.CreatedAt.After(same.CreatedAt)) {
			same = other
		}
	}
	if same == nil {
		return nil
	}
	_, release, err := c.Snapshots.Open(ctx, snapshots.Want{Tenant: t.Tenant, ID: same.Bake().ID, Memory: true})
	if err != nil {
		return nil
	}
	release()
	return same
}
