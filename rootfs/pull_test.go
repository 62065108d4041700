package rootfs_test

import (
	"bytes"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/rootfs"
	"github.com/kilnvm/kiln/test/testenv"
	ti "github.com/kilnvm/kiln/test/testimage"
)

var small = ti.New(ti.Layer{ti.File("a", "1")})

// intercepted serves small. Requests for its layer go to hook first, which
// reports whether it has answered.
func intercepted(t *testing.T, hook func(http.ResponseWriter, *http.Request, http.Handler) bool) string {
	manifest, err := small.V1(t).Manifest()
	must(t, err)
	var pushed atomic.Bool
	defer pushed.Store(true)
	return small.Push(t, ti.MemoryRegistry(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if !pushed.Load() || !strings.HasSuffix(r.URL.Path, manifest.Layers[0].Digest.Hex) || !hook(w, r, next) {
				next.ServeHTTP(w, r)
			}
		})
	}), "app:v1")
}

func TestLayerCache(t *testing.T) {
	var downloads atomic.Int32
	image := intercepted(t, func(w http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		if _, password, _ := r.BasicAuth(); password != "secret" {
			w.WriteHeader(http.StatusForbidden)
			return true
		}
		if r.Method == http.MethodGet {
			downloads.Add(1)
		}
		return false
	})
	stranger := rootfs.Options{CacheDir: t.TempDir(), Anonymous: true}
	owner := stranger
	owner.Credentials = &rootfs.Credentials{Username: "me", Password: "secret"}
	entries := func() []string {
		names, _ := filepath.Glob(owner.CacheDir + "/*/*")
		return names
	}
	pull := func(want int32) {
		t.Helper()
		downloads.Store(0)
		if build(t, image, owner); downloads.Load() != want {
			t.Errorf("%d downloads, want %d", downloads.Load(), want)
		}
	}

	var group errgroup.Group
	for range 8 {
		group.Go(func() error {
			_, err := rootfs.Build(t.Context(), image, t.TempDir()+"/disk", owner)
			return err
		})
	}
	must(t, group.Wait())
	pull(0)

	refuse(t, image, stranger, rootfs.ErrUnauthorized, "docker login")
	// This registry claims to have the layer, and serves something else.
	liar := intercepted(t, func(w http.ResponseWriter, _ *http.Request, _ http.Handler) bool {
		fmt.Fprint(w, "poison")
		return true
	})
	refuse(t, liar, stranger, rootfs.ErrInvalid, "blob")
	pull(0)

	must(t, os.WriteFile(entries()[0], []byte("damage"), 0o600))
	pull(1)
	owner.Limits.CacheSize = 1
	if pull(0); len(entries()) != 0 {
		t.Errorf("the cache keeps %v beyond its limit", entries())
	}
}

func TestDownloadRetriesAndResumes(t *testing.T) {
	var calls atomic.Int32
	image := intercepted(t, func(w http.ResponseWriter, r *http.Request, next http.Handler) bool {
		whole := httptest.NewRecorder()
		next.ServeHTTP(whole, httptest.NewRequest(http.MethodGet, r.URL.Path, nil))
		switch calls.Add(1) {
		case 1:
			w.WriteHeader(http.StatusServiceUnavailable)
		case 2:
			w.Header().Set("Content-Length", fmt.Sprint(whole.Body.Len()))
			_, _ = w.Write(whole.Body.Bytes()[:20])
		default:
			if got := r.Header.Get("Range"); got != "bytes=20-" {
				t.Errorf("resumed with Range %q", got)
			}
			http.ServeContent(w, r, "", time.Time{}, bytes.NewReader(whole.Body.Bytes()))
		}
		return true
	})
	build(t, image, rootfs.Options{CacheDir: t.TempDir(), Anonymous: true})
}

func TestMirrors(t *testing.T) {
	mirror, _, _ := strings.Cut(intercepted(t, func(_ http.ResponseWriter, r *http.Request, _ http.Handler) bool {
		if r.Header.Get("Authorization") != "" {
			t.Error("a mirror got the registry's credentials")
		}
		return false
	}), "/")
	origin, bare := ti.MemoryRegistry(t, nil), ti.MemoryRegistry(t, nil)
	opts := rootfs.Options{
		CacheDir: t.TempDir(), Anonymous: true, Credentials: &rootfs.Credentials{Username: "me", Password: "secret"},
		Registries: map[string]rootfs.Registry{origin.Host: {Mirrors: []string{bare.Host, "http://" + mirror + "/"}}},
	}
	build(t, origin.Host+"/app:v1", opts)
	build(t, small.Push(t, origin, "unmirrored:v1"), opts)
	refuse(t, origin.Host+"/app:v2", opts, rootfs.ErrNotFound, "mirror "+mirror)
}

func TestRealRegistry(t *testing.T) {
	testenv.Slow(t)
	opts := rootfs.Options{CacheDir: t.TempDir()}
	config := t.TempDir()
	t.Setenv("DOCKER_CONFIG", config)
	must(t, os.WriteFile(config+"/config.json", []byte("{}"), 0o600))
	_, plain := build(t, small.Push(t, ti.StartRegistry(t), "app:v1"), opts)

	r := ti.StartSecureRegistry(t)
	image := small.Push(t, r, "app:v1")
	refuse(t, image, opts, nil, "ca.crt")
	opts.Registries = map[string]rootfs.Registry{r.Host: {CAFile: r.CAFile}}
	refuse(t, image, opts, rootfs.ErrUnauthorized, "docker login")

	t.Setenv("PATH", config+":"+os.Getenv("PATH"))
	helper := fmt.Sprintf("#!/bin/sh\necho '{\"Username\":%q,\"Secret\":%q}'\n", r.Username, r.Password)
	must(t, os.WriteFile(config+"/docker-credential-test", []byte(helper), 0o700))
	must(t, os.WriteFile(config+"/config.json", []byte(`{"credsStore":"test"}`), 0o600))
	build(t, image+"@"+plain.Digest, opts)
	refuse(t, r.Host+"/app:v2", opts, rootfs.ErrNotFound, "not found")

	opts.Anonymous = true
	refuse(t, image, opts, rootfs.ErrUnauthorized, "denied")
	var err error
	opts.Credentials, err = rootfs.LookupCredentials(t.Context(), image)
	must(t, err)
	opts.Registries[r.Host] = rootfs.Registry{Insecure: true}
	build(t, image, opts)
}
