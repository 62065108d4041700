package registry

import (
	"bytes"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"os"

	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/partial"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/remote/transport"
	"github.com/google/go-containerregistry/pkg/v1/static"
	"github.com/google/go-containerregistry/pkg/v1/types"

	"github.com/kilnvm/kiln/rootfs/internal/fault"
	"github.com/kilnvm/kiln/rootfs/internal/source"
)

// An Artifact is a manifest of any kind, whose layers are read straight from its registry.
type Artifact struct {
	Digest v1.Hash
	v1.Manifest
	RawConfig []byte

	session *session
	guard   *guard
}

// OpenArtifact reads a manifest and its configuration from the first of the mirrors, or
// else the registry, that has them.
func (c *Client) OpenArtifact(ctx context.Context, ref name.Reference) (*Artifact, error) {
	return fromAny(ctx, c, ref, func(e endpoint) (a *Artifact, err error) {
		a = &Artifact{}
		if a.guard, err = c.guard(e); err != nil {
			return nil, err
		}
		a.session, err = c.begin(ctx, a.guard, func(ctx context.Context, s *session) error { return a.read(ctx, s, ref) })
		if err != nil {
			a.Close()
			return nil, e.explain(err)
		}
		return a, nil
	})
}

func (a *Artifact) read(ctx context.Context, s *session, ref name.Reference) error {
	raw, err := s.manifest(ctx, ref)
	if err != nil {
		return err
	}
	if a.Digest, _, err = v1.SHA256(bytes.NewReader(raw)); err != nil {
		return err
	}
	if json.Unmarshal(raw, &a.Manifest) != nil {
		return fault.Invalid("its manifest is malformed")
	}
	if a.Config.MediaType == "" {
		return nil // an index, which the caller refuses by its lack of a type
	}
	for _, d := range append([]v1.Descriptor{a.Config}, a.Layers...) {
		if d.Digest.Hex == "" || d.Size < 0 {
			return fault.Invalid("a descriptor has no valid digest and size")
		}
	}
	if a.RawConfig, err = s.document(ctx, "blobs/"+a.Config.Digest.String()); err != nil {
		return err
	}
	return verify(ctx, a.RawConfig, a.Config.Digest)
}

// ReadLayer gives use a stream that ends cleanly only if it had the layer's bytes.
func (a *Artifact) ReadLayer(ctx context.Context, d v1.Descriptor, use func(io.Reader) error) error {
	blob := &download{ctx: ctx, s: a.session, blob: d}
	defer blob.close()
	r, err := source.Verify(ctx, io.TeeReader(blob, source.Counter(a.session.Meter("pulling from "+a.guard.host, d.Size))), d.Digest, d.Size)
	if err != nil {
		return err
	}
	// What the reader met says more than what use makes of it.
	watched := &failureKeeper{Reader: r}
	if err = use(watched); watched.err != nil {
		return a.guard.explain(watched.err)
	}
	return err
}

type failureKeeper struct {
	io.Reader
	err error
}

func (k *failureKeeper) Read(p []byte) (int, error) {
	n, err := k.Reader.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		k.err = err
	}
	return n, err
}

// Close drops the connections.
func (a *Artifact) Close() { a.guard.close() }

// A File is a layer on this machine.
type File struct {
	v1.Descriptor
	Path string
}

// Push uploads an artifact to its own registry, never a mirror, and returns its digest.
// Layers that the repository has are not sent.
func (c *Client) Push(ctx context.Context, tag name.Tag, configType types.MediaType, config []byte, layers []File) (v1.Hash, error) {
	endpoints, err := c.endpoints(tag.Context())
	if err != nil {
		return v1.Hash{}, err
	}
	// Listing a registry lets others read it, and not write to it.
	e := endpoints[len(endpoints)-1]
	e.dialled = c.Dial != nil
	g, err := c.guard(e)
	if err != nil {
		return v1.Hash{}, err
	}
	defer g.close()
	digest, err := c.push(ctx, g, tag.TagStr(), static.NewLayer(config, configType), layers)
	if status, ok := errors.AsType[*transport.Error](err); ok && (status.StatusCode == http.StatusUnauthorized || status.StatusCode == http.StatusForbidden) {
		return digest, fault.New(fault.ErrUnauthorized, "%s denied the push; check the name, or run `docker login %[1]s` as someone who may write there", e.host)
	}
	if denied, ok := errors.AsType[denial](err); ok {
		return digest, fault.New(fault.ErrUnauthorized, "the egress policy keeps the node from pushing to %s: %v", e.host, denied)
	}
	return digest, e.explain(err)
}

func (c *Client) push(ctx context.Context, g *guard, tag string, config v1.Layer, layers []File) (v1.Hash, error) {
	reg, err := g.registry()
	if err != nil {
		return v1.Hash{}, err
	}
	repo := reg.Repo(g.repo)
	pusher, err := remote.NewPusher(remote.WithTransport(g), remote.WithAuth(c.authenticator(ctx, g.endpoint)), remote.WithUserAgent("kiln"))
	if err != nil {
		return v1.Hash{}, err
	}
	described, err := partial.Descriptor(config)
	if err != nil {
		return v1.Hash{}, err
	}
	// The smallest goes first, so that a refusal comes early.
	if err := pusher.Upload(ctx, repo, config); err != nil {
		return v1.Hash{}, err
	}
	m := manifest{v1.Manifest{SchemaVersion: 2, MediaType: types.OCIManifestSchema1, Config: *described}}
	for _, file := range layers {
		layer, err := partial.CompressedToLayer(fileLayer{file, c.Meter("pushing to "+g.host, file.Size)})
		if err == nil {
			err = pusher.Upload(ctx, repo, layer)
		}
		if err != nil {
			return v1.Hash{}, err
		}
		m.content.Layers = append(m.content.Layers, file.Descriptor)
	}
	raw, err := m.RawManifest()
	if err == nil {
		err = pusher.Put(ctx, repo.Tag(tag), m)
	}
	if err != nil {
		return v1.Hash{}, err
	}
	digest, _, err := v1.SHA256(bytes.NewReader(raw))
	return digest, err
}

type manifest struct{ content v1.Manifest }

func (m manifest) RawManifest() ([]byte, error) { return json.Marshal(m.content) }

func (m manifest) MediaType() (types.MediaType, error) { return m.content.MediaType, nil }

type fileLayer struct {
	file     File
	progress func(bytes int)
}

func (l fileLayer) Digest() (v1.Hash, error)            { return l.file.Digest, nil }
func (l fileLayer) Size() (int64, error)                { return l.file.Size, nil }
func (l fileLayer) MediaType() (types.MediaType, error) { return l.file.MediaType, nil }

func (l fileLayer) Compressed() (io.ReadCloser, error) {
	f, err := os.Open(l.file.Path)
	return struct {
		io.Reader
		io.Closer
	}{io.TeeReader(f, source.Counter(l.progress)), f}, err
}
