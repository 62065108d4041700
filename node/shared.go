package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"time"

	"github.com/kilnvm/kiln/cluster"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/fleet/kv"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/fleet/worklock"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/node/internal/tenancy/encryption"
)

// docs/fleet.md makes promises of these.
const (
	lookEvery   = 5 * time.Second  // at the store, for changes that no peer has told of
	reportEvery = 2 * time.Second  // of what tenants hold
	lockLapse   = 30 * time.Second // of a dead node's lock on a bake
)

// outagePatience is how long a node that has been in its fleet waits for the store at its start.
const outagePatience = 5 * time.Second

// membership is the node's record of its fleet, with these entries.
const (
	membership = encryption.Membership

	keptStore = "store"  // that of the last fleet that it was in
	keptJoin  = "joined" // all that the node had is the fleet's
)

// shared is what makes a fleet's tenants, keys, secrets and templates this node's.
type shared struct {
	db      *state.DB
	objects store.Store
	cluster *cluster.Cluster
	peers   *rpc.Net
	log     *slog.Logger

	key                 *keyring.FleetKey
	accounts, templates *kv.Map
	locks               worklock.Locks
	tally               tenancy.Tally
	// settled means that the start found the store, and left nothing for later.
	settled bool

	mu      sync.Mutex
	serving []string // as of when changed was taken
	changed <-chan struct{}
}

func (p *parts) openShared(ctx context.Context) error {
	kept, err := p.db.ReadCopy(membership)
	if err != nil {
		return err
	}
	if p.cluster == nil {
		return p.leaveFleet(kept)
	}
	s := &shared{
		db: p.db, objects: p.objects, cluster: p.cluster, peers: p.peers, log: p.log,
		locks: worklock.Locks{Store: p.objects, Node: p.db.NodeID, Lapse: lockLapse}, tally: tenancy.Tally{Every: reportEvery},
	}
	if err := s.openKey(ctx, p.fleetKey, p.config.Store+" "+p.config.S3.Endpoint, kept); err != nil {
		return err
	}
	p.shared = s
	if s.accounts, err = s.openMap(&p.undo, "accounts"); err != nil {
		return err
	}
	if s.templates, err = s.openMap(&p.undo, "templates"); err != nil {
		return err
	}
	if kept[keptJoin] == nil {
		if err := p.joinFleet(ctx); err != nil {
			return fmt.Errorf("join the fleet: %w", err)
		}
	}
	err = p.tenants.Share(tenancy.FleetConfig{
		Records: s.accounts, Locks: s.locks, Log: p.log, Report: s.report, ReportEvery: reportEvery, Purge: p.purgeStore,
	})
	if err != nil {
		return err
	}
	// A node that has been away must not begin by letting in a key that was revoked meanwhile.
	if s.settled {
		s.settled = errors.Join(p.tenants.ShareOwnKeys(), s.templates.Sync(ctx)) == nil
	}
	s.answerPeers(func(ctx context.Context, tenant string) error { return p.secrets.Refresh(ctx, tenant) })
	return nil
}

// openKey takes the fleet's key from the store. A node that has done so before can do with its copy.
func (s *shared) openKey(ctx context.Context, fleetKey *encryption.FleetKey, storeName string, kept map[string][]byte) error {
	asking, known := ctx, string(kept[keptStore]) == storeName && kept[keptJoin] != nil
	if known {
		var cancel context.CancelFunc
		asking, cancel = context.WithTimeout(ctx, outagePatience)
		defer cancel()
	}
	err := fleetKey.AgreeWithStore(asking, func(key *keyring.FleetKey) error {
		if known {
			return nil
		}
		return s.checkSameStore(ctx, key)
	})
	switch s.settled = err == nil; {
	case isOutage(err) && known:
		s.log.Warn("starting from this node's copy of the fleet's tenants, keys and templates", "error", err)
		err = fleetKey.LoadCopy()
	case isOutage(err):
		err = fmt.Errorf("a node needs the store to join a fleet: %w", err)
	case err == nil && !known:
		err = s.db.WriteCopy(membership, map[string][]byte{keptStore: []byte(storeName)})
	}
	if err != nil {
		return err
	}
	keys, err := fleetKey.Keys(ctx)
	if err == nil {
		s.key = keys[0]
	}
	return err
}

func (s *shared) openMap(u *undo.Stack, name string) (*kv.Map, error) {
	j, err := kv.Open(kv.Config{
		Name: name, Store: s.objects, Key: s.key.Own(), DB: s.db, Log: s.log, Every: lookEvery,
		Tell: func(ctx context.Context, notice []byte) { s.tell(ctx, changedCall+name, notice) },
	})
	if err == nil {
		u.Push(j.Close)
	}
	return j, err
}

func (s *shared) forCatalog() *templates.Fleet {
	if s == nil {
		return nil
	}
	return &templates.Fleet{Records: s.templates, Locks: s.locks}
}

// keepShared follows the fleet until the node stops.
func (p *parts) keepShared() {
	s := p.shared
	if s == nil {
		return
	}
	p.runJobs(s.accounts.Run, s.templates.Run, p.tenants.KeepTally, p.settle, func(ctx context.Context) {
		<-ctx.Done()
		s.accounts.Close()
		s.templates.Close()
	})
}

// settle does what a start without the store has left undone.
func (p *parts) settle(ctx context.Context) {
	s := p.shared
	for complained := ""; !s.settled; {
		err := p.tenants.ShareOwnKeys()
		if s.settled = err == nil; err != nil && ctx.Err() == nil && err.Error() != complained {
			complained = err.Error()
			s.log.Warn("cannot give the fleet this node's operator's keys; trying again", "error", err)
		}
		if retry.Sleep(ctx, time.Second) != nil {
			return
		}
	}
}

// forgetNode ends what a node that has been removed from the fleet still had a part in.
func (p *parts) forgetNode(ctx context.Context, id string) error {
	if p.shared == nil {
		return nil
	}
	err := errors.Join(p.tenants.RevokeKeysOf(id), p.catalog.MeterBuildsOf(id))
	for _, tenant := range p.tenants.List() {
		if err == nil {
			err = p.cache.DropPinsOf(ctx, id, tenant.Name)
		}
	}
	return err
}
