package download

import (
	"crypto/sha256"
	"fmt"
	"io"
	"net/http"
	"net/http/httptest"
	"strings"
	"sync/atomic"
	"testing"
)

func TestRetriesOnlyWhatMayPass(t *testing.T) {
	const content = "content"
	status := func(code int) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) { w.WriteHeader(code) }
	}
	body := func(text, length string) http.HandlerFunc {
		return func(w http.ResponseWriter, _ *http.Request) {
			w.Header().Set("Content-Length", length)
			_, _ = io.WriteString(w, text)
		}
	}
	for name, c := range map[string]struct {
		first http.HandlerFunc
		want  string
	}{
		"busy":       {first: status(http.StatusServiceUnavailable)},
		"throttled":  {first: status(http.StatusTooManyRequests)},
		"cut short":  {first: body("con", "7")},
		"wrong body": {first: body("other text", "10")},
		"missing":    {status(http.StatusNotFound), "no such file"},
		"forbidden":  {status(http.StatusForbidden), "403"},
		"too large":  {body(strings.Repeat("x", 17), "17"), "larger than"},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			var calls atomic.Int32
			server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
				if calls.Add(1) == 1 {
					c.first(w, r)
					return
				}
				_, _ = io.WriteString(w, content)
			}))
			defer server.Close()
			got, err := Bytes(t.Context(), t.TempDir(), Request{
				URL:    strings.Replace(server.URL, "//", "//me:secret@", 1),
				SHA256: fmt.Sprintf("%X", sha256.Sum256([]byte(content))), MaxSize: 16,
			})
			switch {
			case c.want == "" && (err != nil || string(got) != content):
				t.Errorf("got %q, %v", got, err)
			case c.want != "" && (err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "secret")):
				t.Errorf("error = %v, want %q and no password", err, c.want)
			}
		})
	}
}

func TestRefusesToLeaveHTTPS(t *testing.T) {
	plain := httptest.NewServer(http.HandlerFunc(func(http.ResponseWriter, *http.Request) { t.Error("the redirect was followed") }))
	defer plain.Close()
	secure := httptest.NewTLSServer(http.RedirectHandler(plain.URL, http.StatusFound))
	defer secure.Close()
	client.Transport = secure.Client().Transport
	defer func() { client.Transport = nil }()
	if _, err := Bytes(t.Context(), t.TempDir(), Request{URL: secure.URL}); err == nil || !strings.Contains(err.Error(), "away from HTTPS") {
		t.Fatalf("error = %v", err)
	}
}
