// Package workloads makes the images of real programs that tests run in guests. They are built on
// this machine and kept in the cache, since an emulated guest installs packages slowly, and the
// lab reaches no mirror.
package workloads

import (
	"context"

	"github.com/kilnvm/kiln/imagebuild/template"
)

func with(packages ...string) template.BaseOptions { return template.BaseOptions{Packages: packages} }

// Systemd is the default image with that.
func Systemd(ctx context.Context) (string, error) { return template.BaseImage(ctx, with("systemd")) }

// Storage has fio and SQLite.
func Storage(ctx context.Context) (string, error) {
	return template.BaseImage(ctx, with("fio", "sqlite3"))
}

// Engines has Docker and podman, and the tools for a loop mount.
func Engines(ctx context.Context) (string, error) {
	return template.DockerImage(ctx, with("aardvark-dns", "crun", "e2fsprogs", "nftables", "podman"))
}

// Java has Debian's JDK.
func Java(ctx context.Context) (string, error) {
	return template.BaseImage(ctx, with("default-jdk-headless"))
}

// PostgreSQL has a database that is ready to be started.
func PostgreSQL(ctx context.Context) (string, error) {
	return template.BaseImage(ctx, with("postgresql"))
}

// DockerWithoutSystemd is as Docker's own packages leave an image: with a service that is
// enabled, and nothing to start it.
func DockerWithoutSystemd(ctx context.Context) (string, error) {
	return template.BaseImage(ctx, with("docker-buildx", "docker-cli", "docker-compose", "docker.io", "gnupg"))
}

// ForTheLab makes those that `make test-workloads-lab` needs.
func ForTheLab(ctx context.Context, o template.BaseOptions) error {
	for _, image := range []func(context.Context) (string, error){Engines, Java, PostgreSQL} {
		if _, err := image(ctx); err != nil {
			return err
		}
	}
	for _, image := range []func(context.Context, template.BaseOptions) (string, error){template.DevImage, template.DockerImage, template.DesktopImage} {
		if _, err := image(ctx, o); err != nil {
			return err
		}
	}
	return nil
}
