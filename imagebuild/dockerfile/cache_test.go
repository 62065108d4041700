package dockerfile_test

import (
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/imagebuild/dockerfile"
	img "github.com/kilnvm/kiln/test/testimage"
)

func TestAChangeRerunsOnlyWhatDependsOnIt(t *testing.T) {
	var served atomic.Value
	web := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, _ *http.Request) { _, _ = w.Write([]byte(served.Load().(string))) }))
	defer web.Close()
	registry := img.MemoryRegistry(t, nil)
	push := func(content string) string {
		return img.New(img.Layer{img.File("base", content)}).Push(t, registry, "base:v1")
	}
	text := `FROM scratch AS tools
COPY tool unrelated /
FROM ` + push("") + `
ARG VERSION
RUN --mount=type=secret,id=key --mount=source=bound,target=/bound install
COPY --from=tools /tool /
ADD ` + web.URL + `/file /
COPY src /src
RUN compile
CMD ["serve"]
`
	replace := func(entry img.Entry) func(*bench) {
		return func(b *bench) { b.context = append(b.context, entry) }
	}
	for name, c := range map[string]struct {
		change func(*bench)
		taken  string
		boots  int
	}{
		"nothing":            {func(*bench) {}, "", 0},
		"a time":             {replace(img.File("src/main", "").Time(time.Unix(5, 0))), "", 0},
		"an owner":           {replace(img.File("src/main", "").Owner(5, 5)), "", 0},
		"a file not copied":  {replace(img.File("notes", "")), "", 0},
		"a secret":           {func(b *bench) { b.file.Secrets = map[string][]byte{"key": []byte("new")} }, "", 0},
		"a proxy":            {func(b *bench) { b.file.Args = map[string]string{"https_proxy": "new"} }, "", 0},
		"content":            {replace(img.File("src/main", "new")), "56", 1},
		"a mode":             {replace(img.File("src/main", "").Mode(0o755)), "56", 1},
		"an attribute":       {replace(img.File("src/main", "").Xattr("user.a", "b")), "56", 1},
		"a new file":         {replace(img.Dir("src/new")), "56", 1},
		"a link":             {replace(img.Hardlink("src/other", "src/main")), "56", 1},
		"a download":         {func(*bench) { served.Store("new") }, "456", 1},
		"another stage":      {replace(img.File("unrelated", "new")), "1", 0},
		"what it gives":      {replace(img.File("tool", "new")), "13456", 1},
		"a bound file":       {replace(img.File("bound", "new")), "2", 1}, // and the step gives the same layer again
		"an argument":        {func(b *bench) { b.file.Args = map[string]string{"VERSION": "2"} }, "26", 1},
		"the image at a tag": {func(*bench) { push("new") }, "23456", 1},
		"the tenant":         {func(b *bench) { b.Tenant = "another" }, "123456", 1},
		"no cache":           {func(b *bench) { b.file.NoCache = true }, "123456", 1},
		"a purge":            {func(b *bench) { check(b.t, b.Cache.Purge(b.Tenant)) }, "123456", 1},
	} {
		t.Run(name, func(t *testing.T) {
			served.Store("")
			push("")
			b := newBench(t)
			b.context = img.Layer{img.File("tool", ""), img.File("unrelated", ""), img.File("bound", ""), img.File("src/main", ""), img.File("src/other", "")}
			first := b.build(text)
			c.change(b)
			second := b.build(text)
			equal(t, "the steps taken", b.taken(), c.taken)
			equal(t, "the boots", b.machine.boots, c.boots)
			if c.taken == "" {
				equal(t, "the digest", second.digest, first.digest)
			}
			b.file.NoCache = true
			equal(t, "the files, beside those of a build with no cache", second.files, b.build(text).files)
		})
	}
}

func TestAnUnchangedBuildFetchesNoLayerButMustStillBeLetIn(t *testing.T) {
	var requests atomic.Int64
	var shut atomic.Bool
	base := img.New(img.Layer{img.File("private", "")}).Push(t, img.MemoryRegistry(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.Contains(r.URL.Path, "/blobs/") {
				requests.Add(1)
			}
			if shut.Load() {
				w.WriteHeader(http.StatusForbidden)
				return
			}
			next.ServeHTTP(w, r)
		})
	}), "base:v1")
	b := newBench(t)
	b.build("FROM " + base + "\nRUN true\n")
	requests.Store(0)
	b.Context = nil
	image, err := dockerfile.Build(t.Context(), b.file, b.Options)
	check(t, err)
	image.Close()
	equal(t, "the requests for blobs, of which one is the configuration", requests.Load(), 1)
	shut.Store(true)
	_, err = b.try(b.file.Text)
	wantError(t, err, "Dockerfile:1: ", "denied access")
}

func (b *bench) entries(tenant string) []string {
	entries, err := filepath.Glob(b.cacheDir + "/*/tenant-" + tenant + "/*")
	check(b.t, err)
	return entries
}

func TestTheCacheKeepsWithinItsLimitAndIsFair(t *testing.T) {
	b := newBench(t)
	var err error
	b.Cache, err = dockerfile.OpenCache(b.cacheDir, 450<<10)
	check(t, err)
	// Each build leaves one entry, and four fit.
	build := func(tenant, content string) (cached bool) {
		for _, entry := range b.entries("*") { // a file system's clock may be too coarse to order them
			info, err := os.Stat(entry)
			check(t, err)
			check(t, os.Chtimes(entry, time.Time{}, info.ModTime().Add(-time.Minute)))
		}
		b.Tenant, b.context = tenant, img.Layer{img.File("a", strings.Repeat(content, 100<<10))}
		b.build("FROM scratch\nCOPY a /\n")
		return b.taken() == ""
	}
	build("modest", "1")
	for _, content := range []string{"1", "2", "3", "1", "4", "5"} {
		build("greedy", content)
	}
	equal(t, "the entries", len(b.entries("*")), 4)
	equal(t, "the oldest entry, of the tenant that has least, is kept", build("modest", "1"), true)
	equal(t, "one that was used again is kept", build("greedy", "1"), true)
	equal(t, "one that was not is kept", build("greedy", "2"), false)

	check(t, b.Cache.Purge("greedy"))
	equal(t, "the entries after a purge", len(b.entries("*")), 1)
	b.Cache, err = dockerfile.OpenCache(b.cacheDir, 0)
	check(t, err)
	equal(t, "a build with no room for a cache finds its step", build("modest", "1"), false)
	equal(t, "the entries then", len(b.entries("*")), 0)
}

func TestADamagedEntryIsNeverUsed(t *testing.T) {
	for name, damage := range map[string]func([]byte) []byte{
		"content": func(entry []byte) []byte { return []byte(strings.Replace(string(entry), "sound", "wrong", 1)) },
		"half":    func(entry []byte) []byte { return entry[:len(entry)/2] },
		"all":     func([]byte) []byte { return nil },
	} {
		b := newBench(t)
		want := b.build("FROM scratch\nRUN sound\n")
		entry, err := os.ReadFile(b.entries("one")[0])
		check(t, err)
		check(t, os.WriteFile(b.entries("one")[0], damage(entry), 0o600))
		got, err := b.try(b.file.Text)
		if err != nil {
			wantError(t, err, "damaged", "build again")
			got = b.build(b.file.Text)
		}
		equal(t, "the files after damage to "+name, got.files, want.files)
	}
}
