package node

import (
	"errors"
	"log/slog"
	"testing"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/snapshots"
)

func TestWhatAFormerFleetHasIsNotCalledDamaged(t *testing.T) {
	log := slog.New(slog.DiscardHandler)
	for want, kept := range map[error]map[string][]byte{snapshot.ErrDamaged: nil, store.ErrUnavailable: {keptStore: []byte("s3://fleet")}} {
		objects, err := store.Open("file://"+t.TempDir(), store.S3Options{})
		cache, openErr := snapshots.New(snapshots.Config{Dir: t.TempDir(), Node: "abcdef", Chunks: chunkstore.New(objects, nil), Log: log})
		if err := errors.Join(err, openErr, (&parts{cache: cache, log: log}).leaveFleet(kept)); err != nil {
			t.Fatal(err)
		}
		_, _, err = cache.Open(t.Context(), snapshots.Want{Tenant: "acme", ID: "evicted", Uploaded: true})
		if !errors.Is(err, want) || errors.Is(err, snapshot.ErrDamaged) == errors.Is(err, store.ErrUnavailable) {
			t.Errorf("got %v, want only %v", err, want)
		}
	}
}
