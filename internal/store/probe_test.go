package store_test

import (
	"context"
	"errors"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/store"
)

// A sloppy store has one fault.
type sloppy struct {
	store.Store
	fault string
}

func (s sloppy) PutIf(ctx context.Context, key string, data []byte, at store.Version) (store.Version, error) {
	version, err := s.Store.PutIf(ctx, key, data, at)
	switch refused := errors.Is(err, store.ErrConflict); {
	case refused && (s.fault == "If-None-Match" && at == store.Absent || s.fault == "If-Match" && at != store.Absent):
		return version, s.Put(ctx, key, data)
	case refused && s.fault == "took effect":
		return version, errors.Join(err, s.Put(ctx, key, data))
	case s.fault == "does not show" && at != store.Absent:
		return version, s.Put(ctx, key, []byte("first"))
	case s.fault == "a lost reply":
		return s.Store.PutIf(ctx, key, data, at)
	}
	return version, err
}

func (s sloppy) List(ctx context.Context, prefix string) ([]store.Object, error) {
	if s.fault == "listing" {
		return nil, nil
	}
	return s.Store.List(ctx, prefix)
}

func TestProbe(t *testing.T) {
	folder := open(t, "file://"+t.TempDir(), store.S3Options{})
	expect(t, store.Probe(t.Context(), folder), nil)
	expect(t, store.Probe(t.Context(), sloppy{folder, "a lost reply"}), nil)
	for _, fault := range []string{"If-None-Match", "If-Match", "took effect", "does not show", "listing"} {
		if err := store.Probe(t.Context(), sloppy{folder, fault}); !errors.Is(err, store.ErrUnfit) || !strings.Contains(err.Error(), fault) {
			t.Errorf("%s: got %v", fault, err)
		}
	}
	if left := keys(t, folder, ""); len(left) > 0 {
		t.Errorf("the probes left %v", left)
	}
}
