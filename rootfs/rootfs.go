// Package rootfs turns a container image into a read-only ext4 disk, and makes
// the blank writable disks that guests lay over it. Nothing here needs root.
//
// An image is named by a registry reference, oci:DIR[:TAG],
// oci-archive:FILE[:TAG] or docker-archive:FILE[:REF]. Everything in an image
// is treated as hostile. docs/images.md is the manual.
package rootfs

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/google/go-containerregistry/pkg/name"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/rootfs/internal/fault"
	"github.com/kilnvm/kiln/rootfs/internal/registry"
	"github.com/kilnvm/kiln/rootfs/internal/source"
)

// Kinds of failure, to match with errors.Is. An error of none of these kinds
// lies with the network or this machine.
var (
	// ErrNotFound means that the file, repository or tag does not exist.
	ErrNotFound = fault.ErrNotFound
	// ErrUnauthorized means that the registry wants other credentials. Many
	// registries also say this of a repository that does not exist.
	ErrUnauthorized = fault.ErrUnauthorized
	// ErrInvalid means that the image or its name is malformed or damaged, or
	// that the image is for another platform.
	ErrInvalid = fault.ErrInvalid
	// ErrTooLarge means that the image exceeds Limits, or what ext4 can hold.
	ErrTooLarge = fault.ErrTooLarge
)

// Image describes a disk that Build wrote, and how its image asks to be run.
type Image struct {
	Digest  string // of the manifest for the chosen platform
	Size    int64  // of the disk, in bytes
	Entries int    // files, directories and links on the disk

	api.ImageConfig
}

// IsLocal reports whether image names a folder or file, not a registry.
func IsLocal(image string) bool { return source.IsLocal(image) }

// Build writes image as an ext4 file system at out, which appears whole or not
// at all. One image always gives the same bytes. While it works, Build needs
// room beside out for a second copy of the image's files.
func Build(ctx context.Context, image, out string, opts Options) (*Image, error) {
	var result *Image
	err := publish(out, func(f *os.File) error {
		p := &progress{print: opts.Progress}
		im, err := opts.open(ctx, image, filepath.Dir(out), p)
		if err != nil {
			return err
		}
		defer im.Close()
		result, err = convert(ctx, im, f, opts.Limits, p)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("image %s: %w", image, err)
	}
	return result, nil
}

func convert(ctx context.Context, im *source.Image, f *os.File, limits Limits, p *progress) (*Image, error) {
	tree, err := NewTree(filepath.Dir(f.Name()), limits)
	if err != nil {
		return nil, err
	}
	defer tree.Close()
	if err := tree.applyImage(ctx, im, p); err != nil {
		return nil, err
	}
	entries, err := tree.write(ctx, f, p)
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	return &Image{Digest: im.Manifest.Digest.String(), Size: info.Size(), Entries: entries, ImageConfig: im.Config.Config}, nil
}

// Inspect asks a registry for an image's digest and configuration, and fetches no
// layer. pinned names exactly that image, wherever its tag may move.
func Inspect(ctx context.Context, image string, opts Options) (_ *Image, pinned string, err error) {
	platform, err := opts.platform()
	if err != nil {
		return nil, "", err
	}
	ref, err := registry.Parse(image)
	var client *registry.Client
	if err == nil {
		client, err = opts.puller(platform, opts.Limits.withDefaults(), &progress{print: opts.Progress})
	}
	var im *source.Image
	if err == nil {
		client.NoLayers = true
		im, err = client.Pull(ctx, ref)
	}
	if err != nil {
		return nil, "", fmt.Errorf("image %s: %w", image, err)
	}
	digest := im.Manifest.Digest.String()
	tagged, _, _ := strings.Cut(image, "@")
	return &Image{Digest: digest, ImageConfig: im.Config.Config}, tagged + "@" + digest, nil
}

// RegistryOf returns the host of an image's registry, as Options.Registries spells it.
// It is empty if image is no registry reference.
func RegistryOf(image string) string {
	ref, err := registry.Parse(image)
	if err != nil || IsLocal(image) {
		return ""
	}
	if host := ref.Context().RegistryStr(); host != name.DefaultRegistry {
		return host
	}
	return "docker.io"
}

func storedSize(im *source.Image) (size int64) {
	for _, d := range im.Layers {
		size += d.Size
	}
	return size
}

// Export writes a local image, for the chosen platform only, to w as an OCI
// archive. Build gives the same digest and disk for the archive as for image.
func Export(ctx context.Context, image string, w io.Writer, opts Options) error {
	if !IsLocal(image) {
		return fault.Invalid("image %s: only oci:, oci-archive: and docker-archive: images can be exported", image)
	}
	p := &progress{print: opts.Progress}
	im, err := opts.open(ctx, image, os.TempDir(), p)
	if err == nil {
		defer im.Close()
		err = im.Export(ctx, w, p.meter("sending the image", storedSize(im)))
	}
	if err != nil {
		return fmt.Errorf("image %s: %w", image, err)
	}
	return nil
}

// LookupCredentials returns what Docker's configuration and credential helpers
// hold for image's registry. It returns nil if they hold nothing, or the image
// is local.
func LookupCredentials(ctx context.Context, image string) (*Credentials, error) {
	if IsLocal(image) {
		return nil, nil
	}
	ref, err := registry.Parse(image)
	if err != nil {
		return nil, fmt.Errorf("image %s: %w", image, err)
	}
	c, err := registry.Lookup(ctx, ref.Context())
	if c == nil {
		return nil, err
	}
	return &Credentials{Username: c.Username, Password: c.Password, IdentityToken: c.IdentityToken, RegistryToken: c.RegistryToken}, nil
}

// publish makes the file at path from what fill writes, or changes nothing.
func publish(path string, fill func(*os.File) error) (err error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return fmt.Errorf("the output %s exists and is not a regular file", path)
	}
	f, err := os.CreateTemp(filepath.Dir(path), ".kiln-disk-*")
	if err != nil {
		return fmt.Errorf("create %s: %w", path, err)
	}
	defer func() {
		_ = f.Close()
		if err != nil {
			_ = os.Remove(f.Name())
		}
	}()
	if err := fill(f); err != nil {
		return err
	}
	if err := f.Chmod(0o644); err != nil {
		return err
	}
	if err := f.Sync(); err != nil {
		return err
	}
	return os.Rename(f.Name(), path)
}
