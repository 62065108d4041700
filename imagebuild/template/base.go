package template

import (
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"runtime"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/debian"
)

// BaseOptions configure BaseImage. The zero value works.
type BaseOptions struct {
	// CacheDir defaults to KILN_CACHE_DIR, or else kiln in the user's cache.
	CacheDir string
	// Progress, if not nil, is told of each slow step.
	Progress func(line string)
}

// baseRevision must grow when the code changes what the recipe below yields.
const baseRevision = 1

// A debianImage is a recipe for mmdebstrap.
type debianImage struct {
	name     string // of its folder in the cache
	packages []string
	files    []addedFile
	config   v1.Config
}

type addedFile struct {
	name    string
	mode    int64
	content string
}

var base = debianImage{"base", basePackages, baseFiles, baseConfig}

// basePackages are installed beside Debian's essential packages and apt.
var basePackages = []string{
	"ca-certificates", "curl", "git", "iproute2", "mount", "passwd", "procps", "sudo",
	"python3", "python-is-python3", "python3-pip", "python3-venv",
}

// baseSetup runs in the image once the packages are installed.
const baseSetup = "useradd --uid 1000 --user-group --groups sudo --create-home --shell /bin/bash user"

var baseConfig = v1.Config{
	User:       "user",
	WorkingDir: "/home/user",
	Env:        []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"},
	Cmd:        []string{"/bin/bash"},
}

// baseNoDocs keeps dpkg from unpacking documentation, now and in a sandbox.
// Licences stay, and so do the folders that packages' scripts link into.
const baseNoDocs = `path-exclude=/usr/share/doc/*
path-include=/usr/share/doc/*/copyright
path-exclude=/usr/share/info/*
path-exclude=/usr/share/locale/*/*
path-exclude=/usr/share/man/*/*
`

// baseFiles are added to the image, or replace the build host's copies in it.
var baseFiles = []addedFile{
	{"etc/apt/sources.list.d/debian.sources", 0o644, `Types: deb
URIs: http://deb.debian.org/debian
Suites: ` + debian.Suite + ` ` + debian.Suite + `-updates
Components: main
Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg

Types: deb
URIs: http://deb.debian.org/debian-security
Suites: ` + debian.Suite + `-security
Components: main
Signed-By: /usr/share/keyrings/debian-archive-keyring.gpg
`},
	{"etc/dpkg/dpkg.cfg.d/no-docs", 0o644, baseNoDocs},
	{"etc/hostname", 0o644, "localhost\n"},
	{"etc/hosts", 0o644, "127.0.0.1\tlocalhost\n::1\tlocalhost\n"},
	// A sandbox is disposable, so `pip install` need not insist on a venv.
	{"etc/pip.conf", 0o644, "[global]\nbreak-system-packages = true\n"},
	{"etc/resolv.conf", 0o644, ""},
	{"etc/sudoers.d/user", 0o440, "user ALL=(ALL:ALL) NOPASSWD: ALL\n"},
}

// BaseImage returns a reference, "oci:DIR", to the default image: Debian with
// bash, sudo, git, curl and Python, and an account named user. Unless the cache
// has it, mmdebstrap builds it from Debian's mirror, with or without root.
func BaseImage(ctx context.Context, o BaseOptions) (ref string, err error) {
	return base.reference(ctx, o)
}

func (d debianImage) reference(ctx context.Context, o BaseOptions) (ref string, err error) {
	if o.Progress == nil {
		o.Progress = func(string) {}
	}
	recipe := sha256.Sum256(fmt.Append(nil, baseRevision, debian.Suite, d.packages, baseSetup, d.files,
		d.config.User, d.config.WorkingDir, d.config.Env, d.config.Cmd, d.config.Healthcheck))
	dir, err := cache.Path(o.CacheDir, d.name, fmt.Sprintf("%x", recipe[:8]))
	if err != nil {
		return "", err
	}
	err = cache.Ensure(ctx, dir, func() bool { return baseIsWhole(dir) }, func(partial string) error {
		if runtime.GOARCH != "amd64" {
			return fmt.Errorf("it is for x86-64, and this host is %s", runtime.GOARCH)
		}
		return bootstrapBase(ctx, d.packages, o.Progress, func(tree io.Reader) error { return d.writeLayout(partial, tree) })
	})
	if err != nil {
		return "", fmt.Errorf("build the %s image: %w", d.name, err)
	}
	return "oci:" + dir, nil
}
