package transfer

import (
	"archive/tar"
	"context"
	"fmt"
	"io"
	"maps"
	"os"
	"path/filepath"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/cmd/kiln/internal/project"
	"github.com/kilnvm/kiln/internal/sparse"
)

// MaxBuildSecret is BuildKit's limit.
const MaxBuildSecret = 500 << 10

// Compose has the node build a project. args are for the ARG of every image.
func Compose(ctx context.Context, c *api.Client, r api.BuildRequest, p *project.Project, args map[string]string, progress func(string)) (*api.Template, error) {
	r.Compose, r.Logins = &api.Compose{}, map[string]*api.Credentials{}
	var parts []func(io.Writer) error
	for _, image := range p.Images {
		pack, err := readImage(&image, args)
		if err == nil {
			err = addLogins(ctx, r.Logins, image.Dockerfile, progress)
		}
		if err != nil {
			return nil, fmt.Errorf("the service %s: %w", image.Dockerfile.Name, err)
		}
		r.Compose.Images, parts = append(r.Compose.Images, image.ComposeImage), append(parts, pack)
	}
	parts = append(parts, func(w io.Writer) error { return packProject(w, p, progress) })
	return buildFrom(ctx, c, r, progress, func(w io.Writer) error { return packParts(w, parts) })
}

// readImage completes an image's Dockerfile, and returns what writes its context.
func readImage(image *project.Image, args map[string]string) (pack func(io.Writer) error, err error) {
	if image.Context == "" {
		return func(w io.Writer) error { return tar.NewWriter(w).Close() }, nil
	}
	from, file := Context{Dir: image.Context, File: image.File}, &image.Dockerfile
	if file.Text == "" {
		if _, file.Text, err = from.dockerfile(nil); err != nil {
			return nil, err
		}
	}
	maps.Copy(file.Args, args)
	for id, path := range image.SecretFiles {
		if file.Secrets[id], err = ReadSmall(path, nil, MaxBuildSecret); err != nil {
			return nil, err
		}
	}
	ignored, err := from.ignored(image.File)
	return func(w io.Writer) error { return from.pack(w, ignored) }, err
}

func packProject(w io.Writer, p *project.Project, warn func(string)) error {
	packer := packer{archive: tar.NewWriter(w), linked: map[inode]string{}}
	for _, name := range slices.Sorted(maps.Keys(p.Files)) {
		source, err := filepath.EvalSymlinks(p.Files[name])
		if err == nil {
			clear(packer.linked) // one mount may lie within another
			err = packer.addTree(source, name, warn)
		}
		if err != nil {
			return err
		}
	}
	for _, name := range slices.Sorted(maps.Keys(p.Texts)) {
		if err := packer.archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: int64(len(p.Texts[name]))}); err != nil {
			return err
		}
		if _, err := packer.archive.Write(p.Texts[name]); err != nil {
			return err
		}
	}
	return packer.archive.Close()
}

// packParts makes each part a member of one archive. It spools them, since their sizes come first.
func packParts(w io.Writer, parts []func(io.Writer) error) error {
	archive := tar.NewWriter(w)
	add := func(name string, write func(io.Writer) error) error {
		spool, err := sparse.Scratch(os.TempDir())
		if err != nil {
			return err
		}
		defer spool.Close()
		if err := write(spool); err != nil {
			return err
		}
		size, err := spool.Seek(0, io.SeekCurrent)
		if err == nil {
			err = archive.WriteHeader(&tar.Header{Name: name, Mode: 0o644, Size: size})
		}
		if err == nil {
			_, err = io.Copy(archive, io.NewSectionReader(spool, 0, size))
		}
		return err
	}
	for i, write := range parts {
		if err := add(fmt.Sprintf("%d.tar", i), write); err != nil {
			return err
		}
	}
	return archive.Close()
}
