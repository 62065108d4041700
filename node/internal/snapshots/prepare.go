package snapshots

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/lazy"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/admission"
)

// prepare gives a fill its folder and its parts. u gives back the room that it claims.
func (f *fill) prepare(u *undo.Stack, adopt bool) (err error) {
	if adopt {
		return f.adopt(u)
	}
	if f.snapshot, err = f.cache.openWhole(f.want); err == nil {
		return f.doubtFiles()
	} else if !f.want.Uploaded {
		return err
	}
	if err := f.layOut(u); err != nil {
		return fmt.Errorf("fetch the snapshot %s from the store: %w", f.want.ID, err)
	}
	return f.doubtFiles()
}

// adopt needs nothing of the store, and cannot be refused room.
func (f *fill) adopt(u *undo.Stack) (err error) {
	c, dir := f.cache, f.cache.Path(f.want.ID)
	if f.snapshot, err = snapshot.Open(dir); err != nil {
		if f.snapshot, err = snapshot.OpenPartial(dir); err != nil {
			return err
		}
		f.fetching = true
		c.addCopy(f.want)
	}
	doubt := cold
	if f.fetching {
		doubt = unfetched
	}
	for name := range f.snapshot.Sizes {
		if file := filepath.Join(dir, name); lazy.IsPartial(file) {
			if err := c.joinPart(f, name, doubt, func() (*lazy.Writer, error) { return lazy.Reopen(file, !f.fetching) }); err != nil {
				return err
			}
		}
	}
	if f.fetching {
		u.Push(f.claim().Release)
	}
	return nil
}

// claim counts what the fill's own files still lack against the disk.
func (f *fill) claim() *admission.Claim {
	var own []*part
	for _, p := range f.parts {
		if p.maker == f && p.doubt == unfetched {
			own = append(own, p)
		}
	}
	lacking := func() (bytes int64) {
		for _, p := range own {
			bytes += p.Remaining()
		}
		return bytes
	}
	all := lacking()
	return f.cache.Disk.Claim(admission.Write{Bytes: all, Written: func() int64 { return all - lacking() }})
}

// doubtFiles makes a part of each whole file that is not trusted.
func (f *fill) doubtFiles() error {
	for name := range f.snapshot.Sizes {
		file := filepath.Join(f.snapshot.Dir, name)
		if _, err := os.Stat(file); err != nil || f.parts[name] != nil {
			continue // whoever needs one that is missing is told
		}
		if doubt := f.cache.trust.judge(file); doubt != trusted {
			if err := f.cache.joinPart(f, name, doubt, func() (*lazy.Writer, error) { return lazy.Doubt(file) }); err != nil {
				return err
			}
		} else if err := os.RemoveAll(lazy.MapPath(file)); err != nil { // of a check that was cut short, and which a VM would wait on
			return err
		}
	}
	return nil
}

// layOut makes the folder anew, with the manifest and with each other file linked or empty.
func (f *fill) layOut(u *undo.Stack) error {
	c, dir := f.cache, f.cache.Path(f.want.ID)
	done, err := c.fetches.Wait(f.life, f.want.Tenant)
	if err != nil {
		return err
	}
	defer done()
	from, err := f.source.open(f.life, nil)
	if err != nil {
		return err
	}
	c.Evict() // even a folder takes room
	c.mu.Lock()
	damaged := c.setAside(f.want.ID)
	c.mu.Unlock()
	c.destroy(damaged)
	if err := os.Mkdir(dir, 0o700); err != nil {
		return err
	}
	f.fetching = true
	for _, file := range from.layout.Files() {
		if err := f.addFile(from, file); err != nil {
			return err
		}
	}
	claim := f.claim()
	if claim.Bytes > 0 && !c.makeRoomFor(claim) {
		return claim.Refuse()
	}
	u.Push(claim.Release)
	manifest := f.parts[snapshot.PartialManifestFile]
	if manifest == nil {
		return fmt.Errorf("%w: it has no manifest", snapshot.ErrDamaged)
	}
	if err := f.source.fetch(f.life, chunkstore.Ranges{snapshot.ManifestFile: {manifest.All()}}); err != nil {
		return err
	}
	if err := manifest.finish(f.life, c.trust, filepath.Join(dir, snapshot.PartialManifestFile), func() error { return nil }); err != nil {
		return err
	}
	if f.snapshot, err = snapshot.OpenPartial(dir); err == nil {
		c.addCopy(f.want)
		c.layouts.add(f.want.ID, from.layout)
	}
	return err
}

func (f *fill) addFile(from *opened, file chunkstore.File) error {
	name := localName(file.Name)
	for _, other := range from.fetcher.Copies {
		if name != file.Name {
			break
		}
		if theirs := from.layout.SameFile(f.life, name, other); theirs != "" {
			if linked, err := f.link(name, other.Dir, theirs); linked || err != nil {
				return err
			}
		}
	}
	w, err := lazy.Create(filepath.Join(f.cache.Path(f.want.ID), name), file.Size, file.Data)
	if err != nil {
		return err
	}
	return f.cache.joinPart(f, name, unfetched, func() (*lazy.Writer, error) { return w, nil })
}

// link shares a file with another snapshot, and its part too if that one is still fetching it. It
// reports false if that folder has gone, or is partial and left so.
func (f *fill) link(name, from, theirs string) (linked bool, err error) {
	c, id := f.cache, filepath.Base(from)
	link := func() error {
		return snapshot.LinkFile(filepath.Join(c.Path(f.want.ID), name), filepath.Join(from, theirs))
	}
	defer c.Hold(id)()
	if other := c.fillOf(id); other != nil && other.isPrepared() && other.fetching {
		// As one of its tasks, lest it end meanwhile.
		done := make(chan struct{})
		if other.start(func() { <-done }) {
			defer close(done)
			if err := link(); err != nil || other.parts[theirs] == nil {
				return err == nil, err
			}
			return true, c.joinPart(f, name, unfetched, func() (*lazy.Writer, error) { return nil, errors.New("its part has gone") })
		}
	}
	return c.IsWhole(id) && link() == nil, nil
}

func (c *Cache) addCopy(want Want) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.copies[want.ID] = &storedCopy{tenant: want.Tenant, borrowed: want.Borrow, fetched: time.Now()}
}

// localName is what a stored file is called in a folder that is being fetched.
func localName(stored string) string {
	if stored == snapshot.ManifestFile {
		return snapshot.PartialManifestFile
	}
	return stored
}

// target is the fill's side of chunkstore.Fetcher.
func (f *fill) target(stored string) chunkstore.Target {
	if p := f.parts[localName(stored)]; p != nil {
		return p
	}
	return nil
}
