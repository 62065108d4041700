// Package encryption keeps what a node has in its store under the right keys. It holds the
// fleet's key, encrypts what was stored before there was one, and keeps data keys wrapped
// by their KMS's latest.
package encryption

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Membership is the node's record of its fleet. This package has these entries in it.
const (
	Membership state.Copy = "membership"

	keptKey    = "key"        // the fleet's, sealed
	formerKey  = "former "    // and an ID: the key of a store that the node had before
	encrypting = "encrypting" // the store may hold objects from before it had a key
)

// checkEvery is how often the store's copy of the key is looked at for a retired secret.
const checkEvery = time.Minute

// FleetKeyConfig is what a FleetKey works with.
type FleetKeyConfig struct {
	DB    *state.DB
	Store store.Store
	Log   *slog.Logger
	// Member means that the node has been in a fleet, and can take no other key. Any other
	// node brings its key to a store that has none, and takes that of one that has.
	Member bool
	// StoredAlone means that the node may have stored in the clear, if it has had no key yet.
	StoredAlone bool
	// Hold returns why the node must not take its first key yet, or nil.
	Hold func() error
}

// A FleetKey is the node's hold on the key that it shares with all nodes of its store,
// whether they gossip or not. It is safe for concurrent use.
type FleetKey struct {
	FleetKeyConfig
	secrets    atomic.Pointer[[][]byte]
	changed    chan struct{}
	keys       atomic.Pointer[[]*keyring.FleetKey] // the store's, and then former ones
	encrypting atomic.Bool

	changing keylock.Mutex // held while the entries in Membership are changed
}

// NewFleetKey makes no network call. The node has no key until AgreeWithStore or LoadCopy
// succeeds.
func NewFleetKey(config FleetKeyConfig, secrets [][]byte) *FleetKey {
	f := &FleetKey{FleetKeyConfig: config, changed: make(chan struct{}, 1)}
	f.secrets.Store(&secrets)
	return f
}

// SetSecrets replaces the secrets that the key is sealed under. Run does the rest.
func (f *FleetKey) SetSecrets(secrets [][]byte) {
	if old := f.secrets.Swap(&secrets); !slices.EqualFunc(*old, secrets, bytes.Equal) {
		select {
		case f.changed <- struct{}{}:
		default:
		}
	}
}

// Keys implements keyring.Fleet. It asks the store only if the node has no key yet.
func (f *FleetKey) Keys(ctx context.Context) ([]*keyring.FleetKey, error) {
	if f.keys.Load() == nil {
		if err := f.AgreeWithStore(ctx, nil); err != nil {
			return nil, err
		}
	}
	return *f.keys.Load(), nil
}

// Encrypting implements keyring.Fleet.
func (f *FleetKey) Encrypting() bool { return f.encrypting.Load() }

func (f *FleetKey) finishEncrypting(ctx context.Context) error {
	if err := f.changing.Lock(ctx); err != nil {
		return err
	}
	defer f.changing.Unlock()
	f.encrypting.Store(false)
	return f.DB.WriteCopy(Membership, map[string][]byte{encrypting: nil})
}

// LoadCopy takes the node's own copy of the key, if it has one.
func (f *FleetKey) LoadCopy() error {
	kept, err := f.DB.ReadCopy(Membership)
	if err != nil || kept[keptKey] == nil {
		return err
	}
	key, err := keyring.OpenFleetKey(kept[keptKey], *f.secrets.Load())
	if err == nil {
		f.use(key, kept)
	}
	return err
}

// AgreeWithStore takes the key from the store, or makes it there. accept, unless nil, may refuse
// the key before the node keeps it.
func (f *FleetKey) AgreeWithStore(ctx context.Context, accept func(*keyring.FleetKey) error) error {
	if err := f.changing.Lock(ctx); err != nil {
		return err
	}
	defer f.changing.Unlock()
	kept, err := f.DB.ReadCopy(Membership)
	if err != nil {
		return err
	}
	secrets, own := *f.secrets.Load(), kept[keptKey]
	if own == nil {
		err = f.noteClearObjects(ctx, kept)
	} else if held := f.keys.Load(); held != nil {
		// Whatever becomes of the store, the node's copies must follow its secrets.
		own = f.saveCopies(*held, secrets, kept)
	}
	if err != nil {
		return err
	}
	key, err := keyring.AgreeOnFleetKey(ctx, f.Store, secrets, own)
	if errors.Is(err, keyring.ErrNoFleetKey) || errors.Is(err, keyring.ErrOtherFleetKey) {
		key, err = f.handleMissingKey(ctx, secrets, kept, err)
	}
	if err == nil && accept != nil {
		err = accept(key)
	}
	if err != nil {
		return err
	}
	if !bytes.Equal(key.Sealed, own) {
		kept[keptKey] = key.Sealed
		f.save(kept)
	}
	f.use(key, kept)
	return nil
}

// noteClearObjects comes before a node's first key, so that no crash can lose the note.
func (f *FleetKey) noteClearObjects(ctx context.Context, kept map[string][]byte) error {
	if err := f.Hold(); err != nil {
		return err
	}
	if has, err := keyring.HasFleetKey(ctx, f.Store); err != nil || has && !f.StoredAlone {
		return err
	}
	kept[encrypting] = []byte("yes")
	return f.DB.WriteCopy(Membership, kept)
}

// handleMissingKey deals with a store that does not have the node's key, for the given cause.
func (f *FleetKey) handleMissingKey(ctx context.Context, secrets [][]byte, kept map[string][]byte, cause error) (*keyring.FleetKey, error) {
	if f.Member {
		return nil, fmt.Errorf("this node has been in a fleet, and %w; name the store that it had, or start it with an empty data folder", cause)
	}
	own, err := keyring.OpenFleetKey(kept[keptKey], secrets)
	if err != nil {
		return nil, errors.New("this node had another store and secret; for this start, add that secret after the new one, so that what the node has stays readable")
	}
	if errors.Is(cause, keyring.ErrNoFleetKey) {
		if err := own.Offer(ctx, f.Store, secrets); err != nil {
			return nil, err
		}
	}
	key, err := keyring.AgreeOnFleetKey(ctx, f.Store, secrets, nil)
	if err == nil && key.Own().ID() != own.Own().ID() {
		kept[formerKey+own.Own().ID()], kept[formerKey+key.Own().ID()] = own.Reseal(secrets).Sealed, nil
	}
	return key, err
}

// saveCopies seals the node's copies under secrets, and returns that of the store's key.
func (f *FleetKey) saveCopies(keys []*keyring.FleetKey, secrets [][]byte, kept map[string][]byte) []byte {
	changed := false
	for i, key := range keys {
		entry := formerKey + key.Own().ID()
		if i == 0 {
			entry = keptKey
		}
		// The entry has the history of secrets, which is later than that of key.
		if current, err := keyring.OpenFleetKey(kept[entry], secrets); err == nil {
			key = current
		}
		if sealed := key.Reseal(secrets).Sealed; !bytes.Equal(sealed, kept[entry]) {
			kept[entry], changed = sealed, true
		}
	}
	if changed {
		f.save(kept)
	}
	return kept[keptKey]
}

// save does not fail, since a node must be able to start on a full disk.
func (f *FleetKey) save(kept map[string][]byte) {
	if err := f.DB.WriteCopy(Membership, kept); err != nil {
		f.Log.Error("cannot save the node's copy of the fleet's key", "error", err)
	}
}

func (f *FleetKey) use(key *keyring.FleetKey, kept map[string][]byte) {
	keys := []*keyring.FleetKey{key}
	for entry, sealed := range kept {
		if !strings.HasPrefix(entry, formerKey) {
			continue
		}
		if former, err := keyring.OpenFleetKey(sealed, *f.secrets.Load()); err == nil {
			keys = append(keys, former)
		}
	}
	f.encrypting.Store(kept[encrypting] != nil)
	f.keys.Store(&keys)
}

// Run keeps the store's copy in step with the secrets, until ctx ends.
func (f *FleetKey) Run(ctx context.Context) {
	for complained := ""; ; {
		wait, err := checkEvery, f.AgreeWithStore(ctx, nil)
		if err != nil {
			if wait = time.Second; ctx.Err() == nil && err.Error() != complained {
				f.Log.Warn("cannot bring the fleet's key in the store up to date; trying again", "error", err)
			}
		}
		complained = fmt.Sprint(err)
		select {
		case <-time.After(wait):
		case <-f.changed:
		case <-ctx.Done():
			return
		}
	}
}
