package rootfs_test

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/kilnvm/kiln/rootfs"
	ti "github.com/kilnvm/kiln/test/testimage"
)

func TestAnArtifactComesBackAsItWentOrNotAtAll(t *testing.T) {
	var (
		altered atomic.Value // the end of the paths whose answers are changed
		uploads atomic.Int32
	)
	altered.Store("nothing")
	registry := ti.MemoryRegistry(t, func(next http.Handler) http.Handler {
		return http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
			if r.Method == http.MethodPatch {
				uploads.Add(1)
			}
			if r.Method != http.MethodGet || !strings.HasSuffix(r.URL.Path, altered.Load().(string)) {
				next.ServeHTTP(w, r)
				return
			}
			answer := httptest.NewRecorder()
			next.ServeHTTP(answer, r)
			_, _ = w.Write(bytes.Replace(answer.Body.Bytes(), []byte("genuine"), []byte("altered"), 1))
		})
	})
	digestOf := func(content []byte) string { return fmt.Sprintf("sha256:%x", sha256.Sum256(content)) }
	content, path := []byte("a genuine layer"), filepath.Join(t.TempDir(), "layer")
	sent := &rootfs.Artifact{
		ConfigType: "application/x-genuine", Config: []byte(`{"genuine": true}`),
		Layers: []rootfs.Blob{{MediaType: "text/plain", Digest: digestOf(content), Size: int64(len(content)), Path: path}},
	}
	options := rootfs.Options{Anonymous: true}
	push := func(place string) error { return sent.Push(t.Context(), registry.Host+place, options) }
	if err := errors.Join(os.WriteFile(path, content, 0o600), push("/thing:v1"), push("/thing:v2")); err != nil || uploads.Load() != 2 {
		t.Fatalf("two pushes made %d uploads: %v", uploads.Load(), err)
	}
	if err := push("/thing@" + digestOf(nil)); !errors.Is(err, rootfs.ErrInvalid) {
		t.Errorf("a push to a digest: %v", err)
	}

	fetch := func() (layer []byte, err error) {
		got, err := rootfs.OpenArtifact(t.Context(), sent.Reference, options)
		if err != nil {
			return nil, err
		}
		defer got.Close()
		if got.Reference != sent.Reference || got.ConfigType != sent.ConfigType || !bytes.Equal(got.Config, sent.Config) || len(got.Layers) != 1 {
			t.Fatalf("got %+v, want %+v", got, sent)
		}
		// A reader that drops the error must not hide it.
		err = got.Read(t.Context(), got.Layers[0], func(r io.Reader) error {
			layer, _ = io.ReadAll(r)
			return nil
		})
		return layer, err
	}
	if layer, err := fetch(); err != nil || !bytes.Equal(layer, content) {
		t.Errorf("the layer is %q: %v", layer, err)
	}
	_, manifest, _ := strings.Cut(sent.Reference, "@")
	for _, digest := range []string{manifest, digestOf(sent.Config), digestOf(content)} {
		altered.Store(digest)
		if _, err := fetch(); !errors.Is(err, rootfs.ErrInvalid) || !strings.Contains(err.Error(), "wrong digest") {
			t.Errorf("with %s altered: %v", digest, err)
		}
	}
}
