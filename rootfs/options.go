package rootfs

import (
	"cmp"
	"context"
	"net"
	"runtime"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/rootfs/internal/fault"
	"github.com/kilnvm/kiln/rootfs/internal/layercache"
	"github.com/kilnvm/kiln/rootfs/internal/registry"
	"github.com/kilnvm/kiln/rootfs/internal/source"
)

// Options adjust Build and Export. The zero value works.
type Options struct {
	// CacheDir is the folder below which pulled layers and manifests are kept. Empty means
	// KILN_CACHE_DIR, or else the user's cache folder.
	CacheDir string
	// Tenant is for whom the pull is made. When the cache is full, the tenant whose pulls
	// have put most there gives way.
	Tenant string
	// Platform is OS/ARCH[/VARIANT], as in "linux/amd64". Empty means this machine's.
	Platform string
	// Credentials are for the image's own registry, never its mirrors. Nil
	// means those of Docker's configuration and helpers, unless Anonymous.
	Credentials *Credentials
	// Anonymous keeps this machine's credentials out of a pull made for someone
	// else: Docker's config.json, its helpers and its client certificates.
	Anonymous bool
	// Dial, if set, makes every connection to a registry, its token server and
	// wherever they redirect, and decides alone which may be made: no proxy
	// variable applies. An error that matches fs.ErrPermission is a refusal, and
	// is not tried again. Mirrors, and the registries in Registries, are this
	// machine's own choice and are reached without it.
	Dial func(ctx context.Context, network, address string) (net.Conn, error)
	// Admit, if set, is asked about an image's registry, as HOST:PORT, before a
	// mirror or a registry in Registries is reached for it.
	Admit func(address string) error
	// Registries configures registries by host, with the port if there is one.
	// Docker Hub is "docker.io".
	Registries map[string]Registry
	// StrictTLS ignores the insecure-registries of Docker's daemon.json, so that only
	// Registries can turn a certificate's check off.
	StrictTLS bool
	// Limits bound what an image may cost.
	Limits Limits
	// Progress, if set, receives lines for a person to read, one at a time and
	// about one a second.
	Progress func(line string)
}

// Registry configures one registry. Docker's /etc/docker/certs.d, and the
// registry-mirrors and insecure-registries of its daemon.json, apply as well.
// A registry on loopback may always use plain HTTP.
type Registry struct {
	Mirrors  []string // [https://]HOST[/PREFIX], tried in order before the registry
	CAFile   string   // PEM authorities to trust besides the system's
	Insecure bool     // allow plain HTTP and unverified certificates
}

// Credentials log in to a registry: by name and password, by an OAuth refresh
// token (IdentityToken), or by a ready bearer token (RegistryToken).
type Credentials struct {
	Username, Password, IdentityToken, RegistryToken string
}

// Limits bound all of an image's layers together, counting what later layers
// delete. A zero field means the default.
type Limits struct {
	Size      int64 // unpacked bytes; 128 GiB
	Entries   int   // files, directories, links and whiteouts; 2,000,000
	Depth     int   // components of a path; 256
	CacheSize int64 // bytes of layers that the cache keeps between pulls; 20 GiB
}

func (l Limits) withDefaults() Limits {
	return Limits{
		Size:      cmp.Or(l.Size, 128<<30),
		Entries:   cmp.Or(l.Entries, 2_000_000),
		Depth:     cmp.Or(l.Depth, 256),
		CacheSize: cmp.Or(l.CacheSize, 20<<30),
	}
}

func (o Options) platform() (v1.Platform, error) {
	p, err := v1.ParsePlatform(cmp.Or(o.Platform, "linux/"+runtime.GOARCH))
	if err != nil || p.OS != "linux" || p.Architecture == "" {
		return v1.Platform{}, fault.Invalid("the platform %q is not of the form linux/amd64 or linux/arm64", o.Platform)
	}
	return *p, nil
}

// open returns the image with all its layers at hand.
func (o Options) open(ctx context.Context, image, scratchDir string, p *progress) (*source.Image, error) {
	platform, err := o.platform()
	if err != nil {
		return nil, err
	}
	limits := o.Limits.withDefaults()
	if !IsLocal(image) {
		return o.pull(ctx, image, platform, limits, p)
	}
	im, err := source.Local{Platform: platform, ScratchDir: scratchDir, MaxSize: limits.Size}.Open(ctx, image)
	if err != nil {
		return nil, err
	}
	if err := im.CheckSize(limits.Size); err != nil {
		_ = im.Close()
		return nil, err
	}
	return im, nil
}

func (o Options) pull(ctx context.Context, image string, platform v1.Platform, limits Limits, p *progress) (*source.Image, error) {
	ref, err := registry.Parse(image)
	if err != nil {
		return nil, err
	}
	client, err := o.puller(platform, limits, p)
	if err != nil {
		return nil, err
	}
	p.note("resolving " + ref.Name())
	return client.Pull(ctx, ref)
}

const maxManifestCache = 64 << 20

// puller is a client with the caches.
func (o Options) puller(platform v1.Platform, limits Limits, p *progress) (*registry.Client, error) {
	dir, err := cache.Path(o.CacheDir)
	if err != nil {
		return nil, err
	}
	client := o.client(p)
	client.Platform, client.MaxSize = platform, limits.Size
	if client.Cache, err = layercache.Open(dir, limits.CacheSize); err == nil {
		client.Manifests, err = layercache.OpenManifests(dir, min(limits.CacheSize, maxManifestCache))
	}
	if err != nil {
		return nil, err
	}
	client.Cache.Tenant, client.Manifests.Tenant = o.Tenant, o.Tenant
	return client, nil
}

func (o Options) client(p *progress) *registry.Client {
	client := &registry.Client{
		Anonymous: o.Anonymous, Dial: o.Dial, Admit: o.Admit, Hosts: map[string]registry.Host{}, DockerDir: "/etc/docker", StrictTLS: o.StrictTLS,
		Patience: 20 * time.Second, Backoff: 200 * time.Millisecond, Note: p.note, Meter: p.meter,
	}
	for host, r := range o.Registries {
		client.Hosts[host] = registry.Host(r)
	}
	if c := o.Credentials; c != nil {
		client.Auth = &authn.AuthConfig{Username: c.Username, Password: c.Password, IdentityToken: c.IdentityToken, RegistryToken: c.RegistryToken}
	}
	return client
}
