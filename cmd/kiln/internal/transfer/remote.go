package transfer

import (
	"context"
	"io"

	"github.com/kilnvm/kiln/api"
)

// files are those of a sandbox or a volume.
type files interface {
	// lstat returns a link's target, or else whether it is a folder.
	lstat(ctx context.Context, path string) (target string, isFolder bool, err error)
	readArchive(ctx context.Context, path string) (io.ReadCloser, error)
	writeArchive(ctx context.Context, dir string, archive io.Reader) error
}

type sandboxFiles struct {
	client *api.Client
	id     string
	user   api.FileOption
}

func (s sandboxFiles) lstat(ctx context.Context, path string) (string, bool, error) {
	info, err := s.client.StatFile(ctx, s.id, path, s.user)
	if err != nil {
		return "", false, err
	}
	return info.LinkTarget, info.Type == api.FileTypeDirectory, nil
}

func (s sandboxFiles) readArchive(ctx context.Context, path string) (io.ReadCloser, error) {
	return s.client.ReadArchive(ctx, s.id, path, s.user)
}

func (s sandboxFiles) writeArchive(ctx context.Context, dir string, archive io.Reader) error {
	return s.client.WriteArchive(ctx, s.id, dir, archive, s.user)
}

type volumeFiles sandboxFiles

func (v volumeFiles) lstat(ctx context.Context, path string) (string, bool, error) {
	entry, err := v.client.StatVolumeFile(ctx, v.id, path)
	if err != nil {
		return "", false, err
	}
	return entry.Target, entry.Type == "directory", nil
}

func (v volumeFiles) readArchive(ctx context.Context, path string) (io.ReadCloser, error) {
	return v.client.ReadVolumeArchive(ctx, v.id, path)
}

func (v volumeFiles) writeArchive(ctx context.Context, dir string, archive io.Reader) error {
	return v.client.WriteVolumeArchive(ctx, v.id, dir, archive, v.user)
}
