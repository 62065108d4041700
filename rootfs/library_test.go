package rootfs_test

import (
	"bytes"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/google/go-containerregistry/pkg/name"
	"github.com/google/go-containerregistry/pkg/v1/layout"
	"github.com/google/go-containerregistry/pkg/v1/remote"
	"github.com/google/go-containerregistry/pkg/v1/tarball"
	"github.com/google/go-containerregistry/pkg/v1/validate"

	"github.com/kilnvm/kiln/rootfs"
	ti "github.com/kilnvm/kiln/test/testimage"
)

// These tests are the reasons why Kiln makes a pull's requests and reads local images
// itself. Each gives one input to Kiln and to go-containerregistry, and fails when the
// library has caught up.

func stillLacks(t *testing.T, lacks bool, what string) {
	t.Helper()
	if !lacks {
		t.Errorf("go-containerregistry can now %s; see whether it can replace Kiln's own code", what)
	}
}

// overLimit is white space that takes a JSON document past the limit of 8 MiB.
var overLimit = strings.Repeat(" ", 8<<20)

func pullWithRemote(t *testing.T, image string) error {
	ref, err := name.ParseReference(image)
	must(t, err)
	im, err := remote.Image(ref, remote.WithContext(t.Context()), remote.WithRetryBackoff(remote.Backoff{Steps: 4}))
	if err != nil {
		return err
	}
	return validate.Image(im)
}

func anonymous(t *testing.T) rootfs.Options {
	return rootfs.Options{CacheDir: t.TempDir(), Anonymous: true}
}

func TestRemoteCannotResumeALayer(t *testing.T) {
	image := intercepted(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		whole := httptest.NewRecorder()
		next.ServeHTTP(whole, httptest.NewRequest(http.MethodGet, r.URL.Path, nil))
		if r.Header.Get("Range") == "" {
			w.Header().Set("Content-Length", fmt.Sprint(whole.Body.Len()))
			_, _ = w.Write(whole.Body.Bytes()[:20])
		} else {
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(whole.Body.Bytes()))
		}
		return true
	})
	build(t, image, anonymous(t))
	stillLacks(t, pullWithRemote(t, image) != nil, "resume a download")
}

// A private registry often sends its clients to a storage server by that server's address.
func TestRemoteCannotFollowARedirectToAPrivateAddress(t *testing.T) {
	image := intercepted(t, func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		port, named := strings.CutPrefix(r.Host, "localhost:")
		if named {
			http.Redirect(w, r, "http://127.0.0.1:"+port+r.URL.Path, http.StatusTemporaryRedirect)
		}
		return named
	})
	must(t, pullWithRemote(t, image))
	image = strings.Replace(image, "127.0.0.1", "localhost", 1)
	build(t, image, anonymous(t))
	stillLacks(t, pullWithRemote(t, image) != nil, "follow a redirect to a private address")
}

func TestRemoteCannotObeyRetryAfter(t *testing.T) {
	var requests atomic.Int32
	image := intercepted(t, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) bool {
		requests.Add(1)
		w.Header().Set("Retry-After", "3600")
		w.WriteHeader(http.StatusTooManyRequests)
		return true
	})
	if refuse(t, image, anonymous(t), nil, "limiting the rate"); requests.Swap(0) != 1 {
		t.Error("Kiln asked again within the hour")
	}
	stillLacks(t, pullWithRemote(t, image) != nil && requests.Load() > 1, "obey Retry-After")
}

func TestRemoteCannotHoldAManifestToKilnsLimit(t *testing.T) {
	image := ti.MemoryRegistry(t, func(http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if strings.Contains(r.URL.Path, "/manifests/") {
				_, _ = io.WriteString(w, overLimit+"{}")
			}
		})
	}).Host + "/app:v1"
	refuse(t, image, anonymous(t), rootfs.ErrTooLarge, "manifest")
	ref, err := name.ParseReference(image)
	must(t, err)
	_, err = remote.Get(ref)
	stillLacks(t, err == nil, "refuse a large manifest")
}

func TestTarballCannotReadEverySavedImage(t *testing.T) {
	config, err := small.V1(t).RawConfigFile()
	must(t, err)
	save := func(config string, layer ti.Entry) (path string, libraryErr error) {
		path = ti.Layer{
			ti.File("manifest.json", `[{"Config":"config.json","Layers":["b/layer.tar"]}]`), ti.File("config.json", config),
			ti.File("a/layer.tar", string(small.Layers[0].Tar(t))), layer,
		}.Save(t)
		_, err := tarball.ImageFromPath(path, nil)
		return path, err
	}

	path, err := save(overLimit+string(config), ti.Symlink("b/layer.tar", "../a/layer.tar"))
	refuse(t, "docker-archive:"+path, rootfs.Options{}, rootfs.ErrTooLarge, "configuration")
	stillLacks(t, err == nil, "refuse a large configuration")

	path, err = save(string(config), ti.Hardlink("b/layer.tar", "a/layer.tar"))
	build(t, "docker-archive:"+path, rootfs.Options{})
	stillLacks(t, err != nil, "follow a hard link in an archive")
}

func TestLayoutCannotReadEveryLayout(t *testing.T) {
	readWithLayout := func(path string) error {
		index, err := layout.ImageIndexFromPath(path)
		if err != nil {
			return err
		}
		return validate.Index(index)
	}
	archive := small.Archive(t)
	build(t, archive, rootfs.Options{})
	stillLacks(t, readWithLayout(strings.TrimPrefix(archive, "oci-archive:")) != nil, "read a layout in a tar file")

	dir := strings.TrimPrefix(small.Layout(t), "oci:")
	must(t, readWithLayout(dir))
	blobs, _ := filepath.Glob(dir + "/blobs/sha256/*")
	for _, blob := range blobs {
		must(t, os.Rename(blob, blob+".shared"))
		must(t, os.Symlink(blob+".shared", blob))
	}
	build(t, "oci:"+dir, rootfs.Options{})
	stillLacks(t, readWithLayout(dir) != nil, "read blobs that are symbolic links")

	must(t, os.WriteFile(dir+"/index.json", []byte(overLimit+"{}"), 0o644))
	refuse(t, "oci:"+dir, rootfs.Options{}, rootfs.ErrTooLarge, "manifest")
	_, err := layout.ImageIndexFromPath(dir)
	stillLacks(t, err == nil, "refuse a large index")
}
