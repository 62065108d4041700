package node

import (
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/secret"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
)

// joinFleet makes all that the node has the fleet's. Each step is safe to repeat, and what
// can be refused comes first.
func (p *parts) joinFleet(ctx context.Context) error {
	s := p.shared
	settings, err := p.secretSettings()
	if err != nil {
		return err
	}
	sandboxes, err := p.storedSandboxes(ctx)
	if err != nil {
		return err
	}
	if err := checkVolumes(ctx, p.db, p.objects, p.path("snapshots")); err != nil {
		return err
	}
	for _, contribute := range []func() ([]string, error){
		func() ([]string, error) { return p.tenants.Contribute(s.accounts) },
		func() ([]string, error) { return secret.Contribute(ctx, settings) },
		func() ([]string, error) { return templates.Contribute(ctx, p.db, p.cache, s.templates) },
	} {
		remarks, err := contribute()
		if err != nil {
			return err
		}
		for _, remark := range remarks {
			p.log.Warn(remark)
		}
	}
	if err := copyUsage(ctx, p.path("store"), p.objects); err != nil {
		return fmt.Errorf("copy the node's usage: %w", err)
	}
	for _, record := range sandboxes {
		if err := p.storeAnew(ctx, record); err != nil {
			return err
		}
	}
	if err := p.db.UnstoreVolumes(); err != nil {
		return err
	}
	if !s.accounts.Saved() || !s.templates.Saved() {
		return errors.New("cannot save the node's copy of what the fleet has; free some space in the data folder")
	}
	p.log.Info("joined the fleet", "fleet", s.key.Own().ID())
	return p.db.WriteCopy(membership, map[string][]byte{keptJoin: []byte("yes")})
}

// storedSandboxes lists those that count on a store, or on objects in the clear, that the
// fleet does not read.
func (p *parts) storedSandboxes(ctx context.Context) (list []*state.Sandbox, err error) {
	records, err := p.db.Sandboxes()
	if err != nil {
		return nil, err
	}
	var stuck []string
	for _, record := range records {
		if !record.Store.Begun || record.Store.Taken {
			continue
		}
		stored, err := p.chunks.Owner(ctx, record.Tenant, record.ID)
		if err == nil {
			// Its next write enters it in the fleet's indexes.
			record.Store.Version++
			if err := p.db.Save([]*state.Sandbox{record}); err != nil {
				return nil, err
			}
			continue
		}
		if errors.Is(err, keyring.ErrKey) {
			stored, err = chunkstore.New(p.objects, nil).Owner(ctx, record.Tenant, record.ID)
		}
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return nil, fmt.Errorf("the sandbox %s: %w", record.ID, err)
		}
		evicted := slices.ContainsFunc(record.Snapshots(), func(s *state.Snapshot) bool {
			_, here := p.cache.LastUsed(s.ID)
			return !here
		})
		if evicted || stored != nil && stored.Node != p.db.NodeID {
			stuck = append(stuck, record.ID)
		}
		list = append(list, record)
	}
	if len(stuck) > 0 {
		return nil, fmt.Errorf("these sandboxes have snapshots that only the node's former store has, or have moved to another node: %s; start the node as it was, and resume them and delete their checkpoints, or delete them", strings.Join(stuck, ", "))
	}
	return list, nil
}

// storeAnew has a sandbox uploaded from its local copies, as if it had never been.
func (p *parts) storeAnew(ctx context.Context, record *state.Sandbox) error {
	if err := p.chunks.DeleteOwner(ctx, record.Tenant, record.ID); err != nil {
		return err
	}
	record.Store = state.StoreStatus{Status: owner.Status{Begun: true, Version: record.Store.Version + 1}, Dropped: record.Store.Dropped}
	for _, s := range record.Snapshots() {
		s.Uploaded, s.Stored = false, false
	}
	return p.db.Save([]*state.Sandbox{record})
}

// copyUsage takes it from the node's own folder, if it has had one. A batch never changes.
func copyUsage(ctx context.Context, folder string, to store.Store) error {
	if _, err := os.Stat(folder); errors.Is(err, os.ErrNotExist) {
		return nil
	}
	from, err := store.Open("file://"+folder, store.S3Options{})
	if err != nil {
		return err
	}
	batches, err := from.List(ctx, "usage/")
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(16)
	for _, batch := range batches {
		group.Go(func() error {
			content, _, err := from.Get(ctx, batch.Key)
			if err != nil {
				return err
			}
			return to.Put(ctx, batch.Key, content)
		})
	}
	return errors.Join(err, group.Wait())
}

// leaveFleet deals with a node that has been in a fleet, and is started without one.
func (p *parts) leaveFleet(kept map[string][]byte) error {
	if kept[keptStore] != nil && p.config.hasPrivateStore() {
		p.cache.Missing = fmt.Errorf("%w: the snapshot is in the store of the fleet that this node has left; start the node in that fleet again", store.ErrAbsent)
	}
	if kept[keptJoin] == nil {
		return nil
	}
	// An appliance must come up whatever its configuration was rolled back to.
	if !p.config.hasPrivateStore() && !p.config.Appliance {
		return errors.New("this node has been in a fleet, whose store it cannot use by itself; give it --gossip again, or leave the fleet for good by starting it without --store")
	}
	p.log.Warn("this node has left its fleet: it keeps the tenants and keys that it last knew, but only the templates that are on its disk. " +
		"Unless it still has the fleet's store and secret, it has no secrets, and only the snapshots that are on its disk")
	stored, err := p.db.StoredBakes()
	for _, bake := range stored {
		err = errors.Join(err, p.db.DeleteStoredBake(*bake))
	}
	// The copies of secrets and CAs are under the fleet's key.
	copies, copiesErr := p.db.SealedCopies()
	for object := range copies {
		err = errors.Join(err, p.db.PutSealedCopy(object, nil))
	}
	if err := errors.Join(err, copiesErr); err != nil {
		return err
	}
	return p.db.WriteCopy(membership, map[string][]byte{keptJoin: nil})
}
