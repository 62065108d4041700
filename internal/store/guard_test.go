package store_test

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

// firstSeen takes the first store that it meets for its own.
type firstSeen struct {
	mu sync.Mutex
	id string
}

func (h *firstSeen) Recognize(_ context.Context, _ store.Store, id string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.id != "" && h.id != id {
		return store.ErrAbsent
	}
	return nil
}

func (h *firstSeen) Remember(id string) {
	h.mu.Lock()
	defer h.mu.Unlock()
	h.id = id
}

func guarded(t *testing.T, url string, options store.S3Options) *store.Guard {
	t.Helper()
	g, err := store.OpenGuard(t.Context(), url, options, &firstSeen{})
	expect(t, err, nil)
	return g
}

// wantConditions writes one key at its right version, and then at a stale one.
func wantConditions(t *testing.T, s store.Store) {
	t.Helper()
	first, err := s.PutIf(t.Context(), "k", []byte("1"), store.Absent)
	expect(t, err, nil)
	_, err = s.PutIf(t.Context(), "k", []byte("2"), first)
	expect(t, err, nil)
	_, err = s.PutIf(t.Context(), "k", []byte("3"), first)
	expect(t, err, store.ErrConflict)
}

func TestAFolderWhoseDiskIsAway(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "store")
	g := guarded(t, "file://"+dir, store.S3Options{})
	wantConditions(t, g)
	for name, standIn := range map[string]func() error{
		"nothing":       func() error { return nil },
		"a mount point": func() error { return os.Mkdir(dir, 0o700) },
		"another store": func() error { return guarded(t, "file://"+dir, store.S3Options{}).Put(t.Context(), "k", nil) },
	} {
		expect(t, errors.Join(os.Rename(dir, dir+".away"), standIn()), nil)
		before, _ := filepath.Glob(dir + "/*")
		expectUnavailable(t, g, "absent")
		expect(t, g.Refusal(), store.ErrAbsent)
		if after, _ := filepath.Glob(dir + "/*"); fmt.Sprint(after) != fmt.Sprint(before) {
			t.Errorf("%s had %v, and has %v", name, before, after)
		}
		expect(t, errors.Join(os.RemoveAll(dir), os.Rename(dir+".away", dir)), nil)
		if got, _, err := g.Get(t.Context(), "k"); string(got) != "2" || g.Refusal() != nil {
			t.Errorf("after %s: got %q, %v, and the refusal %v", name, got, err, g.Refusal())
		}
	}
}

func TestConflictsThatDoNotEnd(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		tries, start := 0, time.Now()
		err := store.RetryConflicts(t.Context(), func() error {
			tries++
			return store.ErrConflict
		})
		if !errors.Is(err, store.ErrUnavailable) || errors.Is(err, store.ErrConflict) || tries < 3 || tries > 20 || time.Since(start) == 0 {
			t.Errorf("got %v after %d tries in %v", err, tries, time.Since(start))
		}
	})
}

func TestOtherServers(t *testing.T) {
	url, options := storetest.S3(t)
	imitating := func(t *testing.T, quirk storetest.Quirk) (g *store.Guard, proxy *storetest.Proxy, direct store.Store) {
		t.Parallel()
		proxy, url := storetest.NewProxy(t, options), url+"/"+filepath.Base(t.Name())
		proxy.Imitate(quirk)
		return guarded(t, url, proxy.Options), proxy, open(t, url, options)
	}

	t.Run("bare ETags after an outage", func(t *testing.T) {
		g, proxy, _ := imitating(t, storetest.BareETags())
		proxy.Down()
		expect(t, g.Check(t.Context()), store.ErrUnavailable)
		proxy.Up()
		wantConditions(t, g)
	})

	t.Run("throttling", func(t *testing.T) {
		// The client's own tries end within 1.4 s.
		g, _, _ := imitating(t, storetest.OneWriteEvery(1500*time.Millisecond))
		wantConditions(t, g)
	})

	for fault, quirk := range map[string]storetest.Quirk{
		"ignores If-Match":      storetest.Ignore("If-Match", options),
		"ignores If-None-Match": storetest.Ignore("If-None-Match", options),
		"refuses a write": storetest.Refuse(http.StatusPreconditionFailed, "PreconditionFailed", func(r *http.Request) bool {
			return r.Header.Get("If-Match") != ""
		}),
		"If-Match on writes": func(w http.ResponseWriter, r *http.Request) bool { // when the ETag is bare
			return storetest.BareETags()(w, r) || storetest.Ignore("If-Match", options)(w, r)
		},
	} {
		t.Run(fault, func(t *testing.T) {
			g, _, direct := imitating(t, quirk)
			err := g.Put(t.Context(), "k", nil)
			if !errors.Is(err, store.ErrUnfit) || !errors.Is(err, store.ErrUnavailable) || !strings.Contains(err.Error(), fault) {
				t.Errorf("got %v", err)
			}
			expect(t, g.Refusal(), store.ErrUnfit)
			if left := keys(t, direct, ""); left != nil {
				t.Errorf("the store has %v", left)
			}
		})
	}

	t.Run("a full bucket with no identity", func(t *testing.T) {
		g, proxy, direct := imitating(t, storetest.Refuse(http.StatusForbidden, "QuotaExceeded", func(r *http.Request) bool { return r.Method == http.MethodPut }))
		expect(t, direct.Put(t.Context(), "k", nil), nil)
		_, _, err := g.Get(t.Context(), "k")
		expect(t, errors.Join(err, g.Delete(t.Context(), "k")), nil)
		proxy.Imitate(nil)
		wantConditions(t, g)
	})

	t.Run("a prefix that has gone", func(t *testing.T) {
		g, _, direct := imitating(t, nil)
		expect(t, g.Check(t.Context()), nil)
		identity, _, err := direct.Get(t.Context(), "identity")
		expect(t, err, nil)
		for name, call := range calls(g) {
			if name == "delete" {
				continue // which says nothing of what is there
			}
			expect(t, direct.Delete(t.Context(), "identity"), nil)
			expect(t, call(t.Context()), store.ErrAbsent)
			if left := keys(t, direct, ""); left != nil {
				t.Errorf("%s left %v", name, left)
			}
			expect(t, errors.Join(direct.Put(t.Context(), "identity", identity), g.Check(t.Context())), nil)
		}
		wantConditions(t, g)
	})

	listsVersions := func(r *http.Request) bool { return r.URL.Query().Has("versions") }
	t.Run("no versions to erase", func(t *testing.T) {
		g, proxy, _ := imitating(t, nil)
		for _, quirk := range []storetest.Quirk{
			nil, storetest.Refuse(http.StatusForbidden, "AccessDenied", listsVersions), storetest.Refuse(http.StatusNotImplemented, "NotImplemented", listsVersions),
		} {
			proxy.Imitate(quirk)
			expect(t, store.Erase(t.Context(), g, "a/"), nil)
		}
	})

	t.Run("versions", func(t *testing.T) {
		t.Parallel()
		ctx, proxy := t.Context(), storetest.NewProxy(t, options)
		url, versions := storetest.Versioned(t, options, "versioned")
		g := guarded(t, url, proxy.Options)
		for _, content := range []string{"old", "new"} {
			for _, key := range []string{"a/k", "ab/k", "lease"} {
				expect(t, g.Put(ctx, key, []byte(content)), nil)
			}
		}
		expect(t, g.Delete(ctx, "a/k"), nil)
		for _, denied := range []func(*http.Request) bool{listsVersions, func(r *http.Request) bool { return r.URL.Query().Has("versionId") }} {
			proxy.Imitate(storetest.Refuse(http.StatusForbidden, "AccessDenied", denied))
			if err := store.Erase(ctx, g, "a/"); !strings.Contains(fmt.Sprint(err), "s3:DeleteObjectVersion") {
				t.Errorf("without the right: %v", err)
			}
			expect(t, store.Prune(ctx, g, "lease"), nil)
		}
		proxy.Imitate(nil)
		expect(t, errors.Join(store.Erase(ctx, g, "a/"), store.Prune(ctx, g, "lease")), nil)
		if got := fmt.Sprint(versions("a"), versions("lease")); got != "[ab/k ab/k] [lease]" {
			t.Errorf("the versions left are %s", got)
		}
		if got, _, err := g.Get(ctx, "lease"); string(got) != "new" {
			t.Errorf("after pruning: %q, %v", got, err)
		}
	})
}
