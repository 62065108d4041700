package template

import (
	"context"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/debian"
)

var base = debianImage{
	name: "base", packages: basePackages, files: baseFiles, config: baseConfig,
	setup: []string{"useradd --uid 1000 --user-group --groups sudo --create-home --shell /bin/bash user"},
}

// basePackages are installed beside Debian's essential packages and apt.
var basePackages = []string{
	"ca-certificates", "curl", "git", "iproute2", "mount", "passwd", "procps", "sudo",
	"python3", "python-is-python3", "python3-pip", "python3-venv",
	"adduser", "jq", "less", "nano", "openssh-client", "unzip", "vim-tiny", "xz-utils",
}

var baseConfig = v1.Config{
	User:       "user",
	WorkingDir: "/home/user",
	Env:        []string{"PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin", "LANG=C.UTF-8"},
	Cmd:        []string{"/bin/bash"},
	Labels:     map[string]string{api.WorkdirLabel: "~"},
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

// BaseImage returns a reference, "oci:DIR", to the default image: Debian with bash, sudo,
// git, curl, Python, editors and an SSH client, and an account named user. Unless the cache
// has it, mmdebstrap builds it from Debian's mirror, with or without root.
func BaseImage(ctx context.Context, o BaseOptions) (ref string, err error) {
	return base.reference(ctx, o)
}

// DevImage is BaseImage with compilers, Node.js and the tools that go with them.
func DevImage(ctx context.Context, o BaseOptions) (ref string, err error) {
	return base.with("dev", "build-essential", "cmake", "file", "fuse3", "nodejs", "npm", "pkgconf", "python3-dev", "ripgrep",
		"rsync", "sqlite3", "tmux", "wget", "zip").reference(ctx, o)
}

// DockerImage is BaseImage with systemd, Docker, Buildx and Compose. Bake it with Init.
func DockerImage(ctx context.Context, o BaseOptions) (ref string, err error) {
	image := base.with("docker", "dbus", "docker-buildx", "docker-cli", "docker-compose", "docker.io", "systemd", "systemd-sysv")
	image.setup = append(image.setup, "usermod --append --groups docker user")
	return image.reference(ctx, o)
}

// NodeImage is no template's: it is Debian with only what a node needs, for running one in a container.
func NodeImage(ctx context.Context, o BaseOptions) (ref string, err error) {
	return debianImage{
		name: "node", packages: []string{"ca-certificates", "e2fsprogs"}, config: v1.Config{Env: baseConfig.Env},
		files: slices.DeleteFunc(slices.Clone(baseFiles), func(f addedFile) bool { return strings.Contains(f.name, "sudo") || strings.Contains(f.name, "pip") }),
	}.reference(ctx, o)
}
