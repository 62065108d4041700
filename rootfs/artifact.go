package rootfs

import (
	"context"
	"io"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kilnvm/kiln/rootfs/internal/fault"
	"github.com/kilnvm/kiln/rootfs/internal/registry"
)

// An Artifact is something other than an image that a registry holds, such as a
// template. It travels as images do, under the same Options.
type Artifact struct {
	// Reference is HOST/NAME@DIGEST. OpenArtifact and Push set it.
	Reference  string
	ConfigType string
	Config     []byte
	Layers     []Blob

	remote *registry.Artifact
}

// A Blob is one layer of an artifact.
type Blob struct {
	MediaType, Digest string
	Size              int64
	// Path is the file that Push sends.
	Path string
}

func (b Blob) descriptor() (v1.Descriptor, error) {
	digest, err := v1.NewHash(b.Digest)
	return v1.Descriptor{MediaType: types.MediaType(b.MediaType), Digest: digest, Size: b.Size}, err
}

func parseRemote(reference string) (name.Reference, error) {
	ref, err := registry.Parse(reference)
	if err != nil || IsLocal(reference) {
		return nil, fault.Invalid("not a place in a registry; write [HOST/]NAME[:TAG][@DIGEST] in lower case")
	}
	return ref, nil
}

// OpenArtifact reads the manifest and configuration that reference names, and checks them
// against their digests. Close must follow.
func OpenArtifact(ctx context.Context, reference string, opts Options) (*Artifact, error) {
	ref, err := parseRemote(reference)
	if err != nil {
		return nil, err
	}
	remote, err := opts.client(&progress{print: opts.Progress}).OpenArtifact(ctx, ref)
	if err != nil {
		return nil, err
	}
	a := &Artifact{
		Reference:  ref.Context().Digest(remote.Digest.String()).Name(),
		ConfigType: string(remote.Config.MediaType), Config: remote.RawConfig, remote: remote,
	}
	for _, d := range remote.Layers {
		a.Layers = append(a.Layers, Blob{MediaType: string(d.MediaType), Digest: d.Digest.String(), Size: d.Size})
	}
	return a, nil
}

// Read gives use a layer of an opened artifact, as it downloads. The bytes are known to
// be right only once the stream has ended without an error.
func (a *Artifact) Read(ctx context.Context, layer Blob, use func(io.Reader) error) error {
	d, err := layer.descriptor()
	if err != nil {
		return err
	}
	return a.remote.ReadLayer(ctx, d, use)
}

// Close ends an opened artifact.
func (a *Artifact) Close() { a.remote.Close() }

// Push uploads the artifact as [HOST/]NAME[:TAG]. If opts has Dial, even a registry
// in opts.Registries is reached through it.
func (a *Artifact) Push(ctx context.Context, reference string, opts Options) error {
	ref, err := parseRemote(reference)
	if err != nil {
		return err
	}
	tag, ok := ref.(name.Tag)
	if !ok {
		return fault.Invalid("a push makes the digest, so it cannot be given one; write [HOST/]NAME[:TAG]")
	}
	files := make([]registry.File, len(a.Layers))
	for i, layer := range a.Layers {
		files[i].Path = layer.Path
		if files[i].Descriptor, err = layer.descriptor(); err != nil {
			return err
		}
	}
	client := opts.client(&progress{print: opts.Progress})
	client.Admit = nil                // Dial judges all of a push
	client.Patience = 2 * time.Minute // a registry may read a whole layer again before it answers
	digest, err := client.Push(ctx, tag, types.MediaType(a.ConfigType), a.Config, files)
	if err == nil {
		a.Reference = tag.Context().Digest(digest.String()).Name()
	}
	return err
}
