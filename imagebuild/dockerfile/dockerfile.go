// Package dockerfile builds a Dockerfile into a root disk, with no Docker.
//
// Each step that changes files yields a layer, which is cached by what it depends on and
// stacked by package rootfs. COPY and ADD are worked out in memory. RUN happens on a
// Machine, never on this host, and what comes back from it is treated as hostile.
// docs/dockerfiles.md is the manual.
package dockerfile

import (
	"context"
	"io"
	"net/http"
	"os"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/plan"
	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/stepcache"
	"github.com/kilnvm/kiln/rootfs"
)

// A Machine is a VM with Kiln's guest agent, in which folders are kept by name. A build
// boots it at a stage's first RUN that is not cached, and stops it at the stage's end.
type Machine interface {
	// Boot starts it with no folders. The file disk is its image, and is its to remove.
	Boot(ctx context.Context, disk string) error
	// Put makes a folder of a tar stream.
	Put(ctx context.Context, folder string, archive io.Reader) error
	// Get writes a folder as a tar stream.
	Get(ctx context.Context, folder string, archive io.Writer) error
	// Exec runs a command with that standard input, copies its output, and returns its
	// exit status.
	Exec(ctx context.Context, argv []string, input []byte, output io.Writer) (status int, err error)
	// Stop follows every Boot, even one that failed.
	Stop() error
}

// A Template is a disk that FROM can name.
type Template struct {
	// Digest changes whenever the disk does.
	Digest string
	Config api.ImageConfig
	// Disk was written by package rootfs. The build closes it.
	Disk *os.File
}

// Options are what a build works with. Those without a word on nil are required.
type Options struct {
	// Context is a tar archive, which may be compressed. Nil is an empty one.
	Context io.Reader
	// Dir has room for scratch files, of which none is left.
	Dir string
	// Cache has the earlier results of Tenant's builds, which serve no other's.
	Cache  *Cache
	Tenant string
	// Limits bound the context, each archive and each stage.
	Limits  rootfs.Limits
	Machine Machine
	// FillHoles is as in rootfs.Tree.
	FillHoles bool

	// Images are the results of other builds, which the file may name. It may be nil.
	Images map[string]*Image
	// Template is asked about any other image's name first. It returns nil to leave the name
	// to a registry, and may itself be nil.
	Template func(ctx context.Context, name string) (*Template, error)
	// Registry says how to pull from the registry at host.
	Registry func(host string) rootfs.Options
	// HTTP fetches the URLs of ADD.
	HTTP *http.Client
	// Log receives the steps and their output, a line at a time.
	Log func(line string)

	// Resolved, unless nil, is called before the first step, with a digest of the images and
	// of the context's files, less their times. Its error ends the build.
	Resolved func(digest string) error
	// Admit, unless nil, is called before whatever the cache cannot spare the build: a step,
	// a download, or the unpacking of an image. Its error ends the build.
	Admit func() error
}

// Check finds the faults that need no image or context to be found. It returns the names
// of the images that the build may ask a registry for.
func Check(file api.Dockerfile) (images []string, err error) {
	f, err := plan.Parse(file)
	if err != nil {
		return nil, err
	}
	return f.Images(), nil
}

// An Image is the result of a build, until it is closed.
type Image struct {
	// Digest stands for the files and the configuration. A build that found all its steps
	// in the cache has the same one as before.
	Digest string
	Config api.ImageConfig

	build  *build
	target *stage
}

// Build follows the Dockerfile up to its target. If nothing has changed since the last
// time, it unpacks no image and boots no machine. A fault of the text is an *api.Error,
// and every error starts with the file and line to blame, if there is one.
func Build(ctx context.Context, file api.Dockerfile, opts Options) (*Image, error) {
	b := &build{Options: opts, file: file, stages: map[*plan.Stage]*stage{}, stored: map[string]bool{}}
	if b.Admit == nil {
		b.Admit = func() error { return nil }
	}
	target, err := b.run(ctx)
	if err != nil {
		b.close()
		return nil, err
	}
	return &Image{Digest: "sha256:" + stepcache.Key(target.id, target.Config), Config: target.Config, build: b, target: target}, nil
}

// WriteDisk writes the image's files as rootfs.Build would.
func (im *Image) WriteDisk(ctx context.Context, out string) error {
	tree, err := im.build.tree(ctx, im.target)
	if err == nil && im.build.FillHoles {
		err = tree.FillHoles()
	}
	if err != nil {
		return err
	}
	return tree.WriteDisk(ctx, out, im.build.detail)
}

// Close frees the scratch files, and brings the cache back under its limit.
func (im *Image) Close() { im.build.close() }

// A Cache keeps the layers of steps and the contents of cache mounts. It is safe for
// concurrent use, by one process.
type Cache struct{ entries *stepcache.Cache }

// OpenCache takes dir for its own. Between builds, it holds at most limit bytes.
func OpenCache(dir string, limit int64) (*Cache, error) {
	entries, err := stepcache.Open(dir, limit)
	if err != nil {
		return nil, err
	}
	return &Cache{entries}, nil
}

// Clear removes everything. Builds under way keep what they are using.
func (c *Cache) Clear() { c.entries.Trim(0) }

// Purge removes all that a tenant's builds have left.
func (c *Cache) Purge(tenant string) error { return c.entries.Purge(tenant) }
