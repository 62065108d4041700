// Package uploads keeps the files that E2B's SDKs send ahead of a build: for each COPY, a tar
// archive under the SDK's hash of them. That hash cannot be checked, so tenants share none.
package uploads

import (
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/templates/scratch"
)

const (
	// format names the folder of the uploads, each of which is a file TENANT.HASH.
	format = "v1"
	// KeepTime is how long an upload is kept unused, and how long a ticket is good.
	KeepTime = time.Hour
	// What a tenant may have on a node.
	maxUploads, maxBytes = 4096, 16 << 30
)

var hashPattern = regexp.MustCompile(`^[0-9a-f]{64}$`)

// IsHash reports whether text has the form of an SDK's hash.
func IsHash(text string) bool { return hashPattern.MatchString(text) }

// A Store is a folder that one node uses. It is safe for concurrent use.
type Store struct {
	dir, partial string
	space        *scratch.Space
	ticketKey    []byte
	receiving    keylock.Set // by file

	mu       sync.Mutex
	byTenant map[string]map[string]*upload // by hash
	purged   map[string]time.Time          // an upload that was under way then must not outlive its tenant
}

type upload struct {
	size         int64
	stored, used time.Time
	holders      int
}

// Open finds what an earlier node has left in dir. partial is a folder on the same disk, which
// each start of the node empties.
func Open(dir, partial string, space *scratch.Space) (*Store, error) {
	s := &Store{dir: filepath.Join(dir, format), partial: partial, space: space, byTenant: map[string]map[string]*upload{}, purged: map[string]time.Time{}}
	err := errors.Join(os.MkdirAll(s.dir, 0o700), durable.Sync(dir), durable.Sync(filepath.Dir(dir)))
	if err == nil {
		s.ticketKey, err = loadKey(filepath.Join(dir, "ticket.key"))
	}
	if err != nil {
		return nil, err
	}
	entries, err := os.ReadDir(s.dir)
	for _, entry := range entries {
		info, err := entry.Info()
		if err != nil {
			return nil, err
		}
		name, suffix := entry.Name(), filepath.Ext(entry.Name())
		if tenant := name[:len(name)-len(suffix)]; suffix != "" {
			s.add(tenant, suffix[1:], &upload{size: info.Size(), stored: info.ModTime(), used: time.Now()})
			space.Count(tenant, info.Size())
		}
	}
	return s, err
}

func (s *Store) path(tenant, hash string) string { return filepath.Join(s.dir, tenant+"."+hash) }

// add needs s.mu.
func (s *Store) add(tenant, hash string, u *upload) {
	if s.byTenant[tenant] == nil {
		s.byTenant[tenant] = map[string]*upload{}
	}
	if old := s.byTenant[tenant][hash]; old != nil {
		s.space.Release(tenant, old.size)
		u.holders = old.holders
	}
	s.byTenant[tenant][hash] = u
}

// Has reports whether the tenant has an upload, which is then kept a while longer.
func (s *Store) Has(tenant, hash string) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	u := s.byTenant[tenant][hash]
	if u != nil {
		u.used = time.Now()
	}
	return u != nil
}

// Put stores an upload, unless one of its hash has been stored since its ticket was issued. So
// builds that upload the same files at once all succeed, and a used ticket can change nothing.
func (s *Store) Put(ctx context.Context, t Ticket, content io.Reader) error {
	unlock, err := s.receiving.Lock(ctx, s.path(t.Tenant, t.Hash))
	if err != nil {
		return err
	}
	unlock = sync.OnceFunc(unlock)
	defer unlock()
	spent, room, err := s.check(t)
	if err != nil {
		return err
	}
	if spent {
		unlock()
		_, err := io.Copy(io.Discard, io.LimitReader(content, maxBytes))
		return err
	}
	f, err := os.CreateTemp(s.partial, "upload-")
	if err != nil {
		return err
	}
	defer os.Remove(f.Name())
	size, err := s.space.Copy(t.Tenant, f, io.LimitReader(content, room+1))
	if err == nil && size > room {
		err = errTooLarge
	}
	now := time.Now()
	if err == nil {
		err = errors.Join(os.Chtimes(f.Name(), now, now), durable.Flush(f))
	}
	if err = errors.Join(err, f.Close()); err == nil {
		err = s.commit(t, f.Name(), &upload{size: size, stored: now, used: now})
	}
	if err != nil {
		s.space.Release(t.Tenant, size)
		return err
	}
	return durable.Sync(s.dir)
}

var errTooLarge = api.Errorf(api.CodeTooLarge, "a tenant has at most %d GiB of uploads on a node, each for an hour; have a step download the large files", maxBytes>>30)

// check returns whether a ticket has been used, and if not, how large its upload may be.
func (s *Store) check(t Ticket) (spent bool, room int64, _ error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	all := s.byTenant[t.Tenant]
	if u := all[t.Hash]; u != nil && !u.stored.Before(t.Issued) {
		return true, 0, nil
	} else if u == nil && len(all) >= maxUploads {
		return false, 0, api.Errorf(api.CodeQuotaExceeded, "a tenant has at most %d uploads on a node, each for an hour; copy folders instead of single files", maxUploads)
	}
	return false, s.room(t), nil
}

// room needs s.mu.
func (s *Store) room(t Ticket) int64 {
	room := int64(maxBytes)
	for hash, u := range s.byTenant[t.Tenant] {
		if hash != t.Hash {
			room -= u.size
		}
	}
	return room
}

func (s *Store) commit(t Ticket, from string, u *upload) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !t.Issued.After(s.purged[t.Tenant]) {
		return errBadTicket
	}
	if u.size > s.room(t) { // others have come meanwhile
		return errTooLarge
	}
	if err := os.Rename(from, s.path(t.Tenant, t.Hash)); err != nil {
		return err
	}
	s.add(t.Tenant, t.Hash, u)
	return nil
}

// Hold keeps some uploads until release is called. It fails unless the tenant has them all.
func (s *Store) Hold(tenant string, hashes []string) (release func(), err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, hash := range hashes {
		if s.byTenant[tenant][hash] == nil {
			return nil, api.Errorf(api.CodeInvalidRequest, "the files of a COPY were not uploaded to this node; build again")
		}
	}
	count := func(more int) {
		for _, hash := range hashes {
			if u := s.byTenant[tenant][hash]; u != nil {
				u.holders, u.used = u.holders+more, time.Now()
			}
		}
	}
	count(1)
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		count(-1)
	}, nil
}

// Read opens an upload that is held.
func (s *Store) Read(tenant, hash string) (io.ReadCloser, error) {
	return os.Open(s.path(tenant, hash))
}

// Expire removes the uploads that have not been used for KeepTime.
func (s *Store) Expire() error {
	return s.remove(func(_ string, u *upload) bool { return u.holders == 0 && time.Since(u.used) > KeepTime })
}

// Purge removes a tenant's uploads.
func (s *Store) Purge(_ context.Context, tenant string) error {
	s.mu.Lock()
	s.purged[tenant] = time.Now()
	s.mu.Unlock()
	return s.remove(func(owner string, _ *upload) bool { return owner == tenant })
}

func (s *Store) remove(doomed func(tenant string, u *upload) bool) error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for tenant, all := range s.byTenant {
		for hash, u := range all {
			if !doomed(tenant, u) {
				continue
			}
			if err := os.Remove(s.path(tenant, hash)); err != nil && !errors.Is(err, fs.ErrNotExist) {
				return err
			}
			s.space.Release(tenant, u.size)
			delete(all, hash)
		}
		if len(all) == 0 {
			delete(s.byTenant, tenant)
		}
	}
	return nil
}
