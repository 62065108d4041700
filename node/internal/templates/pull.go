package templates

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"path/filepath"
	"reflect"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates/artifact"
	"github.com/kilnvm/kiln/rootfs"
)

// defaultMaxDisk bounds a pulled base disk as package rootfs bounds an image.
const defaultMaxDisk = 128 << 30

// Pull makes a build of what Push has put in a registry.
func (r *Builder) Pull(ctx context.Context, tenant string, operator bool, request api.PullRequest, log func(string)) (*api.Template, error) {
	t := &state.Build{Tenant: tenant, Egress: request.Egress, Template: api.Template{Published: request.Publish}}
	var err error
	if t.Name, t.Tags, err = parseNames(request.Name, request.Tags...); err != nil {
		return nil, err
	}
	if t.Secrets, err = r.catalog.Secrets.Bind(ctx, tenant, nil, request.Secrets); err != nil {
		return nil, err
	}
	fetch, err := r.newFetcher(t, operator)
	if err != nil {
		return nil, err
	}
	defer fetch.Close()
	oci, err := rootfs.OpenArtifact(ctx, request.Reference, fetch.images(request.Credentials, log))
	if err == nil {
		defer oci.Close()
		err = r.pull(ctx, t, oci, time.Duration(request.WaitForRoomSeconds)*time.Second, log)
	}
	if err != nil {
		return nil, fmt.Errorf("pull %s: %w", request.Reference, err)
	}
	return &t.Template, nil
}

func (r *Builder) pull(ctx context.Context, t *state.Build, oci *rootfs.Artifact, patience time.Duration, log func(string)) error {
	c := r.catalog
	p, err := artifact.Read(oci)
	if err != nil {
		return err
	}
	if err := r.accept(t, p); err != nil {
		return err
	}
	t.Image, t.Pulled = oci.Reference, true
	if id := c.pulledBefore(t); id != "" {
		log("This node has it already")
		if t.Template, err = c.Tag(t.Tenant, id, t.Tags...); api.CodeOf(err) != api.CodeTemplateNotFound {
			return err
		}
		return api.Errorf(api.CodeInterrupted, "the node's copy was deleted just now; pull again")
	}
	b, err := r.begin(ctx, t, patience)
	if err != nil {
		return err
	}
	defer b.close()
	if err := b.withLimits(ctx, func(ctx context.Context) error { return b.unpack(ctx, oci, p, log) }); err != nil {
		return err
	}
	return c.storeAndAdd(ctx, t, "", c.publish)
}

// unpack gives the build the artifact's disk, and its snapshot or else a new one.
func (b *build) unpack(ctx context.Context, oci *rootfs.Artifact, p *artifact.Artifact, log func(string)) error {
	t := b.template
	key, unusable := b.snapshotKey(ctx, t, p)
	if unusable != "" && t.FromCheckpoint {
		return needsSnapshot(unusable)
	}
	err := oci.Read(ctx, p.DiskLayer, func(r io.Reader) error {
		return unpackError("disk", artifact.ReadDisk(r, filepath.Join(b.dir, vmm.BaseFile), p.DiskBytes, b.mayWrite(ctx)))
	})
	if err == nil && unusable == "" {
		if err = b.unseal(ctx, oci, p, key); errors.Is(err, artifact.ErrUnwanted) {
			unusable, err = "it was made with other secrets, or by another release of Kiln", nil
		}
	}
	switch {
	case err != nil:
	case unusable == "":
		log("Using the snapshot that came with it")
	case t.FromCheckpoint:
		err = needsSnapshot(unusable)
	default:
		log("Baking a snapshot here: " + unusable)
		if err = b.writeBootFiles(ctx, log); err == nil {
			err = b.bake(ctx, log)
		}
		if err != nil {
			err = problem.From(err, api.CodeBuildFailed)
		}
	}
	return err
}

// accept fills in t from a recipe, and holds that to the bounds of any other build.
func (r *Builder) accept(t *state.Build, p *artifact.Artifact) error {
	t.Size, t.Start, t.Ready, t.ReadyTimeoutSeconds = roundSize(p.Size), p.Start, p.Ready, p.ReadyTimeoutSeconds
	t.Env, t.User, t.Workdir, t.Config, t.FromCheckpoint = p.Env, p.User, p.Workdir, p.Config, p.FromCheckpoint
	t.Init, t.Maximum = p.Init, p.Maximum
	// Caches are keyed by this, so it is a digest that the node checks itself.
	t.ImageDigest = p.DiskDigest
	if err := errors.Join(CheckSize(p.Size), CheckMaximum(p.Maximum, p.Size), recipe(t).Check()); err != nil {
		return api.Errorf(api.CodeImageInvalid, "its recipe: %.500v", err)
	}
	// Compression cannot make a disk much larger.
	if most := cmp.Or(r.Images.Limits.Size, defaultMaxDisk); p.DiskBytes > most || p.DiskLayer.Size > p.DiskBytes+p.DiskBytes/100+1<<20 {
		return api.Errorf(api.CodeTooLarge, "its disk is larger than it says, or than the limit of %s (images.max_size)", size.Format(most))
	}
	if t.FromCheckpoint && t.Published {
		return api.Errorf(api.CodeInvalidRequest, "it was made from a checkpoint, so it cannot be published")
	}
	for _, variable := range p.SecretVariables {
		if !slices.ContainsFunc(t.Secrets, func(b api.SecretBinding) bool { return b.Env == variable }) {
			return api.Errorf(api.CodeInvalidRequest, "it expects a secret in the variable %.80q; if you trust it with one, add --secret VARIABLE=NAME", variable)
		}
	}
	return nil
}

// pulledBefore returns the id of a build that the same pull has made, or "".
func (c *Catalog) pulledBefore(t *state.Build) string {
	c.mu.RLock()
	defer c.mu.RUnlock()
	for _, had := range c.index.names[subjectOf(t)] {
		if had.FromCheckpoint && had.SandboxEgress == nil {
			continue // the snapshot may have the policy that this one lacks
		}
		if had.Pulled && had.Image == t.Image && had.Published == t.Published && sameBindings(had.Secrets, t.Secrets) && reflect.DeepEqual(had.Egress, t.Egress) {
			if s, err := snapshot.Open(c.Snapshots.Path(had.Bake().ID)); err == nil && s.Check(true) == nil {
				return had.BuildID
			}
		}
	}
	return ""
}

func sameBindings(a, b []api.SecretBinding) bool {
	return len(a) == len(b) && !slices.ContainsFunc(a, func(binding api.SecretBinding) bool { return !slices.Contains(b, binding) })
}

// snapshotKey returns the key to an artifact's snapshot, or why this node has no use for it.
func (r *Builder) snapshotKey(ctx context.Context, t *state.Build, p *artifact.Artifact) (key artifact.Key, unusable string) {
	if p.Snapshot == nil {
		return key, "it was pushed without a snapshot"
	}
	var also api.Restorable
	if t.FromCheckpoint {
		also = r.catalog.Host.Restorable() // any other is better baked again
	}
	if mismatch := vmm.Platform(p.Snapshot.Platform).Unrestorable(r.catalog.Host.Driver.Platform(), also); mismatch != "" {
		return key, fmt.Sprintf("its snapshot needs %.500s", mismatch)
	}
	key, err := r.artifactKey(ctx, t.Tenant)
	switch {
	case err != nil:
		return key, fmt.Sprintf("there is no key to its snapshot: %v", err)
	case key.ID() != p.Snapshot.Key:
		return key, "its snapshot is sealed for another tenant, or for nodes that share another store"
	}
	return key, ""
}

func needsSnapshot(unusable string) error {
	return api.Errorf(api.CodePlatformMismatch, "it was made from a checkpoint, so no recipe can bake it again, and %s; pull it on a node like the one that pushed it", unusable)
}

// unseal stands in for a bake: it gives the build the snapshot that came with it.
func (b *build) unseal(ctx context.Context, oci *rootfs.Artifact, p *artifact.Artifact, key artifact.Key) error {
	t, cache := b.template, b.catalog.Snapshots
	id, err := cache.Add()
	if err != nil {
		return err
	}
	var sealed artifact.Sealed
	if err = vmm.Link(cache.Path(id), b.dir, vmm.BaseFile); err == nil {
		err = oci.Read(ctx, p.SnapshotLayer, func(r io.Reader) (err error) {
			wanted := func(s artifact.Sealed) bool {
				return sameBindings(s.Secrets, t.Secrets) && (t.FromCheckpoint || s.Agent >= agentRevision)
			}
			if sealed, err = artifact.ReadSnapshot(r, key, oci.Config, cache.Path(id), wanted, b.mayWrite(ctx)); errors.Is(err, artifact.ErrUnwanted) {
				return err
			}
			return unpackError("snapshot", err)
		})
	}
	if err != nil {
		cache.Remove(id)
		return err
	}
	t.BuildID, t.Env, t.Kernel, t.Platform, t.CreatedAt = id, sealed.Env, sealed.Kernel, api.Platform(sealed.Manifest.Platform), time.Now().UTC()
	t.SandboxEgress = sealed.Egress
	return nil
}

// unpackError blames the registry's content for an error of no known kind.
func unpackError(what string, err error) error {
	if err == nil {
		return nil
	}
	return problem.From(fmt.Errorf("unpack its %s: %w", what, err), api.CodeImageInvalid)
}
