package chunkstore

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

func TestDamagedAndSwappedObjects(t *testing.T) {
	for _, keys := range []*keyring.Keyring{nil, ageKeys(t)} {
		ctx, whole, files := t.Context(), newMemoryStore(), sample(1)
		files.upload(t, small(whole, keys), "one")
		targets := objects(whole)
		files.upload(t, small(whole, keys), "twin")
		for _, object := range targets {
			data := read(whole, object)
			variants := [][]byte{{}, data[:len(data)/2], data[:len(data)-1]}
			for _, at := range []int{0, 12, 15, 20, 80, len(data) / 2, len(data) - 1} {
				flipped := bytes.Clone(data)
				flipped[at] ^= 1
				variants = append(variants, flipped)
			}
			for _, other := range objects(whole) {
				if other != object {
					variants = append(variants, read(whole, other))
				}
			}
			if strings.Contains(object, dataFolder) {
				variants = append(variants, nil)
			}
			for i, variant := range variants {
				s := whole.clone()
				if s.objects[object] = variant; variant == nil {
					delete(s.objects, object)
				}
				err := files.check(t, New(s, keys), "one")
				if !errors.Is(err, ErrDamaged) || errors.Is(err, store.ErrNotFound) || !strings.Contains(err.Error(), object) {
					t.Fatalf("%s, variant %d: %v", object, i, err)
				}
				// Collecting must leave a damaged snapshot repairable.
				_, _ = New(s, nil).Collect(ctx)
				repaired := s.clone()
				repaired.objects[object] = data
				expect(t, files.check(t, New(repaired, keys), "one"), nil)
				expectEmptied(t, s, "one", "twin")
			}
		}
	}
}

func TestLostObjectsAreNotInherited(t *testing.T) {
	ctx, whole, files := t.Context(), newMemoryStore(), sample(1)
	dir := files.write(t)
	must(small(whole, nil).Upload(ctx, tenant, "base", dir))
	for _, object := range objects(whole) {
		s := whole.clone()
		s.objects[object] = []byte("rubbish")
		must(New(s, nil).Upload(ctx, tenant, "child", dir, Base{"base", dir}))
		expect(t, files.check(t, New(s, nil), "child"), nil)
		if !bytes.HasPrefix(read(whole, object), []byte(packMagic)) {
			must(New(s, nil).Upload(ctx, tenant, "base", dir))
			must(New(s, nil).Collect(ctx))
			expect(t, files.check(t, New(s, nil), "base"), nil)
		}
	}
}

// reheader edits an envelope's JSON and mends its checksum, which takes no key.
func reheader(s *memoryStore, object, old, replacement string) {
	_, rest, _ := bytes.Cut(s.objects[object], []byte("\n"))
	rest = bytes.Replace(rest, []byte(old), []byte(replacement), 1)
	s.objects[object] = append(append(envelopeSum(object, rest), '\n'), rest...)
}

func TestForgeries(t *testing.T) {
	ctx, whole, keys := t.Context(), newMemoryStore(), ageKeys(t)
	sample(1).upload(t, New(whole, keys), "one")
	expect(t, New(whole, keys).SetOwner(ctx, "box", &Ownership{Tenant: tenant, Node: "a"}), nil)
	record, owner := must(New(whole, nil).listRecords(ctx, tenant, "one"))[0], objectKey(tenant, ownersFolder, "box")
	id := must(keys.Current(ctx, tenant)).ID()
	for _, c := range []struct {
		old, replacement string
		want             error
	}{
		{`"format":1`, `"format":1,"node":"b","packs":[]`, ErrDamaged},
		{id, keyring.ClearID, keyring.ErrKey},
		{id, "", keyring.ErrKey},
		{`"format":1`, `"format":2`, errNewer},
	} {
		s := whole.clone()
		reheader(s, record, c.old, c.replacement)
		reheader(s, owner, c.old, c.replacement)
		expect(t, sample(1).check(t, New(s, keys), "one"), c.want)
		_, err := New(s, keys).Owner(ctx, tenant, "box")
		expect(t, err, c.want)
	}

	s, copied := whole.clone(), strings.Replace(record, "one.", "two.", 1)
	s.objects[copied] = s.objects[record]
	reheader(s, copied, "", "")
	expect(t, sample(1).check(t, New(s, keys), "two"), ErrDamaged)
}

func TestHostileManifest(t *testing.T) {
	ctx, s := t.Context(), newMemoryStore()
	a := New(s, nil)
	sample(1).upload(t, a, "one")
	snap := must(a.find(ctx, tenant, "one"))
	object := objectKey(tenant, dataFolder, manifestName(attemptOf(snap.object)))
	for _, f := range []file{
		{Name: "../escape"}, {Name: "/absolute"}, {Name: "a/b"}, {Name: "."}, {Name: ""}, {Name: "a", Size: -1},
		{Name: "a", Size: 1, extents: []extent{{1, place{}, 1}}},
		{Name: "a", Size: 1, extents: []extent{{0, place{}, 2}}},
		{Name: "a", Size: 1, extents: []extent{{0, place{pack: 1}, 1}}},
		{Name: "a", Size: 1, extents: []extent{{0, place{chunk: 100}, 1}}},
	} {
		s.objects[object] = must(encodeManifest(object, snap.key, []file{f}))
		expect(t, sample(1).check(t, a, "one"), ErrDamaged)
		id := randomName()
		sample(1).upload(t, a, id, Base{ID: "one"})
		expect(t, sample(1).check(t, a, id), nil)
	}
}

func TestWrongAndMissingKeys(t *testing.T) {
	ctx, s, files := t.Context(), newMemoryStore(), sample(1)
	right := New(s, ageKeys(t))
	files.upload(t, right, "one")
	expect(t, right.SetOwner(ctx, "box", &Ownership{Tenant: tenant}), nil)
	for saying, a := range map[string]*Store{"wrong": New(s, ageKeys(t)), "missing": New(s, nil)} {
		_, hasErr := a.Has(ctx, tenant, "one")
		_, ownerErr := a.Owner(ctx, tenant, "box")
		_, uploadErr := a.Upload(ctx, tenant, "one", files.write(t))
		for _, err := range []error{files.check(t, a, "one"), hasErr, ownerErr, uploadErr} {
			if !errors.Is(err, keyring.ErrKey) || errors.Is(err, ErrDamaged) || !strings.Contains(err.Error(), saying) {
				t.Errorf("a %s key: %v", saying, err)
			}
		}
	}
}

func TestAddingAndRotatingKeys(t *testing.T) {
	s, files := newMemoryStore(), sample(1)
	old, fresh := storetest.AgeIdentity(t), storetest.AgeIdentity(t)
	files.upload(t, New(s, nil), "clear")
	strict := New(s, keysFor(keyring.Config{AgeIdentity: old}))
	expect(t, files.check(t, strict, "clear"), keyring.ErrKey)
	lenient := New(s, keysFor(keyring.Config{AgeIdentity: old, ReadUnencrypted: true}))
	expect(t, files.check(t, lenient, "clear"), nil)
	files.upload(t, lenient, "old", Base{ID: "clear"})
	expect(t, files.check(t, strict, "old"), nil)
	files.upload(t, strict, "clear")
	expect(t, files.check(t, strict, "clear"), nil)
	expect(t, files.check(t, New(s, nil), "clear"), keyring.ErrKey)

	expect(t, os.WriteFile(old, append(must(os.ReadFile(fresh)), must(os.ReadFile(old))...), 0o600), nil)
	both := New(s, keysFor(keyring.Config{AgeIdentity: old}))
	expect(t, files.check(t, both, "old"), nil)
	files.upload(t, both, "fresh", Base{ID: "old"})
	expect(t, files.check(t, New(s, keysFor(keyring.Config{AgeIdentity: fresh})), "fresh"), nil)
}

// The secrets are random, so compression leaves them as they are, and the search
// is shown to work on a store with no key.
func noPlaintext(t *testing.T, s store.Store, keys *keyring.Keyring) {
	files, record := sample(1), noise(7, 64)
	keyless := namer{hash: must((*keyring.Keyring)(nil).Current(t.Context(), tenant)).NewHash()}
	name := keyless.name(files["memory"][:chunkSize])
	search := func(s store.Store, keys *keyring.Keyring) (found []string) {
		files.upload(t, New(s, keys), "one")
		expect(t, New(s, keys).SetOwner(t.Context(), "box", &Ownership{Tenant: tenant, Record: record}), nil)
		var all []byte
		for _, object := range objects(s) {
			all = fmt.Appendf(all, "%s%s", object, read(s, object))
		}
		for what, secret := range map[string][]byte{
			"memory": files["memory"][500:516], "state": files["state"][40:56], "record": record[:16],
			"chunk hash": name[:], "zstd frame": []byte("\x28\xb5\x2f\xfd"),
		} {
			if bytes.Contains(all, secret) {
				found = append(found, what)
			}
		}
		return found
	}
	if found := search(newMemoryStore(), nil); len(found) != 5 {
		t.Errorf("in the clear, the search finds only %q", found)
	}
	if found := search(s, keys); found != nil {
		t.Errorf("found in the store: %q", found)
	}
}

func TestNoPlaintext(t *testing.T) { noPlaintext(t, folderStore(t), ageKeys(t)) }
