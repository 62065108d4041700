package source

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"

	v1 "github.com/google/go-containerregistry/pkg/v1"

	"github.com/kilnvm/kiln/rootfs/internal/fault"
)

// IsLocal reports whether image names a folder or file.
func IsLocal(image string) bool {
	scheme, _, ok := strings.Cut(image, ":")
	return ok && (scheme == "oci" || scheme == "oci-archive" || scheme == "docker-archive")
}

// Local says how to open local images.
type Local struct {
	Platform   v1.Platform
	ScratchDir string // for a compressed archive's contents
	MaxSize    int64  // of those contents
}

// files is a folder or an archive. A missing name gives fs.ErrNotExist.
type files interface {
	open(name string) (io.ReadCloser, error)
	io.Closer
}

// Open opens an image for which IsLocal holds.
func (l Local) Open(ctx context.Context, image string) (im *Image, err error) {
	scheme, rest, _ := strings.Cut(image, ":")
	path, tag, info, err := splitTag(rest)
	switch {
	case err != nil:
		return nil, err
	case scheme == "oci" && !info.IsDir():
		return nil, fault.Invalid("%s is not a folder; name an archive as oci-archive:FILE or docker-archive:FILE", path)
	case scheme == "oci":
		return l.openLayout(ctx, folder(path), tag)
	case !info.Mode().IsRegular():
		return nil, fault.Invalid("%s is not a regular file; name a folder as oci:DIR", path)
	}
	a, err := l.openArchive(ctx, path)
	if err != nil {
		return nil, err
	}
	if scheme == "docker-archive" {
		im, err = l.openDockerSave(ctx, a, tag)
	} else {
		im, err = l.openLayout(ctx, a, tag)
	}
	if err != nil {
		_ = a.Close()
	}
	return im, err
}

// splitTag parts PATH[:TAG]. Both may hold colons, so the path is the longest
// prefix that exists.
func splitTag(s string) (path, tag string, info fs.FileInfo, err error) {
	for path = s; ; {
		if info, err = os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
			return path, strings.TrimPrefix(s[len(path):], ":"), info, err
		}
		i := strings.LastIndexByte(path, ':')
		if i < 0 {
			return "", "", nil, fault.New(fault.ErrNotFound, "there is no file or folder %q", path)
		}
		path = path[:i]
	}
}

type folder string

func (f folder) Close() error { return nil }

func (f folder) open(name string) (io.ReadCloser, error) {
	path := filepath.Join(string(f), name)
	// Opening a FIFO would never return.
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, fault.Invalid("%s is not a regular file", path)
	}
	return os.Open(path)
}

func readFile(from files, name string) ([]byte, error) {
	r, err := from.open(name)
	if err != nil {
		return nil, err
	}
	defer r.Close()
	raw, err := io.ReadAll(io.LimitReader(r, MaxDocument+1))
	if len(raw) > MaxDocument {
		return nil, tooLarge("a manifest or configuration is", MaxDocument)
	}
	return raw, err
}

// layout is a Store in the OCI image layout.
type layout struct{ files }

func blobPath(h v1.Hash) string { return "blobs/" + h.Algorithm + "/" + h.Hex }

func (l layout) Open(_ context.Context, d v1.Descriptor) (io.ReadCloser, error) {
	r, err := l.open(blobPath(d.Digest))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fault.Invalid("blob %s is missing; save the image again, with all its layers", d.Digest)
	}
	return r, err
}

func (l Local) openLayout(ctx context.Context, from files, tag string) (*Image, error) {
	raw, err := readFile(from, "index.json")
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fault.Invalid("not an OCI layout: it has no index.json; name a `docker save` file as docker-archive:FILE")
	} else if err != nil {
		return nil, err
	}
	var index document
	if err := decode("index.json", raw, &index); err != nil {
		return nil, err
	}
	manifests, err := withTag(index.Manifests, tag)
	if err != nil {
		return nil, err
	}
	s := &search{store: layout{from}, want: l.Platform}
	return s.result(s.index(ctx, manifests))
}

// withTag picks a layout's entries by tag. No tag means the only one there is,
// or else "latest".
func withTag(all []v1.Descriptor, tag string) ([]v1.Descriptor, error) {
	var picked []v1.Descriptor
	tags, digests := map[string]bool{}, map[v1.Hash]bool{}
	for _, d := range all {
		short, full := d.Annotations["org.opencontainers.image.ref.name"], d.Annotations["io.containerd.image.name"]
		if short != "" {
			tags[short] = true
		}
		digests[d.Digest] = true
		if tag == "" && short == "latest" || tag != "" && (tag == short || sameRef(tag, full)) {
			picked = append(picked, d)
		}
	}
	if len(picked) > 0 {
		return picked, nil
	}
	if tag == "" && (len(tags) <= 1 || len(digests) == 1) {
		return all, nil
	}
	return nil, noSuchTag(tag, slices.Sorted(maps.Keys(tags)))
}

func noSuchTag(tag string, have []string) error {
	list := strings.Join(have, ", ")
	if tag == "" {
		return fault.Invalid("it holds several images; add a colon and one of %.500q", list)
	}
	return fault.New(fault.ErrNotFound, "it holds no image tagged %q; its tags are %.500q", tag, list)
}
