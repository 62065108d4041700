// Package identity gives each sandbox tokens that say who it is, and trades them for the
// credentials of clouds and of Vault. All of those stay in the node's memory.
//
// A fleet is one OpenID issuer. Its keys are one sealed object in the store, of which each node
// keeps a copy.
package identity

import (
	"bytes"
	"context"
	"errors"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/go-jose/go-jose/v4"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/secret/seal"
	"github.com/kilnvm/kiln/node/internal/state"
)

const (
	object, box = "fleet/issuer", "keys"
	// copies has the node's copy of the object.
	copies state.Copy = "issuer"
	// syncEvery is how long a rotation may go unnoticed by a node that is not told of it.
	syncEvery = 30 * time.Second
)

// Config is what an issuer works with.
type Config struct {
	URL         string
	RotateEvery time.Duration
	DB          *state.DB
	Store       store.Store
	Sealer      *seal.Sealer
	Log         *slog.Logger
	// Rotated, if set, tells the other nodes to Sync.
	Rotated func(context.Context)
}

// An Issuer is safe for concurrent use. A nil one is that of a node that has none.
type Issuer struct {
	Config
	keys atomic.Pointer[keySet]

	changing keylock.Mutex
	kept     []byte // the node's copy; guarded by changing
}

// Open reads the node's copy. Run must follow.
func Open(ctx context.Context, config Config) (*Issuer, error) {
	i := &Issuer{Config: config}
	kept, err := config.DB.ReadCopy(copies)
	if i.kept = kept[object]; i.kept != nil {
		// A copy that cannot be read is as good as none: the store has the original.
		keys, _, _ := i.open(ctx, i.kept)
		i.keys.Store(keys)
	}
	return i, err
}

// Check says that there is no issuer, if that is so.
func (i *Issuer) Check() error {
	if i == nil {
		return api.Errorf(api.CodeInvalidRequest, "this node gives sandboxes no identity; its operator sets issuer under [identity], on every node")
	}
	return nil
}

// Run follows the store, and rotates the keys when that is due, until ctx ends.
func (i *Issuer) Run(ctx context.Context) {
	for wait := time.Duration(0); retry.Sleep(ctx, wait) == nil; wait = syncEvery {
		if err := i.Sync(ctx); err != nil && ctx.Err() == nil {
			i.Log.Warn("cannot refresh the issuer's keys; the node's copy stays in use", "error", err)
		}
	}
}

// Sync takes the store's keys, or gives it some.
func (i *Issuer) Sync(ctx context.Context) error {
	return i.change(ctx, func(keys *keySet) *keySet {
		if now := i.DB.Now(); now.Sub(keys.Since) >= i.RotateEvery {
			return keys.rotated(now)
		}
		return keys
	})
}

// Rotate makes the next key the current one. With revoke, it replaces all.
func (i *Issuer) Rotate(ctx context.Context, revoke bool) error {
	if err := i.Check(); err != nil {
		return err
	}
	var next *keySet
	err := i.change(ctx, func(keys *keySet) *keySet {
		switch {
		case next != nil && keys.Next.KeyID == next.Next.KeyID:
			next = keys // the write met itself, after a lost reply
		case revoke:
			next = newKeySet(i.DB.Now())
		default:
			next = keys.rotated(i.DB.Now())
		}
		return next
	})
	if err == nil && i.Rotated != nil {
		i.Rotated(ctx)
	}
	return err
}

// change stores what edit returns, unless that is what it was given, and puts it into use.
func (i *Issuer) change(ctx context.Context, edit func(*keySet) *keySet) error {
	if err := i.changing.Lock(ctx); err != nil {
		return err
	}
	defer i.changing.Unlock()
	return store.RetryConflicts(ctx, func() error {
		content, version, err := i.Store.Get(ctx, object)
		keys, outdated := i.keys.Load(), true
		switch {
		case err == nil:
			keys, outdated, err = i.open(ctx, content)
		case errors.Is(err, store.ErrNotFound):
			if err = nil; keys == nil {
				keys = newKeySet(i.DB.Now())
			}
		}
		if err != nil {
			return err
		}
		next := edit(keys)
		if next != keys || outdated {
			if content, err = i.seal(ctx, next); err == nil {
				_, err = i.Store.PutIf(ctx, object, content, version)
			}
		}
		if err == nil {
			i.use(next, content)
		}
		return err
	})
}

// use needs no room on the disk.
func (i *Issuer) use(keys *keySet, content []byte) {
	if i.keys.Store(keys); bytes.Equal(content, i.kept) {
		return
	}
	if err := i.DB.WriteCopy(copies, map[string][]byte{object: content}); err != nil {
		i.Log.Error("cannot save a copy of the issuer's keys", "error", err)
		return
	}
	i.kept = content
}

func (i *Issuer) seal(ctx context.Context, keys *keySet) ([]byte, error) {
	b, err := i.Sealer.Seal(ctx, "", object, nil, keys.encode())
	if err != nil {
		return nil, err
	}
	return seal.Encode(map[string]seal.Box{box: b})
}

// open also reports whether the object is under an older key than the node would use now.
func (i *Issuer) open(ctx context.Context, content []byte) (_ *keySet, outdated bool, err error) {
	boxes, err := seal.Decode(object, content)
	if err != nil {
		return nil, false, err
	}
	plain, err := i.Sealer.Open(ctx, "", object, boxes[box])
	if err != nil {
		return nil, false, err
	}
	keys, err := decodeKeySet(plain)
	if err != nil {
		return nil, false, seal.Damaged(object)
	}
	_, outdated, err = i.Sealer.Reseal(ctx, "", object, boxes[box])
	return keys, outdated, err
}

// current asks the store only if the node has no keys yet.
func (i *Issuer) current(ctx context.Context) (*keySet, error) {
	if err := i.Check(); err != nil {
		return nil, err
	}
	if i.keys.Load() == nil {
		if err := i.Sync(ctx); err != nil {
			// Guests and strangers see this error, and the cause may name the store.
			return nil, api.Errorf(api.CodeKeyUnavailable, "the issuer's keys cannot be read; the node's log says why")
		}
	}
	return i.keys.Load(), nil
}

// Discovery is the document at api.DiscoveryPath.
func (i *Issuer) Discovery() map[string]any {
	return map[string]any{
		"issuer": i.URL, "jwks_uri": i.URL + api.KeySetPath,
		"response_types_supported": []string{"id_token"}, "subject_types_supported": []string{"public"},
		"id_token_signing_alg_values_supported": []jose.SignatureAlgorithm{algorithm},
		"claims_supported":                      claimNames,
	}
}

// KeySet is the document at api.KeySetPath.
func (i *Issuer) KeySet(ctx context.Context) (set jose.JSONWebKeySet, err error) {
	keys, err := i.current(ctx)
	if err != nil {
		return set, err
	}
	set.Keys = []jose.JSONWebKey{keys.Current.Public(), keys.Next.Public()}
	for _, old := range keys.retiredAt(i.DB.Now()) {
		set.Keys = append(set.Keys, old.Key)
	}
	return set, nil
}

// Describe is for one tenant.
func (i *Issuer) Describe(ctx context.Context, tenant state.Tenant) (api.Identity, error) {
	view := api.Identity{TenantID: tenant.ID(), Subject: subjectOf(tenant.ID(), "*")}
	if i == nil {
		return view, nil
	}
	keys, err := i.current(ctx)
	if err != nil {
		return view, err
	}
	view.Issuer, view.Keys = i.URL, []api.IssuerKey{
		{ID: keys.Current.KeyID, State: "current", Until: keys.Since.Add(i.RotateEvery)}, {ID: keys.Next.KeyID, State: "next"},
	}
	for _, old := range keys.retiredAt(i.DB.Now()) {
		view.Keys = append(view.Keys, api.IssuerKey{ID: old.Key.KeyID, State: "retired", Until: old.Until})
	}
	return view, nil
}
