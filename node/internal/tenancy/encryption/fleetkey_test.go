package encryption

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/state"
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func newStore(t *testing.T) store.Store {
	return must(store.Open("file://"+t.TempDir(), store.S3Options{}))
}

func newHost(t *testing.T, objects store.Store) FleetKeyConfig {
	db := must(state.Open(filepath.Join(t.TempDir(), "db")))
	t.Cleanup(func() { _ = db.Close() })
	return FleetKeyConfig{DB: db, Store: objects, Log: slog.New(slog.DiscardHandler), Hold: func() error { return nil }}
}

// start is one run of a host's node.
func start(host FleetKeyConfig, secrets string) (*FleetKey, *keyring.Keyring) {
	f, keys := NewFleetKey(host, bytes.Fields([]byte(secrets))), must(keyring.New(nil))
	keys.JoinFleet(f)
	return f, keys
}

func wantSaying(t *testing.T, err error, saying string) {
	t.Helper()
	if !strings.Contains(fmt.Sprint(err), saying) {
		t.Fatalf("got %v, want an error that says %q", err, saying)
	}
}

type downStore struct{ store.Store }

func (downStore) Get(context.Context, string) ([]byte, store.Version, error) {
	return nil, store.Absent, store.ErrUnavailable
}

func TestASecretThatChangesInAnOutageReachesTheStore(t *testing.T) {
	objects := newStore(t)
	host := newHost(t, objects)
	f, keys := start(host, "old")
	id := must(keys.Current(t.Context(), "acme")).ID()
	f.Store = downStore{}
	f.SetSecrets([][]byte{[]byte("new")})
	wantSaying(t, f.AgreeWithStore(t.Context(), nil), "unavailable")

	host.Store = downStore{}
	f, keys = start(host, "new")
	if err := f.LoadCopy(); err != nil || must(keys.Current(t.Context(), "acme")).ID() != id {
		t.Fatalf("the node's own copy gives another key, or %v", err)
	}
	f.Store = objects
	wantSaying(t, f.AgreeWithStore(t.Context(), nil), "<nil>")
	_, keys = start(newHost(t, objects), "new")
	must(keys.Find(t.Context(), "acme", id))
	f, _ = start(newHost(t, objects), "old")
	wantSaying(t, f.AgreeWithStore(t.Context(), nil), "another secret")
}

func TestALoneNodeThatChangesItsStoreStillReadsWhatItHas(t *testing.T) {
	host := newHost(t, newStore(t))
	_, keys := start(host, "own")
	own := must(keys.Current(t.Context(), "acme")).ID()

	host.Store = newStore(t)
	member := host
	member.Member = true
	f, _ := start(member, "own")
	wantSaying(t, f.AgreeWithStore(t.Context(), nil), "has been in a fleet")
	if _, keys = start(host, "own"); must(keys.Current(t.Context(), "acme")).ID() != own {
		t.Error("an empty store got another key than the node's")
	}

	host.Store = newStore(t)
	_, keys = start(newHost(t, host.Store), "theirs")
	theirs := must(keys.Current(t.Context(), "acme")).ID()
	f, _ = start(host, "theirs")
	wantSaying(t, f.AgreeWithStore(t.Context(), nil), "add that secret after the new one")
	for _, secrets := range []string{"theirs own", "theirs"} {
		if _, keys = start(host, secrets); must(keys.Current(t.Context(), "acme")).ID() != theirs {
			t.Errorf("with %q, the node does not write under its store's key", secrets)
		}
		must(keys.Find(t.Context(), "acme", own))
	}
}

func TestClearObjectsAreTakenInOnlyWhenAStoreGetsItsKey(t *testing.T) {
	objects := newStore(t)
	plant := func(sandbox string) {
		wantSaying(t, chunkstore.New(objects, nil).SetOwner(t.Context(), sandbox, &chunkstore.Ownership{Tenant: "acme"}), "<nil>")
	}
	read := func(host FleetKeyConfig, sandbox string) error {
		f, keys := start(host, "secret")
		u := Upkeep{Keys: keys, Chunks: chunkstore.New(objects, keys), Log: host.Log, FleetKey: f, Scratch: t.TempDir()}
		for found := 1; found > 0; {
			found = must(u.encryptOnce(t.Context(), func() {}))
		}
		_, err := u.Chunks.Owner(t.Context(), "acme", sandbox)
		return err
	}
	plant("before")
	first, onTrial := newHost(t, objects), newHost(t, objects)
	onTrial.Hold = func() error { return errors.New("on trial") }
	f, _ := start(onTrial, "secret")
	if wantSaying(t, f.AgreeWithStore(t.Context(), nil), "on trial"); must(keyring.HasFleetKey(t.Context(), objects)) {
		t.Fatal("a node on trial gave the store a key")
	}
	// The first run ends before it has encrypted anything.
	f, _ = start(first, "secret")
	wantSaying(t, errors.Join(f.AgreeWithStore(t.Context(), nil), read(first, "before"), read(newHost(t, objects), "before")), "<nil>")

	plant("after")
	for _, host := range []FleetKeyConfig{first, newHost(t, objects)} {
		wantSaying(t, read(host, "after"), "not encrypted")
	}
	neighbour := newHost(t, objects)
	neighbour.StoredAlone = true
	wantSaying(t, read(neighbour, "after"), "<nil>")
}
