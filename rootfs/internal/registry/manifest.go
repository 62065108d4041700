package registry

import (
	"bytes"
	"context"
	"io"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/kilnvm/kiln/rootfs/internal/source"
)

// fetchManifest returns the manifest that a tag or a digest names, unverified. It downloads
// only one that is not cached, since registries count that as a pull.
func (s *session) fetchManifest(ctx context.Context, identifier string) ([]byte, error) {
	path := "manifests/" + identifier
	if s.Manifests == nil {
		return s.document(ctx, path)
	}
	// A registry grants access by repository, so each has entries of its own.
	origin := s.endpoint.host + "/" + s.repo
	if raw := s.cachedManifest(ctx, origin, path); raw != nil {
		return raw, nil
	}
	raw, err := s.document(ctx, path)
	if err != nil {
		return nil, err
	}
	digest, size, _ := v1.SHA256(bytes.NewReader(raw)) // memory can always be read
	if f, err := s.Manifests.Put(ctx, origin, v1.Descriptor{Digest: digest, Size: size}, bytes.NewReader(raw)); err == nil {
		_ = f.Close()
	}
	return raw, nil
}

// cachedManifest asks which manifest the registry would give this caller, and returns the
// cache's copy or nil. If the registry refuses, the download that follows says why.
func (s *session) cachedManifest(ctx context.Context, origin, path string) []byte {
	digest, err := v1.NewHash(s.head(ctx, path).Get("Docker-Content-Digest"))
	if err != nil {
		return nil
	}
	f := s.Manifests.Get(ctx, origin, v1.Descriptor{Digest: digest, Size: -1}, func() bool { return true })
	if f == nil {
		return nil
	}
	defer f.Close()
	raw, err := io.ReadAll(io.NewSectionReader(f, 0, source.MaxDocument))
	if err != nil {
		return nil
	}
	return raw
}
