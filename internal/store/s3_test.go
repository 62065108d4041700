package store

import (
	"context"
	"encoding/pem"
	"errors"
	"io"
	"log"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"
)

func TestWatchdog(t *testing.T) {
	for name, c := range map[string]struct {
		first, perSecond int
		survives         bool
	}{
		"silent":            {0, 0, false},
		"fast, then silent": {100 << 20, 0, false},
		"trickling":         {0, 100, false},
		"slow but moving":   {0, 2 * slowest, true},
	} {
		synctest.Test(t, func(t *testing.T) {
			ctx, stop := watch(context.Background())
			defer stop()
			w := ctx.Value(watchdogKey{}).(*watchdog)
			w.feed(c.first)
			for range 15 {
				if time.Sleep(time.Second); c.perSecond > 0 {
					w.feed(c.perSecond)
				}
			}
			if survived := ctx.Err() == nil; survived != c.survives {
				t.Errorf("%s: survived = %v", name, survived)
			}
		})
	}
}

// SeaweedFS never gives these answers, which Amazon documents.
func TestAmazonAnswersOverTLS(t *testing.T) {
	answers := map[string]struct {
		status int
		want   error
	}{
		"ConditionalRequestConflict": {http.StatusConflict, ErrConflict},
		"NoSuchKey":                  {http.StatusNotFound, ErrConflict},
		"NoSuchBucket":               {http.StatusNotFound, ErrUnavailable},
	}
	server := httptest.NewUnstartedServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		code := filepath.Base(r.URL.Path)
		w.WriteHeader(answers[code].status)
		_, _ = io.WriteString(w, "<Error><Code>"+code+"</Code></Error>")
	}))
	server.Config.ErrorLog = log.New(io.Discard, "", 0)
	server.StartTLS()
	defer server.Close()
	ca := filepath.Join(t.TempDir(), "ca.pem")
	if err := os.WriteFile(ca, pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}), 0o600); err != nil {
		t.Fatal(err)
	}
	put := func(ca, key string) error {
		s, err := Open("s3://bucket", S3Options{Endpoint: server.URL, AccessKey: "a", SecretKey: "s", CAFile: ca})
		if err == nil {
			_, err = s.PutIf(t.Context(), key, []byte("x"), "old")
		}
		return err
	}
	for code, answer := range answers {
		if err := put(ca, code); !errors.Is(err, answer.want) {
			t.Errorf("%s: got %v, want %v", code, err, answer.want)
		}
	}
	if err := put("", "NoSuchKey"); !errors.Is(err, ErrUnavailable) {
		t.Errorf("with an unknown CA: %v", err)
	}
}

func TestAProxysPageDoesNotMeanThatAnObjectIsAbsent(t *testing.T) {
	server := httptest.NewServer(http.NotFoundHandler())
	defer server.Close()
	s, err := Open("s3://bucket", S3Options{Endpoint: server.URL, AccessKey: "a", SecretKey: "s"})
	if err != nil {
		t.Fatal(err)
	}
	_, _, get := s.Get(t.Context(), "key")
	_, getRange := s.GetRange(t.Context(), "key", 0, 1)
	_, putIf := s.PutIf(t.Context(), "key", nil, "old")
	_, list := s.List(t.Context(), "")
	for i, err := range []error{get, getRange, putIf, list, s.Put(t.Context(), "key", nil), s.Delete(t.Context(), "key")} {
		if !errors.Is(err, ErrUnavailable) {
			t.Errorf("call %d: %v", i, err)
		}
	}
}
