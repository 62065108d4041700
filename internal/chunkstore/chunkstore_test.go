package chunkstore

import (
	"bytes"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

func lifeCycle(t *testing.T, s store.Store, keys *keyring.Keyring) {
	ctx, a := t.Context(), New(s, keys)
	first := content{
		"memory": noise(1, 200*chunkSize), "empty": nil, "zeros": make([]byte, 3*chunkSize+1), "odd name.é": noise(2, chunkSize+1),
		"repeats": bytes.Repeat(noise(3, chunkSize), 70), "ends in a hole": append(noise(4, 10), make([]byte, 2*chunkSize)...),
	}
	expect(t, first.check(t, a, "one"), store.ErrNotFound)
	first.upload(t, a, "one")
	if again := first.upload(t, a, "one"); again != (Stats{}) {
		t.Errorf("a repeated upload did %+v", again)
	}
	second := first.changed(5)
	if stats := second.upload(t, a, "one.b", Base{ID: "absent"}, Base{ID: "one"}); stats.Uploaded > 3*chunkSize || stats.Reused < 269*chunkSize {
		t.Errorf("one changed chunk cost %+v", stats)
	}
	expect(t, first.check(t, a, "one"), nil)
	for range 2 {
		expect(t, a.Delete(ctx, tenant, "one"), nil)
	}
	if must(a.Has(ctx, tenant, "one")) || !must(a.Has(ctx, tenant, "one.b")) || must(a.Has(ctx, "other", "one.b")) {
		t.Error("Has is wrong")
	}
	if must(New(s, nil).Collect(ctx)) == 0 {
		t.Error("nothing was freed")
	}
	expect(t, second.check(t, a, "one.b"), nil)
	first.upload(t, a, "one", Base{ID: "one"})
	expect(t, first.check(t, a, "one"), nil)
	expectEmptied(t, s, "one", "one.b")
}

func TestLifeCycle(t *testing.T) {
	t.Run("clear", func(t *testing.T) { lifeCycle(t, folderStore(t), nil) })
	t.Run("age", func(t *testing.T) { lifeCycle(t, folderStore(t), ageKeys(t)) })
}

func TestOnS3WithVault(t *testing.T) {
	url, options := storetest.S3(t)
	proxy, keys := storetest.NewProxy(t, options), keysFor(keyring.Config{Vault: storetest.Vault(t), Home: storetest.Home(folderStore(t))})
	open := func(name string) store.Store { return must(store.Open(url+"/"+name, proxy.Options)) }
	t.Run("life cycle", func(t *testing.T) { lifeCycle(t, open("life"), keys) })
	t.Run("ownership", func(t *testing.T) { ownership(t, New(open("owner"), keys)) })
	t.Run("no plaintext", func(t *testing.T) { noPlaintext(t, open("plain"), keys) })
	t.Run("lost replies", func(t *testing.T) {
		a, o := New(open("lost"), keys), &Ownership{Tenant: tenant, Node: "a"}
		for range 2 {
			proxy.LoseReplies(1)
			expect(t, a.SetOwner(t.Context(), "box", o), nil)
		}
		proxy.LoseReplies(1)
		sample(1).upload(t, a, "one")
		expect(t, sample(1).check(t, a, "one"), nil)
	})
	t.Run("chaos", func(t *testing.T) { chaos(t, open("chaos"), keys, 1, 10) })
}

func patch(t testing.TB, path string, size int64, pieces map[int64][]byte) {
	f := must(os.OpenFile(path, os.O_WRONLY|os.O_CREATE, 0o600))
	defer f.Close()
	expect(t, f.Truncate(size), nil)
	for offset, data := range pieces {
		must(f.WriteAt(data, offset))
	}
}

// The worst case: nothing compresses, and memory and disk have nothing in common.
func TestUploadCostsWhatChanged(t *testing.T) {
	var requests atomic.Int64
	a := New(hooked{folderStore(t), func(op, _ string, call func() error) error {
		if op != "relist" {
			requests.Add(1)
		}
		return call()
	}}, ageKeys(t))
	ctx, dir := t.Context(), t.TempDir()
	memory, disk := filepath.Join(dir, "memory"), filepath.Join(dir, "disk.ext4")
	patch(t, memory, 2<<30, map[int64][]byte{0: noise(1, 64<<20)})
	patch(t, disk, 8<<30, map[int64][]byte{5 << 30: noise(2, 1<<20)})
	stats := must(a.Upload(ctx, tenant, "one", dir))
	t.Logf("first upload: %.1f MiB in %d requests", float64(stats.Uploaded)/(1<<20), requests.Load())
	if requests.Swap(0) > 20 {
		t.Error("too many requests")
	}

	dirty := map[int64][]byte{}
	for _, page := range rand.New(rand.NewPCG(1, 1)).Perm(32768)[:2560+3000] {
		dirty[int64(page)*chunkSize] = noise(uint64(page+10), chunkSize)
	}
	patch(t, memory, 2<<30, dirty)
	patch(t, disk, 8<<30, map[int64][]byte{1 << 30: noise(3, 10<<20)})
	stats = must(a.Upload(ctx, tenant, "two", dir, Base{ID: "one"}))
	changed := int64(len(dirty)*chunkSize + 10<<20)
	t.Logf("%.1f MiB changed: %.1f MiB in %d requests", float64(changed)/(1<<20), float64(stats.Uploaded)/(1<<20), requests.Load())
	if stats.Uploaded > changed+changed/50 {
		t.Errorf("uploaded %d bytes for a change of %d", stats.Uploaded, changed)
	}

	out, key := t.TempDir(), must(a.keys.Current(ctx, tenant))
	expect(t, a.Download(ctx, tenant, "two", out), nil)
	for _, name := range []string{"memory", "disk.ext4"} {
		digest := func(dir string) []byte {
			path := filepath.Join(dir, name)
			return must(scan(ctx, path, must(os.Stat(path)).Size(), key, func(int64, chunkName, []byte) error { return nil }))
		}
		info := must(os.Stat(filepath.Join(out, name)))
		if used := info.Sys().(*syscall.Stat_t).Blocks * 512; used > 256<<20 || info.Mode() != 0o644 || !bytes.Equal(digest(dir), digest(out)) {
			t.Errorf("%s differs, or has mode %s, or takes %d bytes", name, info.Mode(), used)
		}
	}
}

func TestSharedFilesAreLinkedAndNotRead(t *testing.T) {
	ctx, a := t.Context(), New(folderStore(t), ageKeys(t))
	files := sample(1)
	files["kernel"] = noise(9, 5*chunkSize+7)
	template := Base{"template", files.write(t)}
	must(a.Upload(ctx, tenant, template.ID, template.Dir))
	files = files.changed(2)
	dir, kernel := files.write(t), filepath.Join(template.Dir, "kernel")
	expect(t, os.Remove(filepath.Join(dir, "kernel")), nil)
	expect(t, os.Link(kernel, filepath.Join(dir, "kernel")), nil)

	// An upload that read the file would store the scribble.
	patch(t, kernel, int64(len(files["kernel"])), map[int64][]byte{0: []byte("scribble")})
	must(a.Upload(ctx, tenant, "child", dir, template))
	expect(t, files.check(t, a, "child"), nil)
	expect(t, os.WriteFile(kernel, files["kernel"], 0o600), nil)

	for _, base := range []Base{template, {"not-stored", template.Dir}} {
		out := t.TempDir()
		expect(t, a.Download(ctx, tenant, "child", out, Base{"template", t.TempDir()}, base), nil)
		for name, want := range map[string]bool{"kernel": true, "memory": false} {
			if got := os.SameFile(must(os.Stat(filepath.Join(out, name))), must(os.Stat(filepath.Join(base.Dir, name)))); got != want {
				t.Errorf("base %s: %s linked = %v", base.ID, name, got)
			}
		}
		expect(t, files.check(t, a, "child", base), nil)
	}
}

func TestLongLineageStaysCompact(t *testing.T) {
	s := newMemoryStore()
	a, files := New(s, nil), content{"memory": make([]byte, 140*chunkSize)}
	for i := range 100 {
		// Each generation rewrites the hot pages, and one that is then left alone.
		copy(files["memory"], noise(uint64(i), 30*chunkSize))
		copy(files["memory"][(30+i)*chunkSize:], noise(uint64(1000+i), chunkSize))
		files.upload(t, a, fmt.Sprint(i), Base{ID: fmt.Sprint(i - 1)})
		expect(t, a.Delete(t.Context(), tenant, fmt.Sprint(i-1)), nil)
		must(a.Collect(t.Context()))
	}
	expect(t, files.check(t, a, "99"), nil)
	if n := len(objects(s)); n > thinAllowed+8 {
		t.Errorf("the last snapshot holds %d objects", n)
	}
}

func TestBadArguments(t *testing.T) {
	ctx, s := t.Context(), folderStore(t)
	a, dir := New(s, nil), sample(1).write(t)
	for _, name := range []string{"", "..", "a/b", "a b", strings.Repeat("a", 201)} {
		_, badID := a.Upload(ctx, tenant, name, dir)
		_, badTenant := a.Has(ctx, name, "id")
		for _, err := range []error{badID, badTenant, a.DeleteOwner(ctx, tenant, name)} {
			if !strings.Contains(fmt.Sprint(err), "cannot name") {
				t.Errorf("%q: %v", name, err)
			}
		}
	}
	if err := a.Download(ctx, tenant, "id", dir); !strings.Contains(fmt.Sprint(err), "not empty") {
		t.Errorf("into a full folder: %v", err)
	}
	expect(t, os.Symlink("state", filepath.Join(dir, "z")), nil)
	if _, err := a.Upload(ctx, tenant, "id", dir); !strings.Contains(fmt.Sprint(err), "regular files") {
		t.Errorf("with a symbolic link: %v", err)
	}
	must(a.Collect(ctx))
	if left := objects(s); left != nil {
		t.Errorf("a failed upload left %q", left)
	}
}

func BenchmarkStore(b *testing.B) {
	const size = 64 << 20
	ctx, dir := b.Context(), content{"memory": noise(1, size)}.write(b)
	for name, keys := range map[string]*keyring.Keyring{"clear": nil, "encrypted": ageKeys(b)} {
		s := newMemoryStore()
		must(New(s, keys).Upload(ctx, tenant, "base", dir))
		out := b.TempDir()
		for step, run := range map[string]func(){
			"first":     func() { must(New(newMemoryStore(), keys).Upload(ctx, tenant, "id", dir)) },
			"unchanged": func() { must(New(s.clone(), keys).Upload(ctx, tenant, "id", dir, Base{ID: "base"})) },
			"download": func() {
				expect(b, New(s, keys).Download(ctx, tenant, "base", out), nil)
				expect(b, os.Remove(filepath.Join(out, "memory")), nil)
			},
		} {
			b.Run(name+"/"+step, func(b *testing.B) {
				b.SetBytes(size)
				for b.Loop() {
					run()
				}
			})
		}
	}
}
