// Package registry pulls images. go-containerregistry supplies references,
// Docker's credentials and the authentication handshake; this package adds
// mirrors, private authorities and deadlines. It makes a pull's requests itself,
// because the library's remote neither resumes a download, obeys Retry-After,
// follows a redirect to a private address nor takes a limit for a manifest;
// rootfs/library_test.go shows each case.
package registry

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"regexp"
	"sync"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/rootfs/internal/fault"
	"github.com/kilnvm/kiln/rootfs/internal/layercache"
	"github.com/kilnvm/kiln/rootfs/internal/source"
)

const parallel = 4 // downloads at a time

var wellFormed = regexp.MustCompile(`^[^./][^/]*(/[^./][^/]*)+$`)

// Client pulls images. Only Auth, Dial, Admit, Hosts and Manifests may be left unset.
type Client struct {
	Platform  v1.Platform
	Auth      *authn.AuthConfig          // for the image's own registry
	Anonymous bool                       // use none of this machine's credentials
	Dial      DialFunc                   // the way to all but Hosts and mirrors
	Admit     func(address string) error // judges a registry that is reached without Dial
	Hosts     map[string]Host
	DockerDir string // holds daemon.json and certs.d
	// StrictTLS ignores the insecure-registries of daemon.json.
	StrictTLS bool
	Cache     *layercache.Cache
	Manifests *layercache.Cache
	MaxSize   int64
	// NoLayers makes Pull return an image whose layers cannot be read, and need no Cache.
	NoLayers bool

	// Patience is how long a server may stay silent. An endpoint has twice as
	// long to produce the manifest and configuration, retries included.
	Patience time.Duration
	// Backoff is the first pause between attempts; each is four times the last.
	Backoff time.Duration

	Note  func(line string)
	Meter func(label string, total int64) func(bytes int)
}

// Parse reads a registry reference.
func Parse(image string) (name.Reference, error) {
	ref, err := name.ParseReference(image)
	// The library lets dots through where they would climb a path.
	if err != nil || !wellFormed.MatchString(ref.Context().RegistryStr()+"/"+ref.Context().RepositoryStr()+"/"+ref.Identifier()) {
		return nil, fault.Invalid("not an image reference; write [HOST/]NAME[:TAG][@DIGEST] in lower case, oci:DIR, oci-archive:FILE or docker-archive:FILE")
	}
	return ref, nil
}

// Pull downloads an image from the first of its mirrors, or else its registry,
// that has all of it.
func (c *Client) Pull(ctx context.Context, ref name.Reference) (*source.Image, error) {
	if !c.NoLayers {
		defer c.Cache.Trim()
	}
	if c.Manifests != nil {
		defer c.Manifests.Trim()
	}
	return fromAny(ctx, c, ref, func(e endpoint) (*source.Image, error) { return c.pullFrom(ctx, e, ref) })
}

// fromAny tries each of a reference's mirrors, and then its registry.
func fromAny[T any](ctx context.Context, c *Client, ref name.Reference, try func(endpoint) (*T, error)) (*T, error) {
	endpoints, err := c.endpoints(ref.Context())
	if err != nil {
		return nil, err
	}
	var mirrors string
	for i := 0; ; i++ {
		e := endpoints[i]
		got, err := try(e)
		switch {
		case err == nil:
			return got, nil
		case ctx.Err() != nil:
			return nil, ctx.Err()
		case !e.mirror:
			return nil, fmt.Errorf("%w%s", err, mirrors)
		}
		c.Note(fmt.Sprintf("passing over the mirror %s: %v", e.host, err))
		mirrors += fmt.Sprintf(" (mirror %s: %v)", e.host, err)
	}
}

func (c *Client) guard(e endpoint) (*guard, error) {
	config, err := c.tlsConfig(e.host)
	if err != nil {
		return nil, err
	}
	g := newGuard(e, config, c.Patience)
	if e.dialled {
		g.divert(c.Dial)
	}
	return g, nil
}

func (c *Client) pullFrom(ctx context.Context, e endpoint, ref name.Reference) (*source.Image, error) {
	g, err := c.guard(e)
	if err != nil {
		return nil, err
	}
	defer g.close()
	var im *source.Image
	s, err := c.begin(ctx, g, func(ctx context.Context, s *session) error {
		raw, err := s.manifest(ctx, ref)
		if err == nil {
			im, err = source.Resolve(ctx, s, raw, s.Platform)
		}
		return err
	})
	if err == nil {
		err = im.CheckSize(c.MaxSize)
	}
	if err == nil && !c.NoLayers {
		im.Store, err = s.fetchLayers(ctx, im.Layers)
	}
	if err != nil {
		return nil, e.explain(err)
	}
	return im, nil
}

// begin logs in and reads the first documents, within the time that an endpoint has for that.
func (c *Client) begin(ctx context.Context, g *guard, read func(context.Context, *session) error) (*session, error) {
	auth := c.authenticator(ctx, g.endpoint)
	limited, cancel := context.WithTimeout(ctx, 2*c.Patience)
	defer cancel()
	s, err := c.connect(limited, g, auth)
	if err == nil {
		err = read(limited, s)
	}
	if err != nil && limited.Err() != nil {
		return nil, fmt.Errorf("%s did not answer within %s; check the network, or set HTTPS_PROXY or a mirror", g.host, 2*c.Patience)
	}
	return s, err
}

// manifest returns the one that ref names, checked against ref's digest if it has one.
func (s *session) manifest(ctx context.Context, ref name.Reference) ([]byte, error) {
	raw, err := s.fetchManifest(ctx, ref.Identifier())
	if _, pinned := ref.(name.Digest); err != nil || !pinned {
		return raw, err
	}
	digest, err := v1.NewHash(ref.Identifier())
	if err != nil {
		return nil, fault.Invalid("%w", err)
	}
	return raw, verify(ctx, raw, digest)
}

func verify(ctx context.Context, raw []byte, digest v1.Hash) error {
	r, err := source.Verify(ctx, bytes.NewReader(raw), digest, -1)
	if err == nil {
		_, err = io.Copy(io.Discard, r)
	}
	return err
}

// pulled is a source.Store of open cache entries.
type pulled map[v1.Hash]*os.File

func (p pulled) Open(_ context.Context, d v1.Descriptor) (io.ReadCloser, error) {
	f, ok := p[d.Digest]
	if !ok {
		return nil, fmt.Errorf("blob %s was not pulled", d.Digest)
	}
	return io.NopCloser(io.NewSectionReader(f, 0, math.MaxInt64)), nil
}

func (p pulled) Close() (err error) {
	for _, f := range p {
		err = errors.Join(err, f.Close())
	}
	return err
}

func (s *session) fetchLayers(ctx context.Context, layers []v1.Descriptor) (source.Store, error) {
	distinct := map[v1.Hash]v1.Descriptor{}
	var total int64
	for _, d := range layers {
		if _, ok := distinct[d.Digest]; !ok {
			distinct[d.Digest] = d
			total += d.Size
		}
	}
	progress := s.Meter("pulling from "+s.endpoint.host, total)

	var mu sync.Mutex
	files := pulled{}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(parallel)
	for _, d := range distinct {
		group.Go(func() error {
			f, err := s.fetchLayer(ctx, d, progress)
			if err != nil {
				return fmt.Errorf("layer %s: %w", d.Digest, err)
			}
			mu.Lock()
			defer mu.Unlock()
			files[d.Digest] = f
			return nil
		})
	}
	if err := group.Wait(); err != nil {
		_ = files.Close()
		return nil, err
	}
	return files, nil
}

func (s *session) fetchLayer(ctx context.Context, d v1.Descriptor, progress func(int)) (*os.File, error) {
	// A manifest can name any digest, so a cached layer is used only if the
	// registry that it came from would give it to this caller too.
	if f := s.Cache.Get(ctx, s.endpoint.host, d, func() bool { return s.head(ctx, "blobs/"+d.Digest.String()) != nil }); f != nil {
		progress(int(d.Size))
		return f, nil
	}
	r := &download{ctx: ctx, s: s, blob: d}
	defer r.close()
	return s.Cache.Put(ctx, s.endpoint.host, d, io.TeeReader(r, source.Counter(progress)))
}
