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

	"github.com/kilnvm/kiln/rootfs/internal/ext4"
	"github.com/kilnvm/kiln/rootfs/internal/fault"
	"github.com/kilnvm/kiln/rootfs/internal/flatten"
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

	Env              []string
	User, WorkingDir string
	Entrypoint, Cmd  []string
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
		result, err = convert(ctx, im, f, opts.Limits.withDefaults(), p)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("image %s: %w", image, err)
	}
	return result, nil
}

func convert(ctx context.Context, im *source.Image, f *os.File, limits Limits, p *progress) (*Image, error) {
	tree, err := flatten.New(filepath.Dir(f.Name()), flatten.Limits{Size: limits.Size, Entries: limits.Entries, Depth: limits.Depth})
	if err != nil {
		return nil, err
	}
	defer tree.Close()
	unpacked := p.meter("unpacking", storedSize(im))
	for i := range im.Layers {
		err := im.ReadLayer(ctx, i, unpacked, func(layer io.Reader) error { return tree.Apply(ctx, layer) })
		if err != nil {
			return nil, fmt.Errorf("layer %d of %d: %w", i+1, len(im.Layers), err)
		}
	}

	report, err := ext4.Write(ctx, tree, f, p.meter("writing ext4", 0))
	if err != nil {
		return nil, err
	}
	if report.Omitted > 0 {
		p.note(fmt.Sprintf("left out %d entries or attributes that cannot be on a root disk; the first is %s", report.Omitted, report.FirstOmitted))
	}
	info, err := f.Stat()
	if err != nil {
		return nil, err
	}
	run := im.Config.Config
	return &Image{
		Digest: im.Manifest.Digest.String(), Size: info.Size(), Entries: report.Entries,
		Env: run.Env, User: run.User, WorkingDir: run.WorkingDir, Entrypoint: run.Entrypoint, Cmd: run.Cmd,
	}, nil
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
