package chunkstore

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

// A clearStore has a template, snapshots that build on it, and an owner, all in the clear.
type clearStore struct {
	*memoryStore
	snapshots       map[string]content
	lenient, strict *keyring.Keyring
}

func newClearStore(t *testing.T) clearStore {
	identity, template := storetest.AgeIdentity(t), sample(1)
	c := clearStore{
		newMemoryStore(), map[string]content{"template": template, "a": template.changed(2), "b": template.changed(3)},
		keysFor(keyring.Config{AgeIdentity: identity, ReadUnencrypted: true}), keysFor(keyring.Config{AgeIdentity: identity}),
	}
	plain := New(c, nil)
	for _, id := range []string{"template", "a", "b"} {
		c.snapshots[id].upload(t, plain, id, Base{ID: "template"})
	}
	expect(t, plain.SetOwner(t.Context(), "box", &Ownership{Tenant: tenant, Node: "n", Epoch: 3, Record: []byte("a private record")}), nil)
	return c
}

func encrypt(t *testing.T, a *Store) (int, error) {
	scratch := filepath.Join(t.TempDir(), "scratch")
	found, err := a.Encrypt(t.Context(), tenant, scratch, func() error { return nil })
	if _, err := os.Stat(scratch); err == nil {
		t.Error("the scratch folder is left")
	}
	return found, err
}

func storedBytes(t *testing.T, s store.Store) (total int64) {
	for _, object := range must(s.List(t.Context(), "")) {
		total += object.Size
	}
	return total
}

// finish encrypts what is left, and checks that all is there and nothing in the clear.
func (c clearStore) finish(t *testing.T, s store.Store, deleted ...string) {
	t.Helper()
	for found := 1; found > 0; {
		found = must(encrypt(t, New(s, c.lenient)))
	}
	must(impatient(s).Collect(t.Context()))
	a := New(s, c.strict)
	for id, files := range c.snapshots {
		if slices.Contains(deleted, id) {
			expect(t, files.check(t, a, id), store.ErrNotFound)
		} else {
			expect(t, files.check(t, a, id), nil)
		}
	}
	if o := must(a.Owner(t.Context(), tenant, "box")); o.Epoch != 3 || string(o.Record) != "a private record" {
		t.Errorf("the ownership is %+v", o)
	}
	for _, object := range objects(s) {
		for _, private := range [][]byte{[]byte("a private record"), c.snapshots["a"]["state"][:32], c.snapshots["b"]["memory"][:32]} {
			if bytes.Contains(read(s, object), private) {
				t.Errorf("%s is in the clear", object)
			}
		}
	}
}

func TestEncryptingKeepsWhatSnapshotsShare(t *testing.T) {
	c := newClearStore(t)
	before := storedBytes(t, c)
	for _, keys := range []*keyring.Keyring{nil, c.strict} {
		if found := must(encrypt(t, New(c, keys))); found != 0 {
			t.Fatalf("%d objects were taken in that nothing vouches for, or with no key", found)
		}
	}
	c.finish(t, c)
	if after := storedBytes(t, c); after > before*11/10 {
		t.Errorf("the store grew from %d to %d bytes", before, after)
	}
}

// At each write of a pass, in turn, the process dies, or another reads or deletes.
func TestEncryptingIsSafeAtEveryStep(t *testing.T) {
	c := newClearStore(t)
	for _, event := range []string{"crash", "read", "delete"} {
		for at, reached := 0, true; reached; at++ {
			s := c.clone()
			steps := make(chan int, 1) // and a lock, since a pass makes requests side by side
			steps <- 0
			reached = false
			_, err := encrypt(t, New(hooked{s, func(op, _ string, call func() error) error {
				if op != "put" && op != "swap" && op != "delete" {
					return call()
				}
				step := <-steps
				defer func() { steps <- step + 1 }()
				reached = reached || step == at
				switch {
				case event == "crash" && step >= at:
					return store.ErrUnavailable
				case event == "read" && step == at:
					if err := c.snapshots["a"].check(t, New(s, c.lenient), "a"); err != nil {
						t.Errorf("a read at step %d: %v", at, err)
					}
				case event == "delete" && step == at:
					if err := New(s, nil).Delete(t.Context(), tenant, "a"); err != nil {
						t.Error(err)
					}
				}
				return call()
			}}, c.lenient))
			if event == "read" {
				expect(t, err, nil)
			}
			if event == "delete" && reached {
				c.finish(t, s, "a")
			} else {
				c.finish(t, s)
			}
		}
	}
}

func TestADownloadOutlastsEncryption(t *testing.T) {
	c := newClearStore(t)
	done := false
	reader := New(hooked{c, func(op, key string, call func() error) error {
		if op == "get" && strings.HasSuffix(key, ".manifest") && !done {
			done = true
			must(encrypt(t, New(c, c.lenient)))
		}
		return call()
	}}, c.lenient)
	expect(t, c.snapshots["a"].check(t, reader, "a"), nil)
}

// A fetch whose packs have gone reads the layout anew, from its duplicate if the snapshot is deleted.
func TestADuplicateIsEncryptedLikeAnySnapshot(t *testing.T) {
	c := newClearStore(t)
	cs := New(c, c.lenient)
	stale := must(cs.Layout(t.Context(), tenant, "a"))
	expect(t, cs.Duplicate(t.Context(), stale, "pin-n-a"), nil)
	expect(t, cs.Delete(t.Context(), tenant, "a"), nil)
	c.snapshots["pin-n-a"] = c.snapshots["a"]
	c.finish(t, c, "a")

	memory, fetcher := stale.files[stale.find("memory")], cs.NewFetcher(stale)
	target := &plainTarget{size: memory.Size, present: sparse.NewSet(memory.Size)}
	fetcher.Target = func(string) Target { return target }
	if err := fetcher.Fetch(t.Context(), Ranges{memory.Name: memory.data(sparse.Range{End: memory.Size})}); !errors.Is(err, store.ErrNotFound) && !errors.Is(err, ErrDamaged) {
		t.Errorf("a fetch from the packs in the clear gives %v", err)
	}
}
