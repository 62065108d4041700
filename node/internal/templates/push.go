package templates

import (
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates/artifact"
	"github.com/kilnvm/kiln/rootfs"
)

// artifactKey is the same on all nodes that share the tenant's CA. Those are also the only
// ones where a snapshot that has read that CA is right.
func (r *Builder) artifactKey(ctx context.Context, tenant string) (artifact.Key, error) {
	return r.catalog.Secrets.DeriveKey(ctx, tenant, "kiln template snapshot 1")
}

// Push uploads one of the tenant's own builds to a registry. It counts as a build.
func (r *Builder) Push(ctx context.Context, tenant string, operator bool, ref string, request api.PushRequest, log func(string)) (*api.Pushed, error) {
	t, s, release, err := r.catalog.openBase(ctx, tenant, ref)
	if err != nil {
		return nil, err
	}
	defer release()
	switch {
	case t.Tenant != tenant:
		return nil, api.Errorf(api.CodeForbidden, "only its owner can push the published template %s; build one of your own FROM it", t.Name)
	case t.FromCheckpoint && request.DiskOnly:
		return nil, api.Errorf(api.CodeInvalidRequest, "the template %s was made from a checkpoint, and is nothing without its snapshot", t.Name)
	}
	b, err := r.begin(ctx, &state.Build{Tenant: tenant, Template: api.Template{Name: t.Name}, Egress: request.Egress}, 0)
	if err != nil {
		return nil, err
	}
	defer b.close()
	fetch, err := r.newFetcher(b.template, operator)
	if err != nil {
		return nil, err
	}
	defer fetch.Close()

	var oci *rootfs.Artifact
	err = b.withLimits(ctx, func(ctx context.Context) (err error) {
		if oci, err = b.pack(ctx, t, s, !request.DiskOnly, log); err != nil {
			return err
		}
		return oci.Push(ctx, request.Reference, fetch.images(request.Credentials, log))
	})
	if err != nil {
		return nil, fmt.Errorf("push to %s: %w", request.Reference, err)
	}
	return &api.Pushed{Reference: oci.Reference, BuildID: t.BuildID}, nil
}

// pack writes the layers of t, whose first bake is s, in the build's folder.
func (b *build) pack(ctx context.Context, t *state.Build, s *snapshot.Snapshot, withSnapshot bool, log func(string)) (*rootfs.Artifact, error) {
	r := recipeOf(t)
	log("Compressing the disk")
	disk, err := b.writeLayer(ctx, artifact.DiskType, func(w io.Writer) (err error) {
		r.DiskBytes, err = artifact.WriteDisk(w, filepath.Join(s.Dir, vmm.BaseFile))
		return err
	})
	if err != nil {
		return nil, err
	}
	r.DiskDigest = disk.Digest
	oci := &rootfs.Artifact{ConfigType: artifact.RecipeType, Layers: []rootfs.Blob{disk}}
	if !withSnapshot {
		oci.Config, err = r.Encode()
		return oci, err
	}

	if err := s.Check(true); err != nil {
		return nil, damaged(t, err)
	}
	key, err := b.artifactKey(ctx, t.Tenant)
	if err != nil {
		return nil, fmt.Errorf("get the key that seals the snapshot, which --disk-only leaves out: %w", err)
	}
	r.Snapshot = &artifact.Label{Key: key.ID(), Platform: t.Platform}
	if oci.Config, err = r.Encode(); err != nil {
		return nil, err
	}
	log("Sealing the snapshot")
	sealed, err := b.writeLayer(ctx, artifact.SnapshotType, func(w io.Writer) error {
		return artifact.WriteSnapshot(w, key, oci.Config, artifact.Sealed{
			Manifest: s.Manifest, Kernel: t.Kernel, Env: t.Env, Secrets: t.Secrets, Egress: t.SandboxEgress, Agent: t.Bake().Agent,
		}, s.Dir)
	})
	oci.Layers = append(oci.Layers, sealed)
	return oci, err
}

// recipeOf picks what may be read in the clear, field by field, so that nothing else can be.
func recipeOf(t *state.Build) artifact.Recipe {
	r := artifact.Recipe{
		Size: t.Size, Maximum: t.Maximum, Start: t.Start, Ready: t.Ready, ReadyTimeoutSeconds: t.ReadyTimeoutSeconds,
		Init: t.Init, User: t.User, Workdir: t.Workdir, FromCheckpoint: t.FromCheckpoint,
	}
	if !t.FromCheckpoint { // else they are a sandbox's, and not an image's
		r.Env, r.Config = t.Env, t.Config
	}
	for _, binding := range t.Secrets {
		r.SecretVariables = append(r.SecretVariables, binding.Env)
	}
	return r
}

func (b *build) writeLayer(ctx context.Context, mediaType string, write func(io.Writer) error) (rootfs.Blob, error) {
	f, err := os.CreateTemp(b.dir, "layer-")
	if err != nil {
		return rootfs.Blob{}, err
	}
	sum := sha256.New()
	w := &diskCheckingWriter{w: io.MultiWriter(f, sum), room: b.mayWrite(ctx)}
	err = errors.Join(write(w), f.Close())
	return rootfs.Blob{MediaType: mediaType, Digest: fmt.Sprintf("sha256:%x", sum.Sum(nil)), Size: w.written, Path: f.Name()}, err
}

// mayWrite returns what says whether a long write may go on.
func (b *build) mayWrite(ctx context.Context) func() error {
	return func() error {
		if err := ctx.Err(); err != nil {
			return err
		}
		return b.catalog.Gate.AdmitWrite()
	}
}

// A diskCheckingWriter asks room before each 8 MiB.
type diskCheckingWriter struct {
	w              io.Writer
	room           func() error
	written, asked int64
}

func (c *diskCheckingWriter) Write(p []byte) (int, error) {
	if c.written-c.asked >= 8<<20 {
		if err := c.room(); err != nil {
			return 0, err
		}
		c.asked = c.written
	}
	n, err := c.w.Write(p)
	c.written += int64(n)
	return n, err
}
