package template

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"runtime"
	"slices"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/debian"
)

// BaseOptions configure the making of Kiln's own images. The zero value works.
type BaseOptions struct {
	// CacheDir defaults to KILN_CACHE_DIR, or else kiln in the user's cache.
	CacheDir string
	// Packages are more of Debian's to install.
	Packages []string
	// Progress, if not nil, is told of each slow step.
	Progress func(line string)
}

// baseRevision must grow when the code changes what a recipe yields.
const baseRevision = 1

// A debianImage is a recipe for mmdebstrap.
type debianImage struct {
	name     string // of its folder in the cache
	packages []string
	// wheels are installed by pip, after the packages.
	wheels []string
	// setup is commands that then run in the image.
	setup  []string
	files  []addedFile
	config v1.Config
	// wantsProc is set for a user's packages, whose scripts may need it, as Java's do.
	wantsProc bool
}

type addedFile struct {
	name    string
	mode    int64
	content string
}

// with returns a recipe that has all that d has, and more packages.
func (d debianImage) with(name string, packages ...string) debianImage {
	d.name, d.packages = name, slices.Concat(d.packages, packages)
	d.setup, d.files, d.config.Env = slices.Clone(d.setup), slices.Clone(d.files), slices.Clone(d.config.Env)
	return d
}

// reference returns "oci:DIR". Unless the cache has the image, mmdebstrap builds it from
// Debian's mirror, with or without root.
func (d debianImage) reference(ctx context.Context, o BaseOptions) (ref string, err error) {
	progress := o.Progress
	if progress == nil {
		progress = func(string) {}
	}
	d = d.with(d.name, o.Packages...)
	d.wantsProc = len(o.Packages) > 0
	recipe := sha256.Sum256(fmt.Append(nil, baseRevision, debian.Suite, d.packages, d.wheels, d.setup, d.files,
		d.config.User, d.config.WorkingDir, d.config.Env, d.config.Labels, d.config.Cmd, d.config.Healthcheck))
	dir, err := cache.Path(o.CacheDir, d.name, fmt.Sprintf("%x", recipe[:8]))
	if err != nil {
		return "", err
	}
	err = cache.Ensure(ctx, dir, func() bool { return baseIsWhole(dir) }, func(partial string) error {
		if runtime.GOARCH != "amd64" {
			return fmt.Errorf("it is for x86-64, and this host is %s", runtime.GOARCH)
		}
		return d.bootstrap(ctx, progress, func(tree io.Reader) error { return d.writeLayout(partial, tree) })
	})
	if err != nil {
		return "", fmt.Errorf("build the %s image: %w", d.name, err)
	}
	return "oci:" + dir, nil
}
