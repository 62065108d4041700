package rootfs_test

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/http"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/rootfs"
	ti "github.com/kilnvm/kiln/test/testimage"
)

// The names here resolve nowhere, so whatever succeeds went through Dial.
func TestDialMakesEveryConnectionOfAPull(t *testing.T) {
	registry := ti.MemoryRegistry(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			switch {
			case r.Host == "tokens.invalid":
				fmt.Fprint(w, `{"token": "let-me-in"}`)
			case r.Host != "localhost:1":
				next.ServeHTTP(w, r)
			case r.Header.Get("Authorization") != "Bearer let-me-in":
				w.Header().Set("WWW-Authenticate", `Bearer realm="http://tokens.invalid/token"`)
				w.WriteHeader(http.StatusUnauthorized)
			case strings.Contains(r.URL.Path, "/blobs/"):
				http.Redirect(w, r, "http://blobs.invalid"+r.URL.Path, http.StatusTemporaryRedirect)
			default:
				next.ServeHTTP(w, r)
			}
		})
	})
	small.Push(t, registry, "app:v1")
	closing := func(closed string) rootfs.Options {
		return rootfs.Options{CacheDir: t.TempDir(), Anonymous: true, Dial: func(ctx context.Context, network, address string) (net.Conn, error) {
			if address == closed {
				return nil, fmt.Errorf("%s is closed: %w", address, fs.ErrPermission)
			}
			return new(net.Dialer).DialContext(ctx, network, registry.Host)
		}}
	}
	build(t, "localhost:1/app:v1", closing(""))
	for _, closed := range []string{"localhost:1", "tokens.invalid:80", "blobs.invalid:80"} {
		refuse(t, "localhost:1/app:v1", closing(closed), rootfs.ErrUnauthorized, closed+" is closed")
	}
}

func TestListedRegistriesAndMirrorsAreAdmittedAndNotDialled(t *testing.T) {
	registry := ti.MemoryRegistry(t, nil)
	image := small.Push(t, registry, "app:v1")
	var asked []string
	var verdict error
	opts := rootfs.Options{
		CacheDir: t.TempDir(), Anonymous: true,
		Registries: map[string]rootfs.Registry{registry.Host: {}, "far.invalid": {Mirrors: []string{registry.Host}}},
		Dial:       func(context.Context, string, string) (net.Conn, error) { return nil, fs.ErrPermission },
		Admit: func(address string) error {
			asked = append(asked, address)
			return verdict
		},
	}
	build(t, image, opts)
	build(t, "far.invalid/app:v1", opts)
	if got, want := strings.Join(asked, " "), registry.Host+" far.invalid:443"; got != want {
		t.Errorf("Admit was asked about %q, want %q", got, want)
	}
	if err := new(rootfs.Artifact).Push(t.Context(), image, opts); !errors.Is(err, rootfs.ErrUnauthorized) {
		t.Errorf("a push to a listed registry: %v", err)
	}
	verdict = fmt.Errorf("not today: %w", fs.ErrPermission)
	refuse(t, image, opts, rootfs.ErrUnauthorized, "not today")
	refuse(t, "far.invalid/app:v1", opts, rootfs.ErrUnauthorized, "not today")
}
