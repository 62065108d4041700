package rootfs_test

import (
	"net/http"
	"strings"
	"sync/atomic"
	"testing"

	v1 "github.com/google/go-containerregistry/pkg/v1"
	"github.com/google/go-containerregistry/pkg/v1/empty"
	"github.com/google/go-containerregistry/pkg/v1/mutate"

	"github.com/kilnvm/kiln/rootfs"
	ti "github.com/kilnvm/kiln/test/testimage"
)

// Docker Hub counts each GET of a manifest as a pull, and no HEAD.
func TestACachedImageCostsNoPull(t *testing.T) {
	var (
		pulls  atomic.Int32
		locked atomic.Bool
		claim  atomic.Value // the digest that the repository "liar" says it has
	)
	registry := ti.MemoryRegistry(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			isManifest := strings.Contains(r.URL.Path, "/manifests/")
			switch _, password, _ := r.BasicAuth(); {
			case strings.HasPrefix(r.URL.Path, "/v2/liar/") && r.Method == http.MethodHead:
				w.Header().Set("Docker-Content-Digest", claim.Load().(string))
				return
			case isManifest && locked.Load() && strings.HasPrefix(r.URL.Path, "/v2/app/") && password != "secret":
				w.WriteHeader(http.StatusForbidden)
				return
			case isManifest && r.Method == http.MethodGet:
				pulls.Add(1)
			}
			next.ServeHTTP(w, r)
		})
	})
	push := func(image v1.Image) string {
		return registry.Push(t, "app:v1", mutate.AppendManifests(empty.Index, mutate.IndexAddendum{Add: image}))
	}
	image := push(small.V1(t))
	stranger := rootfs.Options{CacheDir: t.TempDir(), Anonymous: true}
	owner := stranger
	owner.Credentials = &rootfs.Credentials{Username: "me", Password: "secret"}
	// A Dockerfile's FROM inspects, and then pulls by the digest.
	use := func(want int32) (digest string) {
		t.Helper()
		pulls.Store(0)
		found, pinned, err := rootfs.Inspect(t.Context(), image, owner)
		must(t, err)
		build(t, pinned, owner)
		if build(t, image, owner); pulls.Load() != want {
			t.Errorf("%d manifests were fetched, want %d", pulls.Load(), want)
		}
		return found.Digest
	}
	first := use(2)
	use(0)
	push(ti.New(ti.Layer{ti.File("a", "2")}).V1(t))
	if use(2) == first {
		t.Error("the tag has moved, and still means the cached image")
	}

	locked.Store(true)
	claim.Store(first)
	for _, private := range []string{image, image + "@" + first, registry.Host + "/liar:v1", registry.Host + "/liar@" + first} {
		if _, _, err := rootfs.Inspect(t.Context(), private, stranger); err == nil {
			t.Errorf("a stranger has read %s", private)
		}
	}
	use(0)
}
