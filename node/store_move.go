package node

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/snapshots"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/node/internal/tenancy/encryption"
)

// move makes the configured store the node's. What that lacks is no longer called stored,
// and is uploaded from the node's own copies. It must come before anything else reads the
// sandboxes' records. Each step is safe to repeat, and what can be refused comes first.
func (h *storeHistory) move(ctx context.Context) (err error) {
	defer func() {
		if errors.Is(err, errLeftBehind) {
			h.mu.Lock()
			defer h.mu.Unlock()
			h.obstacle = err
		}
	}()
	to, err := store.Open(h.url, store.S3Options(h.config.S3))
	if err != nil {
		return fmt.Errorf("%w: %w", store.ErrUnfit, err)
	}
	if h.inFleet {
		if has, err := hasMost(ctx, to, fleetKeyObject); err != nil {
			return err
		} else if !has {
			return fmt.Errorf("%w: it has no %s; a fleet moves by copying its whole store", errLeftBehind, fleetKeyObject)
		}
	}
	changed, err := h.unstoredIn(ctx, to)
	if err != nil {
		return err
	}
	if err := checkVolumes(ctx, h.db, to, h.snapshotsFolder()); err != nil {
		return fmt.Errorf("%w: %w", errLeftBehind, err)
	}
	if err := store.Probe(ctx, to); err != nil {
		return err
	}
	if err := h.copySecrets(ctx, to); err != nil {
		return fmt.Errorf("copy the node's secrets: %w", err)
	}
	if h.fromPrivate {
		if err := copyUsage(ctx, h.privateFolder(), to); err != nil {
			return fmt.Errorf("copy the node's usage: %w", err)
		}
	}
	id, err := store.Mark(ctx, to)
	if err != nil {
		return err
	}
	if len(changed) > 0 {
		if err := h.db.Save(changed); err != nil {
			return err
		}
	}
	if err := h.db.UnstoreVolumes(); err != nil {
		return err
	}
	if err := h.remember(id); err != nil {
		return err
	}
	h.log.Info("moved to another store", "sandboxes_to_upload", len(changed))
	return to.Delete(ctx, h.invitation())
}

// unstoredIn returns the records of which a store lacks something, changed to say so.
func (h *storeHistory) unstoredIn(ctx context.Context, to store.Store) (changed []*state.Sandbox, err error) {
	records, err := h.db.Sandboxes()
	if err != nil {
		return nil, err
	}
	records = slices.DeleteFunc(records, func(r *state.Sandbox) bool { return !r.Store.Begun || r.State == state.Deleted })
	stock, err := inventories(ctx, to, records)
	if err != nil {
		return nil, err
	}
	var stuck []string
	for _, record := range records {
		has := stock[record.Tenant]
		whole := has.Sandboxes[record.ID]
		for _, s := range record.Snapshots() {
			if !s.Uploaded || has.Snapshots[s.ID] {
				continue
			}
			s.Uploaded, whole = false, false
			if _, err := os.Stat(filepath.Join(h.snapshotsFolder(), s.ID, snapshot.ManifestFile)); err != nil {
				stuck = append(stuck, record.ID)
			}
		}
		if whole {
			continue
		}
		for _, s := range record.Snapshots() {
			s.Stored = false
		}
		record.Store.Offered, record.Store.Tentative = false, false
		record.Store.Version++
		changed = append(changed, record)
	}
	if len(stuck) > 0 {
		return nil, fmt.Errorf("%w: these sandboxes have snapshots that only its former store has: %s; on that store, resume them and delete their checkpoints, or else delete them, and restart the node",
			errLeftBehind, strings.Join(slices.Compact(stuck), ", "))
	}
	return changed, nil
}

// checkVolumes refuses a store that lacks a volume of which the node has no copy either.
func checkVolumes(ctx context.Context, db *state.DB, to store.Store, snapshots string) error {
	copies, err := db.VolumeCopies()
	var stuck []string
	for _, c := range copies {
		if _, missing := os.Stat(filepath.Join(snapshots, c.Content.ID, snapshot.ManifestFile)); missing == nil || c.Content.ID == "" {
			continue
		}
		if found, err := chunkstore.New(to, nil).Inventory(ctx, c.Tenant); err != nil && !store.Missing(err) {
			return err
		} else if !found.Snapshots[c.Content.ID] {
			stuck = append(stuck, c.Name)
		}
	}
	if len(stuck) > 0 {
		return fmt.Errorf("only the node's former store has these volumes: %s; copy that store, or on it delete them", strings.Join(stuck, ", "))
	}
	return err
}

// fetchEvicted gives the node its own copy of each snapshot that only the store in its
// data folder has, from which another store can then be filled.
func (h *storeHistory) fetchEvicted(ctx context.Context, tenants *tenancy.Registry) error {
	records, err := h.db.Sandboxes()
	if err != nil {
		return err
	}
	private, err := store.Open("file://"+h.privateFolder(), store.S3Options{})
	if err != nil {
		return err
	}
	keys, err := openKeyring(h.config, tenants, &keyring.Home{Store: private, Copies: encryption.Copies{DB: h.db}}, slog.New(slog.DiscardHandler))
	if err != nil {
		return err
	}
	gate, err := openGate(ctx, h.config, "")
	if err != nil {
		return err
	}
	cache, err := snapshots.New(snapshots.Config{Dir: h.snapshotsFolder(), Node: h.db.NodeID, Chunks: chunkstore.New(private, keys), Disk: gate.Disk, PrivateStore: true, Log: h.log})
	if err != nil {
		return err
	}
	defer cache.Close()
	var failures []error
	for _, record := range records {
		for _, s := range record.Snapshots() {
			if cache.IsWhole(s.ID) || !s.Uploaded {
				continue
			}
			_, release, err := cache.Open(ctx, snapshots.Want{Tenant: record.Tenant, ID: s.ID, Memory: true, Uploaded: true, Like: []string{record.BakeID}})
			if err != nil {
				failures = append(failures, err)
				continue
			}
			release()
		}
	}
	return errors.Join(failures...)
}

func (h *storeHistory) snapshotsFolder() string { return filepath.Join(h.config.DataDir, "snapshots") }

// copySecrets writes the node's copies of its tenants' secrets and CAs, sealed as they are.
func (h *storeHistory) copySecrets(ctx context.Context, to store.Store) error {
	copies, err := h.db.SealedCopies()
	if err != nil {
		return err
	}
	for key, content := range copies {
		// What the store has already may be newer.
		if _, err := to.PutIf(ctx, key, content, store.Absent); err != nil && !errors.Is(err, store.ErrConflict) {
			return err
		}
	}
	return nil
}
