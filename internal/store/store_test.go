package store_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

func open(t *testing.T, url string, options store.S3Options) store.Store {
	t.Helper()
	s, err := store.Open(url, options)
	expect(t, err, nil)
	return s
}

func expect(t *testing.T, err, want error) {
	t.Helper()
	if !errors.Is(err, want) {
		t.Fatalf("got error %v, want %v", err, want)
	}
}

func keys(t *testing.T, s store.Store, prefix string) []string {
	t.Helper()
	objects, err := s.List(t.Context(), prefix)
	expect(t, err, nil)
	var keys []string
	for _, object := range objects {
		keys = append(keys, object.Key)
	}
	return keys
}

// conformance is what every store must do. Each case gets an empty store.
var conformance = map[string]func(*testing.T, store.Store){
	"objects": func(t *testing.T, s store.Store) {
		ctx := t.Context()
		_, _, err := s.Get(ctx, "a/b")
		expect(t, err, store.ErrNotFound)
		for _, content := range [][]byte{[]byte("one"), {}, bytes.Repeat([]byte("large"), 2<<20)} {
			expect(t, s.Put(ctx, "a/b", content), nil)
			got, version, err := s.Get(ctx, "a/b")
			if err != nil || version == store.Absent || !bytes.Equal(got, content) {
				t.Fatalf("got %d bytes of %d at version %q: %v", len(got), len(content), version, err)
			}
		}
		for range 2 {
			expect(t, s.Delete(ctx, "a/b"), nil)
		}
		_, err = s.GetRange(ctx, "a/b", 0, 1)
		expect(t, err, store.ErrNotFound)
	},
	"ranges": func(t *testing.T, s store.Store) {
		expect(t, s.Put(t.Context(), "k", []byte("0123456789")), nil)
		for r, want := range map[[2]int64]string{{0, 1}: "0", {2, 3}: "234", {8, 100}: "89", {0, 100}: "0123456789", {10, 1}: "", {50, 5}: ""} {
			if got, err := s.GetRange(t.Context(), "k", r[0], r[1]); err != nil || string(got) != want {
				t.Errorf("range %v: got %q, %v", r, got, err)
			}
		}
	},
	"conditions": func(t *testing.T, s store.Store) {
		ctx := t.Context()
		first, err := s.PutIf(ctx, "k", []byte("1"), store.Absent)
		expect(t, err, nil)
		_, err = s.PutIf(ctx, "k", []byte("x"), store.Absent)
		expect(t, err, store.ErrConflict)
		second, err := s.PutIf(ctx, "k", []byte("2"), first)
		expect(t, err, nil)
		_, err = s.PutIf(ctx, "k", []byte("x"), first)
		expect(t, err, store.ErrConflict)
		if got, version, _ := s.Get(ctx, "k"); string(got) != "2" || version != second {
			t.Fatalf("got %q at %q, want 2 at %q", got, version, second)
		}
		expect(t, s.Delete(ctx, "k"), nil)
		_, err = s.PutIf(ctx, "k", []byte("x"), second)
		expect(t, err, store.ErrConflict)
	},
	"racing writers lose no update": func(t *testing.T, s store.Store) {
		var group errgroup.Group
		for range 3 {
			group.Go(func() error { return increment(t.Context(), s, 2) })
		}
		expect(t, group.Wait(), nil)
		if got, _, _ := s.Get(t.Context(), "counter"); string(got) != "6" {
			t.Fatalf("the counter is %s, not 6", got)
		}
	},
	"listing": func(t *testing.T, s store.Store) {
		all := []string{"a.b", "a/x.1", "a/x.2", "a/y/z", "ab"}
		for _, key := range all {
			expect(t, s.Put(t.Context(), key, []byte(key)), nil)
		}
		for prefix, want := range map[string][]string{"": all, "a": all, "a/": all[1:4], "a/x.": all[1:3], "b/": nil} {
			if got := keys(t, s, prefix); !slices.Equal(got, want) {
				t.Errorf("prefix %q: got %q, want %q", prefix, got, want)
			}
		}
		got, err := s.List(t.Context(), "ab")
		if err != nil || got[0].Size != 2 || time.Since(got[0].Modified).Abs() > time.Hour {
			t.Errorf("got %v, %v", got, err)
		}
	},
	"bad keys": func(t *testing.T, s store.Store) {
		for _, key := range []string{"", "/a", "a/", "a//b", "../a", "a/../b", ".incoming/a", "a b", "a?b"} {
			_, _, err := s.Get(t.Context(), key)
			for _, err := range []error{err, s.Put(t.Context(), key, nil), s.Delete(t.Context(), key)} {
				if err == nil || !strings.Contains(err.Error(), "not a valid key") {
					t.Errorf("key %q: %v", key, err)
				}
			}
		}
	},
	"cancelled": func(t *testing.T, s store.Store) {
		ctx, cancel := context.WithCancel(t.Context())
		cancel()
		for name, call := range calls(s) {
			if err := call(ctx); !errors.Is(err, context.Canceled) || errors.Is(err, store.ErrUnavailable) {
				t.Errorf("%s: %v", name, err)
			}
		}
	},
}

func calls(s store.Store) map[string]func(context.Context) error {
	return map[string]func(context.Context) error{
		"get":    func(ctx context.Context) error { _, _, err := s.Get(ctx, "k"); return err },
		"range":  func(ctx context.Context) error { _, err := s.GetRange(ctx, "k", 0, 1); return err },
		"put":    func(ctx context.Context) error { return s.Put(ctx, "k", make([]byte, 8<<20)) },
		"put if": func(ctx context.Context) error { _, err := s.PutIf(ctx, "k", nil, store.Absent); return err },
		"delete": func(ctx context.Context) error { return s.Delete(ctx, "k") },
		"list":   func(ctx context.Context) error { _, err := s.List(ctx, ""); return err },
	}
}

func expectUnavailable(t *testing.T, s store.Store, saying string) {
	t.Helper()
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Minute)
	defer cancel()
	var group errgroup.Group
	for name, call := range calls(s) {
		group.Go(func() error {
			if err := call(ctx); !errors.Is(err, store.ErrUnavailable) || !strings.Contains(err.Error(), saying) {
				t.Errorf("%s: got %v, want ErrUnavailable saying %q", name, err, saying)
			}
			return nil
		})
	}
	expect(t, group.Wait(), nil)
}

func increment(ctx context.Context, s store.Store, times int) error {
	for times > 0 {
		data, version, err := s.Get(ctx, "counter")
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
		n, _ := strconv.Atoi(string(data))
		if _, err = s.PutIf(ctx, "counter", []byte(strconv.Itoa(n+1)), version); err == nil {
			times--
		} else if !errors.Is(err, store.ErrConflict) {
			return err
		}
	}
	return nil
}

func TestFolder(t *testing.T) {
	for name, test := range conformance {
		t.Run(name, func(t *testing.T) { test(t, open(t, "file://"+t.TempDir(), store.S3Options{})) })
	}
}

func TestTheSimulationsStore(t *testing.T) {
	for name, test := range conformance {
		if name != "bad keys" { // it checks none
			t.Run(name, func(t *testing.T) {
				test(t, storetest.Faulty{Store: &storetest.Memory{}, Decide: func(storetest.Call) storetest.Fate { return storetest.Fate{} }})
			})
		}
	}
}

func TestFolderBetweenProcesses(t *testing.T) {
	const variable = "KILN_TEST_STORE"
	if url := os.Getenv(variable); url != "" {
		expect(t, increment(t.Context(), open(t, url, store.S3Options{}), 25), nil)
		return
	}
	url := "file://" + t.TempDir()
	var group errgroup.Group
	for range 4 {
		cmd := exec.Command(os.Args[0], "-test.run=^"+t.Name()+"$")
		cmd.Env = append(os.Environ(), variable+"="+url)
		group.Go(cmd.Run)
	}
	expect(t, group.Wait(), nil)
	if got, _, _ := open(t, url, store.S3Options{}).Get(t.Context(), "counter"); string(got) != "100" {
		t.Fatalf("the counter is %s, not 100", got)
	}
}

func TestFolderSweepsDeadWriters(t *testing.T) {
	dir := t.TempDir()
	s := open(t, "file://"+dir, store.S3Options{})
	half := filepath.Join(dir, ".incoming", "123")
	expect(t, os.WriteFile(half, []byte("half"), 0o600), nil)
	if got := keys(t, s, ""); got != nil {
		t.Fatalf("listed %q", got)
	}
	expect(t, s.Put(t.Context(), "k", nil), nil)
	_, err := os.Stat(half)
	expect(t, err, os.ErrNotExist)
}

func TestFolderThatVanishedIsNotEmpty(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "a", "store")
	s := open(t, "file://"+dir, store.S3Options{})
	expect(t, os.RemoveAll(dir), nil)
	expectUnavailable(t, s, dir)
}

func TestS3(t *testing.T) {
	url, options := storetest.S3(t)
	for name, test := range conformance {
		t.Run(name, func(t *testing.T) { test(t, open(t, url+"/"+strings.ReplaceAll(name, " ", "-"), options)) })
	}
	t.Run("listing of several pages", func(t *testing.T) {
		s := open(t, url+"/pages", options)
		var group errgroup.Group
		group.SetLimit(8)
		for i := range 1100 {
			group.Go(func() error { return s.Put(t.Context(), fmt.Sprintf("d%d/%d", i%3, i), nil) })
		}
		expect(t, group.Wait(), nil)
		if got := slices.Compact(keys(t, s, "")); len(got) != 1100 {
			t.Fatalf("listed %d of 1100", len(got))
		}
	})
	t.Run("settings from outside", func(t *testing.T) {
		file := filepath.Join(t.TempDir(), "credentials")
		expect(t, os.WriteFile(file, fmt.Appendf(nil, "[kiln]\r\naws_access_key_id = %s\r\naws_secret_access_key = %s\r\n", options.AccessKey, options.SecretKey), 0o600), nil)
		for _, name := range []string{"AWS_ACCESS_KEY_ID", "AWS_ACCESS_KEY", "AWS_SECRET_ACCESS_KEY", "AWS_SECRET_KEY", "AWS_SESSION_TOKEN"} {
			t.Setenv(name, "")
		}
		t.Setenv("AWS_SHARED_CREDENTIALS_FILE", file)
		t.Setenv("AWS_PROFILE", "kiln")
		expect(t, open(t, url+"?region=us-east-1&endpoint="+options.Endpoint, store.S3Options{}).Put(t.Context(), "file", nil), nil)
		t.Setenv("AWS_PROFILE", "absent")
		t.Setenv("AWS_ENDPOINT_URL_S3", options.Endpoint)
		t.Setenv("AWS_ACCESS_KEY_ID", options.AccessKey)
		t.Setenv("AWS_SECRET_ACCESS_KEY", options.SecretKey)
		expect(t, open(t, url, store.S3Options{}).Put(t.Context(), "variables", nil), nil)
	})
	t.Run("wrong credentials", func(t *testing.T) {
		wrong := options
		wrong.SecretKey = "wrong"
		expectUnavailable(t, open(t, url, wrong), "credentials")
	})
	t.Run("down, stalled and back", func(t *testing.T) {
		proxy := storetest.NewProxy(t, options)
		s := open(t, url, proxy.Options)
		if n := proxy.Requests(); n != 0 {
			t.Errorf("Open made %d requests", n)
		}
		proxy.Down()
		expectUnavailable(t, s, "127.0.0.1")
		proxy.Slow(time.Hour)
		expectUnavailable(t, s, "stalled")
		proxy.Slow(200 * time.Millisecond)
		expect(t, s.Put(t.Context(), "k", []byte("slow")), nil)
	})
}

func TestOpenExplainsBadSettings(t *testing.T) {
	const local = "http://127.0.0.1:1"
	for _, c := range []struct {
		url     string
		options store.S3Options
		want    string
	}{
		{"/var/lib/store", store.S3Options{}, "file://DIR"},
		{"file://", store.S3Options{}, "file://DIR"},
		{"s3://", store.S3Options{}, "bucket"},
		{"s3://id:hunter2@bucket", store.S3Options{}, "credentials"},
		{"s3://bucket/../x", store.S3Options{}, "prefix"},
		{"s3://bucket?endpont=x", store.S3Options{}, "endpont"},
		{"s3://bucket", store.S3Options{Endpoint: local + "/path"}, "no path"},
		{"s3://bucket", store.S3Options{Endpoint: local, SecretKey: "hunter2"}, "both"},
		{"s3://bucket", store.S3Options{Endpoint: local, CAFile: os.DevNull}, "PEM"},
	} {
		_, err := store.Open(c.url, c.options)
		if err == nil || !strings.Contains(err.Error(), c.want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%s: got %v, want %q and no secret", c.url, err, c.want)
		}
	}
}
