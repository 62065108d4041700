package node

import (
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/state"
)

// lastStore is the node's record of the store that it last used, with these entries.
const (
	lastStore state.Copy = "store"

	lastID      = "id"
	lastAddress = "address"
)

// privateAddress stands for any store in the node's data folder.
const privateAddress = "private"

var (
	// errMayMove marks a store that is not the node's, and that the operator wants it to use.
	errMayMove = errors.New("restart the node, which then moves to it")
	// errLeftBehind marks a move that would lose snapshots.
	errLeftBehind = errors.New("the node cannot move to this store")
)

// storeHistory tells the node's store from whatever else is at its address.
//
// A node that has used the address before goes by the store's identity alone. One that has
// not, or that last ran a release which gave stores no identity, looks for what its database
// says that it has stored.
type storeHistory struct {
	db     *state.DB
	config Config
	log    *slog.Logger
	url    string
	// address is where the config says that the store is.
	address string
	// inFleet means that the node has joined one, and joining that it is about to.
	inFleet, joining bool
	// fromPrivate means that the node's former store is in its data folder, and this one is not.
	fromPrivate bool

	mu       sync.Mutex // guards the rest
	id, idAt string     // the identity of the last store, and its address
	obstacle error      // what kept the start from moving to this store
}

func readStoreHistory(ctx context.Context, db *state.DB, config Config, log *slog.Logger) (*storeHistory, error) {
	last, err := db.ReadCopy(lastStore)
	if err != nil {
		return nil, err
	}
	fleet, err := db.ReadCopy(membership)
	if err != nil {
		return nil, err
	}
	h := &storeHistory{
		db: db, config: config, log: log, id: string(last[lastID]), idAt: string(last[lastAddress]),
		url: strings.TrimSpace(cmp.Or(config.Store, "file://"+filepath.Join(config.DataDir, "store"))), inFleet: fleet[keptJoin] != nil,
	}
	h.address, h.joining = strings.TrimSpace(h.url+" "+config.S3.Endpoint), config.Cluster.Gossip != "" && !h.inFleet
	if config.hasPrivateStore() {
		h.address = privateAddress
	} else if !h.inFleet {
		h.fromPrivate = h.idAt == privateAddress || h.id == "" && h.usedPrivateStore(ctx)
	}
	return h, nil
}

func (h *storeHistory) privateFolder() string { return filepath.Join(h.config.DataDir, "store") }

func (h *storeHistory) usedPrivateStore(ctx context.Context) bool {
	if _, err := os.Stat(h.privateFolder()); err != nil {
		return false
	}
	private, err := store.Open("file://"+h.privateFolder(), store.S3Options{})
	if err != nil {
		return false
	}
	// The folder stays when a node takes another store, but its secrets then grow stale.
	copies, err := h.db.SealedCopies()
	if err != nil {
		return false
	}
	for key, ours := range copies {
		if theirs, _, _ := private.Get(ctx, key); !bytes.Equal(ours, theirs) {
			return false
		}
	}
	has, err := h.hasOurData(ctx, private)
	return has && err == nil
}

// invitation names the object by which the operator tells this node to use a store.
func (h *storeHistory) invitation() string { return "adopt-" + h.db.NodeID }

// Recognize implements store.History.
func (h *storeHistory) Recognize(ctx context.Context, s store.Store, id string) error {
	h.mu.Lock()
	known, knownHere, obstacle := h.id, h.idAt == h.address, h.obstacle
	h.mu.Unlock()
	switch {
	case id != "" && id == known:
		return nil
	case h.address == privateAddress && (known == "" || h.inFleet && !knownHere):
		return nil // it came with the database, or the node is leaving its fleet
	case knownHere:
	case h.joining:
		return nil // the join hands over what the node has
	default:
		if has, err := h.hasOurData(ctx, s); has || err != nil {
			return err
		}
	}
	place, _, _ := strings.Cut(h.url, "?")
	absent := fmt.Errorf("%w: %s is empty, or is not the store that this node has used", store.ErrAbsent, place)
	_, _, err := s.Get(ctx, h.invitation())
	switch {
	case err != nil && !store.Missing(err):
		return err
	case obstacle != nil:
		return fmt.Errorf("%w; %w", absent, obstacle)
	case err == nil || h.fromPrivate && !knownHere:
		return fmt.Errorf("%w; %w", absent, errMayMove)
	}
	return fmt.Errorf("%w; mount its disk, or correct `store`; to use it as it is, put an empty file named %s in it and restart the node", absent, h.invitation())
}

// Remember implements store.History. It does not fail, since a node must be able to start
// on a full disk.
func (h *storeHistory) Remember(id string) {
	if err := h.remember(id); err != nil {
		h.log.Error("cannot save which store this node uses", "error", err)
	}
}

func (h *storeHistory) remember(id string) error {
	h.mu.Lock()
	defer h.mu.Unlock()
	if h.id == id && h.idAt == h.address {
		return nil
	}
	h.id, h.idAt = id, h.address
	if h.joining {
		return nil // the join may yet be refused, and all stays in the former store
	}
	return h.db.WriteCopy(lastStore, map[string][]byte{lastID: []byte(id), lastAddress: []byte(h.address)})
}

// hasOurData reports that s has most of what the node has stored, or that there is no such
// thing. To have some is not enough: release 1 wrote to a mount point whose disk was away.
func (h *storeHistory) hasOurData(ctx context.Context, s store.Store) (bool, error) {
	if h.inFleet {
		return hasMost(ctx, s, fleetKeyObject)
	}
	records, err := h.db.Sandboxes()
	if err != nil {
		return false, err
	}
	records = slices.DeleteFunc(records, func(r *state.Sandbox) bool { return r.Store.Published == 0 || r.State == state.Deleted })
	if len(records) == 0 {
		copies, err := h.db.SealedCopies()
		if err != nil || len(copies) == 0 {
			return err == nil, err
		}
		return hasMost(ctx, s, slices.Collect(maps.Keys(copies))...)
	}
	stock, err := inventories(ctx, s, records)
	lacking := 0
	for _, record := range records {
		if !stock[record.Tenant].Sandboxes[record.ID] {
			lacking++
		}
	}
	return err == nil && 2*lacking < len(records), err
}

// fleetKeyObject is in every fleet's store.
const fleetKeyObject = "fleet/key"

func hasMost(ctx context.Context, s store.Store, keys ...string) (bool, error) {
	lacking := 0
	for _, key := range keys {
		if _, _, err := s.Get(ctx, key); store.Missing(err) {
			lacking++
		} else if err != nil {
			return false, err
		}
	}
	return 2*lacking < len(keys), nil
}

// inventories returns what s has of each tenant of the records.
func inventories(ctx context.Context, s store.Store, records []*state.Sandbox) (map[string]chunkstore.Inventory, error) {
	stock := map[string]chunkstore.Inventory{}
	for _, record := range records {
		if _, listed := stock[record.Tenant]; listed {
			continue
		}
		found, err := chunkstore.New(s, nil).Inventory(ctx, record.Tenant)
		if err != nil && !store.Missing(err) {
			return nil, err
		}
		stock[record.Tenant] = found
	}
	return stock, nil
}
