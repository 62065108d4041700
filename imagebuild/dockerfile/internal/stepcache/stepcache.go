// Package stepcache keeps what builds may want again, under one limit of size: the
// layers of steps, and the contents of cache mounts.
//
// Each tenant has a folder of its own, so no key can reach another's entries. An entry
// is a file of its content and then that content's SHA-256, and appears by rename.
// Users hold entries open, so eviction never disturbs them.
package stepcache

import (
	"bufio"
	"bytes"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/url"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"time"
)

// format names the folder of entries. It changes with their form, and with what any
// instruction does.
const format = "v2"

// Key stands for its parts, which must be of types that JSON can encode.
func Key(parts ...any) string {
	sum := sha256.New()
	if err := json.NewEncoder(sum).Encode(parts); err != nil {
		panic(err)
	}
	return hex.EncodeToString(sum.Sum(nil))
}

// A Cache is a folder that one process uses. It is safe for concurrent use.
type Cache struct {
	tenants, partial string
	limit            int64
	trimming         sync.Mutex
}

// Open removes from dir what a crash left half written, and entries of other formats.
func Open(dir string, limit int64) (*Cache, error) {
	c := &Cache{tenants: filepath.Join(dir, format), partial: filepath.Join(dir, "partial"), limit: limit}
	entries, _ := os.ReadDir(dir)
	var errs []error
	for _, entry := range entries {
		if entry.Name() != format {
			errs = append(errs, os.RemoveAll(filepath.Join(dir, entry.Name())))
		}
	}
	if err := errors.Join(append(errs, os.MkdirAll(c.partial, 0o700))...); err != nil {
		return nil, fmt.Errorf("open the build cache: %w", err)
	}
	c.Trim(limit)
	return c, nil
}

func (c *Cache) folder(tenant string) string {
	return filepath.Join(c.tenants, "tenant-"+url.PathEscape(tenant))
}

// An Entry is open until it is closed.
type Entry struct {
	f    *os.File
	path string
	size int64
	sum  [sha256.Size]byte
}

// Get returns nil if there is no such entry.
func (c *Cache) Get(tenant, key string) *Entry {
	e := &Entry{path: filepath.Join(c.folder(tenant), key)}
	var err error
	if e.f, err = os.Open(e.path); err != nil {
		return nil
	}
	if e.size, err = e.f.Seek(-sha256.Size, io.SeekEnd); err == nil {
		_, err = io.ReadFull(e.f, e.sum[:])
	}
	if err != nil {
		e.Close()
		return nil
	}
	_ = os.Chtimes(e.path, time.Time{}, time.Now())
	return e
}

// Put stores what fill writes, in place of any entry with that key, unless fill fails.
// accept, if not nil, must then agree as well.
func (c *Cache) Put(tenant, key string, fill func(io.Writer) error, accept func(io.Reader) error) (_ *Entry, err error) {
	e := &Entry{path: filepath.Join(c.folder(tenant), key)}
	if e.f, err = os.CreateTemp(c.partial, ""); err != nil {
		return nil, err
	}
	defer func() {
		if err != nil {
			e.Close()
			_ = os.Remove(e.f.Name())
		}
	}()
	sum := sha256.New()
	w := bufio.NewWriterSize(io.MultiWriter(e.f, sum), 256<<10)
	if err := fill(w); err != nil {
		return nil, err
	}
	if err := w.Flush(); err != nil {
		return nil, err
	}
	if e.size, err = e.f.Seek(0, io.SeekCurrent); err != nil {
		return nil, err
	}
	if accept != nil {
		if err := accept(bufio.NewReaderSize(io.NewSectionReader(e.f, 0, e.size), 256<<10)); err != nil {
			return nil, err
		}
	}
	_, err = e.f.Write(sum.Sum(e.sum[:0]))
	if err := errors.Join(err, e.f.Sync(), os.MkdirAll(filepath.Dir(e.path), 0o700)); err != nil {
		return nil, err
	}
	return e, os.Rename(e.f.Name(), e.path)
}

// Digest stands for the content.
func (e *Entry) Digest() string { return hex.EncodeToString(e.sum[:]) }

// Close lets go of the entry.
func (e *Entry) Close() { _ = e.f.Close() }

// ErrDamaged reports an entry that is not as it was written, and has been removed.
var ErrDamaged = errors.New("an entry of the build cache was damaged, and has been dropped; build again")

// Read gives use the content, and fails if that turns out to be damaged.
func (e *Entry) Read(use func(io.Reader) error) error {
	sum := sha256.New()
	r := io.TeeReader(io.NewSectionReader(e.f, 0, e.size), sum)
	err := use(bufio.NewReaderSize(r, 256<<10))
	// Damage shows first as a confused reader.
	if _, readErr := io.Copy(io.Discard, r); readErr != nil || !bytes.Equal(sum.Sum(nil), e.sum[:]) {
		_ = os.Remove(e.path)
		return ErrDamaged
	}
	return err
}

// Limit is the size that the cache was opened with.
func (c *Cache) Limit() int64 { return c.limit }

// Trim removes entries until at most limit bytes are left: each time, the least recently
// used one of the tenant that has most. What it cannot remove waits for the next call.
func (c *Cache) Trim(limit int64) {
	c.trimming.Lock()
	defer c.trimming.Unlock()
	type share struct {
		dir     string
		entries []fs.FileInfo
		size    int64
	}
	cost := func(info fs.FileInfo) int64 { return max(info.Size(), 4096) } // even a tiny file takes a block
	var shares []*share
	var total int64
	tenants, _ := os.ReadDir(c.tenants)
	for _, tenant := range tenants {
		s := &share{dir: filepath.Join(c.tenants, tenant.Name())}
		entries, _ := os.ReadDir(s.dir)
		for _, entry := range entries {
			if info, err := entry.Info(); err == nil {
				s.entries, s.size = append(s.entries, info), s.size+cost(info)
			}
		}
		slices.SortFunc(s.entries, func(a, b fs.FileInfo) int { return a.ModTime().Compare(b.ModTime()) })
		shares, total = append(shares, s), total+s.size
	}
	for total > max(limit, 0) {
		s := slices.MaxFunc(shares, func(a, b *share) int { return int(a.size - b.size) })
		oldest := s.entries[0]
		_ = os.Remove(filepath.Join(s.dir, oldest.Name()))
		s.entries, s.size, total = s.entries[1:], s.size-cost(oldest), total-cost(oldest)
	}
}

// Purge removes all of a tenant's entries.
func (c *Cache) Purge(tenant string) error { return os.RemoveAll(c.folder(tenant)) }
