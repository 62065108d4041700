package tenancy

import (
	"context"
	"errors"
	"log/slog"
	"maps"
	"reflect"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/credential"
	"github.com/kilnvm/kiln/node/internal/fleet/kv"
	"github.com/kilnvm/kiln/node/internal/fleet/worklock"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
)

// FleetConfig is what a registry needs to share its tenants and keys with other nodes.
type FleetConfig struct {
	// Records has the records tenant/NAME, key/HASH and, for a node's own keys, key/HASH/NODE.
	Records *kv.Map
	Locks   worklock.Locks
	Log     *slog.Logger
	// Report takes a report to the Tally of the one node that all have chosen.
	Report func(context.Context, Report) (Totals, error)
	// ReportEvery is how often that is done unasked.
	ReportEvery time.Duration
	// Purge removes from the store all that a deleted tenant has there. One node runs it,
	// after the purges that FinishDeletions runs on every node.
	Purge Purge
}

type fleet struct {
	FleetConfig

	reporting keylock.Mutex // held until a report's answer has been acted on
	unheard   atomic.Bool   // the last report got no answer
	wake      chan struct{}

	// templates has the stored bytes of each, by tenant, since a node may hear of one
	// before it hears of its tenant. The registry's mu guards it, and doomedAt.
	templates map[string]map[state.Subject]int64
	doomedAt  map[string]time.Time

	// Keys are in memory, so that a node with a full disk still honours a revocation.
	mu   sync.RWMutex
	keys map[string]map[string]state.Key // by hash, and then by their Node
}

const tenantPrefix, keyPrefix = "tenant/", "key/"

func recordName(key *state.Key) string {
	return strings.TrimSuffix(keyPrefix+key.Hash+"/"+key.Node, "/")
}

// Share makes the fleet's tenants and keys the registry's. It must come before any other
// use but Contribute, and needs no store.
func (r *Registry) Share(config FleetConfig) error {
	f := &fleet{
		FleetConfig: config, wake: make(chan struct{}, 1), keys: map[string]map[string]state.Key{},
		templates: map[string]map[state.Subject]int64{}, doomedAt: map[string]time.Time{},
	}
	keys, err := r.db.Keys()
	if err != nil {
		return err
	}
	var known []string
	for _, key := range keys {
		if !isNodeKey(key) {
			known = append(known, recordName(key))
			continue
		}
		key.Node, key.CreatedBy = r.db.NodeID, "node "+r.db.NodeID
		f.setKey(key.Hash, key.Node, key)
	}
	for name := range r.accounts {
		known = append(known, tenantPrefix+name)
	}
	r.fleet = f
	return f.Records.Follow(r.follow, known...)
}

// isNodeKey reports that a key comes from a node's admin.key or configuration.
func isNodeKey(key *state.Key) bool { return auth.IsAdminKey(key) || auth.IsConfiguredKey(key) }

// follow puts changed records into force. Tenants come first, and so before their keys.
func (r *Registry) follow(changed []string) (err error) {
	for _, record := range slices.Backward(changed) {
		if name, ok := strings.CutPrefix(record, tenantPrefix); ok {
			err = errors.Join(err, r.followTenant(name))
		} else if strings.HasPrefix(record, keyPrefix) {
			err = errors.Join(err, r.followKey(record))
		}
	}
	return err
}

func (r *Registry) followTenant(name string) error {
	next, err := kv.Get[state.Tenant](r.fleet.Records, tenantPrefix+name)
	if err != nil {
		return err
	}
	r.changing.Lock()
	defer r.changing.Unlock()
	had := r.Record(name)
	switch {
	case next == nil && (had.Name == "" || name == state.DefaultTenant):
		return nil
	case had.Name != "" && name != state.DefaultTenant && !isSameTenant(had, next):
		// It was deleted while this node was away. What the node has of it must go
		// before a new tenant of the name is let in.
		next = new(had)
		next.Deleting = true
	}
	r.apply(*next)
	// A tenant that the next start finds in the database alone is taken for deleted.
	if saved, _ := r.db.Tenant(name); r.fleet.Records.Saved() && (saved == nil || !reflect.DeepEqual(saved, next)) {
		r.fleet.logCopy(r.db.PutTenant(*next))
	}
	return nil
}

// isSameTenant tells a tenant from a later one of its name.
func isSameTenant(t state.Tenant, other *state.Tenant) bool {
	return other != nil && other.CreatedAt.Equal(t.CreatedAt)
}

func (r *Registry) followKey(record string) error {
	f := r.fleet
	hash, node, _ := strings.Cut(strings.TrimPrefix(record, keyPrefix), "/")
	key, err := kv.Get[state.Key](f.Records, record)
	if err != nil || node == r.db.NodeID {
		return err
	}
	if left := f.setKey(hash, node, key); left == 0 {
		r.endCalls(hash)
	}
	switch had, err := r.db.Key(hash); {
	case err != nil || node != "" || had != nil && isNodeKey(had):
	case key == nil && had != nil:
		f.logCopy(r.db.DeleteKey(hash))
	case key != nil && (had == nil || !had.Shared):
		f.logCopy(r.db.PutKey(*key))
	}
	return nil
}

// logCopy reports a failure to update the database's own tables. Each start mends them.
func (f *fleet) logCopy(err error) {
	if err != nil {
		f.Log.Error("cannot save a copy of one of the fleet's tenants or keys", "error", err)
	}
}

// setKey removes the record if key is nil, and returns how many the hash has left.
func (f *fleet) setKey(hash, node string, key *state.Key) (left int) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.keys[hash] == nil {
		f.keys[hash] = map[string]state.Key{}
	}
	if delete(f.keys[hash], node); key != nil {
		f.keys[hash][node] = *key
	}
	if left = len(f.keys[hash]); left == 0 {
		delete(f.keys, hash)
	}
	return left
}

// preferredKey prefers a node's record of a key to one that was made through the API.
func preferredKey(records map[string]state.Key) (key *state.Key) {
	for _, record := range records {
		if key == nil || record.Node > key.Node {
			key = &record
		}
	}
	return key
}

// key returns nil if no key has the hash.
func (r *Registry) key(hash string) (*state.Key, error) {
	if r.fleet == nil {
		return r.db.Key(hash)
	}
	r.fleet.mu.RLock()
	defer r.fleet.mu.RUnlock()
	return preferredKey(r.fleet.keys[hash]), nil
}

func (r *Registry) allKeys() (keys []*state.Key, err error) {
	if r.fleet == nil {
		return r.db.Keys()
	}
	r.fleet.mu.RLock()
	defer r.fleet.mu.RUnlock()
	for _, hash := range slices.Sorted(maps.Keys(r.fleet.keys)) {
		keys = append(keys, preferredKey(r.fleet.keys[hash]))
	}
	return keys, nil
}

// catchUpFor looks in the store for a key or a tenant that another node may just have made.
func (r *Registry) catchUpFor(ctx context.Context, secret, as string) {
	if r.fleet == nil || !credential.APIKey.Is(secret) {
		return
	}
	if key, _ := auth.Check(r.key, secret); key == nil {
		r.fleet.Records.CatchUp(ctx)
	} else if key.Operator && as != "" {
		r.Await(ctx, as)
	}
}

// Await looks in the store for a tenant that this node has not heard of.
func (r *Registry) Await(ctx context.Context, tenant string) {
	if r.fleet != nil && r.Record(tenant).Name == "" {
		r.fleet.Records.CatchUp(ctx)
	}
}

func (r *Registry) saveInFleet(plan func() (edit, error)) error {
	return r.fleet.Records.Change(func() (kv.Changes, error) {
		e, err := plan()
		switch {
		case err != nil:
			return nil, err
		case e.tenant == nil:
			return r.keyChanges(e)
		}
		name := tenantPrefix + e.tenant.Name
		// The fleet may be done with a tenant that this node is still deleting.
		if current, err := kv.Get[state.Tenant](r.fleet.Records, name); err != nil || e.tenant.Deleting && !isSameTenant(*e.tenant, current) {
			return nil, err
		}
		e.tenant.Shared = true
		return kv.Changes{name: e.tenant}, nil
	})
}

func (r *Registry) keyChanges(e edit) (kv.Changes, error) {
	changes := kv.Changes{}
	for _, key := range e.revoked {
		changes[recordName(key)] = nil
	}
	if e.newKey != nil {
		if t := r.Record(e.newKey.Tenant); t.Name == "" || t.Deleting {
			return nil, deleting(e.newKey.Tenant)
		}
		e.newKey.Shared, changes[recordName(e.newKey)] = true, e.newKey
	}
	return changes, nil
}

// ShareOwnKeys makes the keys in this node's admin.key and configuration good on all nodes,
// and revokes those that they have replaced.
func (r *Registry) ShareOwnKeys() error {
	own := kv.Changes{}
	r.fleet.mu.RLock()
	for _, records := range r.fleet.keys {
		if key, ok := records[r.db.NodeID]; ok {
			own[recordName(&key)] = key
		}
	}
	r.fleet.mu.RUnlock()
	return r.fleet.setKeysOf(r.db.NodeID, own)
}

// RevokeKeysOf revokes the keys in the admin.key and configuration of a node that is gone.
func (r *Registry) RevokeKeysOf(node string) error { return r.fleet.setKeysOf(node, kv.Changes{}) }

func (f *fleet) setKeysOf(node string, keys kv.Changes) error {
	return f.Records.Change(func() (kv.Changes, error) {
		changes := maps.Clone(keys)
		for _, name := range f.Records.Names(keyPrefix) {
			if keys[name] != nil {
				delete(changes, name)
			} else if strings.HasSuffix(name, "/"+node) {
				changes[name] = nil
			}
		}
		return changes, nil
	})
}
