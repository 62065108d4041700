// Package layercache keeps downloaded layers, or manifests, in a folder that any
// number of processes may share.
//
// It needs no locks. An entry appears by rename, only once its digest is known
// to be right, and is checked again at every use. Users hold entries open, so
// eviction never disturbs them.
package layercache

import (
	"cmp"
	"context"
	"crypto/sha256"
	"fmt"
	"io"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/rootfs/internal/source"
)

const (
	partialPrefix   = "partial-"
	tenantAttribute = "user.kiln.tenant"
	// A download that has not grown for this long has lost its process.
	abandonedAfter = time.Hour
)

// Cache is a folder of layers.
type Cache struct {
	// Tenant is whom the entries that Put makes count against. It may be empty.
	Tenant string

	dir   string
	limit int64
}

// Open returns the cache of layers below dir, which Trim holds to limit bytes.
func Open(dir string, limit int64) (*Cache, error) { return open(dir, "layers-v1", limit) }

// OpenManifests is Open for manifests, which have a folder of their own so that a large
// layer pushes none out.
func OpenManifests(dir string, limit int64) (*Cache, error) { return open(dir, "manifests-v1", limit) }

func open(dir, name string, limit int64) (*Cache, error) {
	c := &Cache{dir: filepath.Join(dir, name), limit: limit}
	err := os.MkdirAll(dir, 0o755)
	if err == nil {
		err = os.MkdirAll(c.dir, 0o700) // layers may be private
	}
	if err != nil {
		return nil, fmt.Errorf("make the layer cache: %w; set KILN_CACHE_DIR to a writable folder", err)
	}
	return c, nil
}

// path gives each origin its own entries: one registry's word that a user may
// read a digest must not unlock what came from another.
func (c *Cache) path(origin string, d v1.Descriptor) string {
	return filepath.Join(c.dir, fmt.Sprintf("%x", sha256.Sum256([]byte(origin+" "+d.Digest.String()))))
}

// Get returns the layer if the cache has a sound copy from origin and allowed
// agrees; otherwise nil.
func (c *Cache) Get(ctx context.Context, origin string, d v1.Descriptor, allowed func() bool) *os.File {
	f, err := os.Open(c.path(origin, d))
	if err != nil {
		return nil
	}
	// A bad entry is left for Put to replace: the descriptor may be what is wrong.
	if !allowed() || copyVerified(ctx, io.Discard, f, d) != nil {
		_ = f.Close()
		return nil
	}
	now := time.Now()
	_ = os.Chtimes(f.Name(), now, now)
	return f
}

// Put stores r if it matches d, and returns the open entry.
func (c *Cache) Put(ctx context.Context, origin string, d v1.Descriptor, r io.Reader) (*os.File, error) {
	f, err := os.CreateTemp(c.dir, partialPrefix)
	if err != nil {
		return nil, err
	}
	if err = copyVerified(ctx, f, r, d); err == nil {
		_ = unix.Fsetxattr(int(f.Fd()), tenantAttribute, []byte(c.Tenant), 0) // without it, the entry is nobody's
		err = os.Rename(f.Name(), c.path(origin, d))
	}
	if err != nil {
		_ = f.Close()
		_ = os.Remove(f.Name())
		return nil, err
	}
	return f, nil
}

func copyVerified(ctx context.Context, w io.Writer, r io.Reader, d v1.Descriptor) error {
	r, err := source.Verify(ctx, r, d.Digest, d.Size)
	if err != nil {
		return err
	}
	_, err = io.CopyBuffer(struct{ io.Writer }{w}, r, make([]byte, 256<<10))
	return err
}

// Trim removes abandoned downloads, and the least recently used layers beyond
// the limit: first those of the tenant that has most. What it cannot remove waits
// for the next call.
func (c *Cache) Trim() {
	entries, _ := os.ReadDir(c.dir)
	shares := map[string]*share{}
	for _, e := range entries {
		info, err := e.Info()
		switch {
		case err != nil:
		case strings.HasPrefix(e.Name(), partialPrefix):
			if time.Since(info.ModTime()) > abandonedAfter {
				_ = os.Remove(filepath.Join(c.dir, e.Name()))
			}
		default:
			tenant := c.tenantOf(info.Name())
			if shares[tenant] == nil {
				shares[tenant] = &share{}
			}
			shares[tenant].layers = append(shares[tenant].layers, info)
		}
	}
	all := slices.Collect(maps.Values(shares))
	for _, s := range all {
		slices.SortFunc(s.layers, func(a, b fs.FileInfo) int { return b.ModTime().Compare(a.ModTime()) })
	}
	for left := c.limit; len(all) > 0; all = slices.DeleteFunc(all, func(s *share) bool { return len(s.layers) == 0 }) {
		s := slices.MinFunc(all, func(a, b *share) int { return cmp.Compare(a.kept+a.next(), b.kept+b.next()) })
		if size := s.next(); size <= left {
			left, s.kept = left-size, s.kept+size
		} else {
			_ = os.Remove(filepath.Join(c.dir, s.layers[0].Name()))
		}
		s.layers = s.layers[1:]
	}
}

// A share is one tenant's layers that Trim has yet to decide on, the newest first.
type share struct {
	layers []fs.FileInfo
	kept   int64
}

// next is the size of the first. Even a tiny file takes a block.
func (s *share) next() int64 { return max(s.layers[0].Size(), 4096) }

func (c *Cache) tenantOf(name string) string {
	var tenant [255]byte
	n, _ := unix.Getxattr(filepath.Join(c.dir, name), tenantAttribute, tenant[:])
	return string(tenant[:max(n, 0)])
}
