package volume

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"strings"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/state"
)

// records reads and writes volumes in the store, where they have the form of ownership records:
//
//	volume-NAME.ID            the record; NAME is a hash
//	volume-NAME.ID.SANDBOX    says that a sandbox reads it, or has it as a shared one
//
// No key is used twice, so a removal that comes late harms nothing.
type records struct {
	chunks *chunkstore.Store
	node   string
	// keys has the last key that was found for each prefix, which spares a listing.
	keys sync.Map
}

// A phase is that of a record. Only one that is live counts.
type phase string

const (
	pending phase = "pending" // its name may turn out to be taken
	live    phase = "live"
	deleted phase = "deleted"
)

const recordFormat = 1

type content struct {
	Format int          `json:"format"`
	Volume state.Volume `json:"volume"`
}

// A record is a volume's, as it was read.
type record struct {
	state.Volume
	phase  phase
	key    string
	stored *chunkstore.Ownership
}

func (r *record) isLive() bool { return r != nil && r.phase == live }

const keyPrefix = "volume-"

func prefixOf(tenant, name string) string {
	sum := sha256.Sum256([]byte(tenant + "/" + name))
	return fmt.Sprintf("%s%x.", keyPrefix, sum[:16])
}

func keyOf(v state.Volume) string { return prefixOf(v.Tenant, v.Name) + v.ID }

// An entry is what a listing says of a volume.
type entry struct {
	key   string
	users []string
}

// list finds those whose keys start with a prefix, or with none all.
func (rs *records) list(ctx context.Context, tenant, prefix string) (entries []entry, err error) {
	if prefix == "" {
		prefix = keyPrefix
	}
	keys, err := rs.chunks.OwnersUnder(ctx, tenant, prefix)
	for _, key := range keys {
		if strings.Count(key, ".") == 1 {
			entries = append(entries, entry{key: key})
		} else if last := len(entries) - 1; last >= 0 && strings.HasPrefix(key, entries[last].key) {
			entries[last].users = append(entries[last].users, key[len(entries[last].key)+1:])
		}
	}
	return entries, err
}

// read returns nil if there is no record.
func (rs *records) read(ctx context.Context, tenant, key string) (*record, error) {
	stored, err := rs.chunks.Owner(ctx, tenant, key)
	var c content
	switch {
	case errors.Is(err, store.ErrNotFound):
		return nil, nil
	case err != nil:
		return nil, err
	case json.Unmarshal(stored.Record, &c) != nil || c.Format <= recordFormat && keyOf(c.Volume) != key:
		return nil, fmt.Errorf("%w: the record %s", chunkstore.ErrDamaged, key)
	case c.Format > recordFormat:
		return nil, api.Errorf(api.CodeVolumeUnavailable, "node %s stored a volume in a newer format; upgrade this node", stored.Node)
	}
	return &record{c.Volume, phase(stored.State), key, stored}, nil
}

func (rs *records) find(ctx context.Context, tenant, name string) (*record, error) {
	prefix := prefixOf(tenant, name)
	if key, known := rs.keys.Load(prefix); known {
		if r, err := rs.read(ctx, tenant, key.(string)); r.isLive() || err != nil {
			return r, err
		}
		rs.keys.Delete(prefix)
	}
	entries, err := rs.list(ctx, tenant, prefix)
	for _, e := range entries {
		if r, err := rs.read(ctx, tenant, e.key); err != nil {
			return nil, err
		} else if r.isLive() {
			rs.keys.Store(prefix, e.key)
			return r, nil
		}
	}
	if err != nil {
		return nil, err
	}
	return nil, notFound(name)
}

func (rs *records) write(ctx context.Context, r *record) error {
	r.stored.Node, r.stored.State = rs.node, string(r.phase)
	r.stored.Record, _ = json.Marshal(content{recordFormat, r.Volume}) // nothing in it can fail
	return rs.chunks.SetOwner(ctx, r.key, r.stored)
}

func newRecord(v state.Volume, p phase) *record {
	return &record{v, p, keyOf(v), &chunkstore.Ownership{Tenant: v.Tenant}}
}

// errUnchanged is from an edit that has nothing to do.
var errUnchanged = errors.New("unchanged")

// change edits a volume's record until a write succeeds, and returns what it then is.
func (rs *records) change(ctx context.Context, v state.Volume, edit func(*record) error) (r *record, err error) {
	err = store.RetryConflicts(ctx, func() (err error) {
		if r, err = rs.read(ctx, v.Tenant, keyOf(v)); err != nil {
			return err
		} else if !r.isLive() {
			return notFound(v.Name)
		}
		if err := edit(r); errors.Is(err, errUnchanged) {
			return nil
		} else if err != nil {
			return err
		}
		return rs.write(ctx, r)
	})
	return r, err
}

// create writes a record before it looks for others of the name. So of two that race, at least one
// sees the other, and it goes on only once that can no longer become live.
func (rs *records) create(ctx context.Context, v state.Volume) error {
	own := newRecord(v, pending)
	if err := rs.write(ctx, own); err != nil {
		return err
	}
	rivals, err := rs.list(ctx, v.Tenant, prefixOf(v.Tenant, v.Name))
	taken := api.Errorf(api.CodeAlreadyExists, "there is a volume %s already; delete it, or choose another name", v.Name)
	for _, e := range rivals {
		if e.key == own.key || err != nil {
			continue
		}
		err = store.RetryConflicts(ctx, func() error {
			rival, err := rs.read(ctx, v.Tenant, e.key)
			switch {
			case rival == nil || rival.phase == deleted:
				return err
			case rival.phase == live:
				return taken
			}
			rival.phase = deleted
			return rs.write(ctx, rival)
		})
	}
	if own.phase = live; err == nil {
		err = rs.write(ctx, own)
	}
	if errors.Is(err, store.ErrConflict) {
		return api.Errorf(api.CodeAlreadyExists, "another request is making a volume %s at this moment; use that, or try again", v.Name)
	}
	return err
}

func (rs *records) users(ctx context.Context, v state.Volume) ([]string, error) {
	entries, err := rs.list(ctx, v.Tenant, keyOf(v))
	if len(entries) == 0 {
		return nil, err
	}
	return entries[0].users, err
}

func (rs *records) addUser(ctx context.Context, v state.Volume, sandbox string) error {
	err := rs.chunks.SetOwner(ctx, keyOf(v)+"."+sandbox, &chunkstore.Ownership{Tenant: v.Tenant, Node: rs.node, State: string(live)})
	if errors.Is(err, store.ErrConflict) {
		return nil
	}
	return err
}

func (rs *records) removeUser(ctx context.Context, v state.Volume, sandbox string) error {
	return rs.chunks.DeleteOwner(ctx, v.Tenant, keyOf(v)+"."+sandbox)
}
