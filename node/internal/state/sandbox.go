package state

import (
	"bytes"
	"cmp"
	"crypto/sha256"
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"time"

	"go.etcd.io/bbolt"

	"github.com/google/uuid"
	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/owner"
)

// Deleted is the state of a sandbox that is gone for the API, and whose record
// remains only until the store is rid of it.
const Deleted api.State = "deleted"

// Sandbox is all that is known of a sandbox. The same JSON goes into its ownership
// record in the store, from which another node can take it over. A field that has the name
// of one of api.Sandbox has its meaning, but the two change apart: View joins them.
type Sandbox struct {
	ID         string            `json:"id"`
	Tenant     string            `json:"tenant"`
	Node       string            `json:"node"`
	State      api.State         `json:"state"`
	Template   string            `json:"template"`
	BuildID    string            `json:"build_id"`
	BakeID     string            `json:"bake_id,omitempty"`
	Parent     string            `json:"parent,omitempty"`
	Labels     map[string]string `json:"labels,omitempty"`
	NodeLabels map[string]string `json:"node_labels,omitempty"`
	// The settings are kept as a request gave them. TestStoredFields pins their JSON.
	api.Size
	api.Lifecycle
	api.Access
	Secrets     []api.SecretBinding `json:"secrets,omitempty"`
	Platform    api.Platform        `json:"platform"`
	StartedFrom string              `json:"started_from"`
	CreatedAt   time.Time           `json:"created_at"`
	// RestartedAt is when it last got another VM.
	RestartedAt time.Time `json:"restarted_at,omitzero"`
	// ExpiresAt is the end of a running sandbox's timeout. See Never for any other.
	ExpiresAt time.Time     `json:"expires_at,omitzero"`
	Failure   *api.Failure  `json:"failure,omitempty"`
	Pressure  *api.Pressure `json:"pressure,omitempty"` // replaced, never changed
	Recovered *api.Recovery `json:"recovered,omitempty"`

	// Sequence orders a node's sandboxes. Save assigns it.
	Sequence uint64           `json:"sequence"`
	Identity microvm.Identity `json:"identity"`
	// IngressToken opens the private ports. It is in no view.
	IngressToken string `json:"ingress_token,omitempty"`
	// Names are those for which the guest may have cached a stand-in address.
	// Replaced, never changed.
	Names []string `json:"names,omitempty"`
	// Start and Kernel are the template's.
	Start  string     `json:"start,omitempty"`
	Kernel api.Kernel `json:"kernel"`
	// Hardware is that of its VM, or of its pause.
	Hardware vmm.Hardware `json:"hardware,omitzero"`
	// Resizing means that its guest may not have all of its size.
	Resizing bool `json:"resizing,omitempty"`
	// Mounts are its volumes. A tombstone has them until it has released them.
	Mounts []Mount `json:"mounts,omitempty"`
	// Serves marks the server of its one volume, and Shares adds that this is a shared one.
	Serves bool `json:"serves,omitempty"`
	Shares bool `json:"shares,omitempty"`
	// Request is the keyed create or fork that made the sandbox.
	Request Request `json:"request,omitzero"`

	// Disks names the folder with the disks of a running or failed sandbox, or of a deleted one whose
	// volumes are yet to be saved. Synced says of the last that its guest wrote them out.
	Disks  string `json:"machine,omitempty"`
	Synced bool   `json:"synced,omitempty"`
	// Pause is the snapshot of a paused one.
	Pause       *Snapshot    `json:"pause,omitempty"`
	Checkpoints []Checkpoint `json:"checkpoints,omitempty"`
	// LostOn is the node on which a failed sandbox lost its VM, if it is to recover.
	LostOn string `json:"lost_on,omitempty"`
	// RetainedFrom is when its retention last began anew, other than by a pause or a failure.
	RetainedFrom time.Time `json:"retained_from,omitzero"`

	Store StoreStatus `json:"store,omitzero"`
}

// Never is the ExpiresAt in the record of a paused or failed sandbox, whose real one is
// computed from the settings. A node of release 1 deletes such a sandbox at the date in its
// record, and at once if there is none.
var Never = time.Date(2200, 1, 1, 0, 0, 0, 0, time.UTC)

// Stopped reports that the sandbox is paused or has failed.
func (s *Sandbox) Stopped() bool { return s.State == api.StatePaused || s.State == api.StateFailed }

// PausedWithHost reports that the sandbox is paused only until a node can run it again.
func (s *Sandbox) PausedWithHost() bool { return s.State == api.StatePaused && s.Pause.WithHost }

// RecoveryPoint returns the newest checkpoint that no rollback has undone, or nil.
func (s *Sandbox) RecoveryPoint() *Checkpoint {
	for i, c := range slices.Backward(s.Checkpoints) {
		if !c.Undone {
			return &s.Checkpoints[i]
		}
	}
	return nil
}

// StartedAt is when the sandbox's latest run began.
func (s *Sandbox) StartedAt() time.Time { return cmp.Or(s.RestartedAt, s.CreatedAt) }

// Execution names that run.
func (s *Sandbox) Execution() string { return ExecutionOf(s.ID, s.StartedAt()) }

// ExecutionOf names the run of a sandbox that began at a time.
func ExecutionOf(id string, started time.Time) string {
	return uuid.NewSHA1(uuid.Nil, fmt.Append(nil, id, started.UnixNano())).String()
}

// StoppedAt is when the sandbox was paused or failed. It is zero for any other.
func (s *Sandbox) StoppedAt() time.Time {
	switch {
	case s.Pause != nil:
		return s.Pause.Taken
	case s.Failure != nil:
		return s.Failure.At
	default:
		return time.Time{}
	}
}

// Request holds the hashes of an idempotency key and of the body that came with it.
type Request struct {
	Key  string `json:"key"`
	Body string `json:"body"`
}

// A Snapshot belongs to exactly one record.
type Snapshot struct {
	ID       string       `json:"id"`
	Taken    time.Time    `json:"taken"`
	DiskOnly bool         `json:"disk_only,omitempty"`
	Platform api.Platform `json:"platform"`
	// Bytes is its size, less the files that are its template's.
	Bytes int64 `json:"bytes,omitempty"`
	// Uploaded means that the store has it whole, so the local copy is a cache.
	Uploaded bool `json:"uploaded,omitempty"`
	// Stored means that the ownership record also leads to it.
	Stored bool `json:"stored,omitempty"`
	// WithHost marks a pause that was made because the host stopped, was drained or lacked
	// memory. The node ends it unasked.
	WithHost bool `json:"with_host,omitempty"`
}

// Durability is Stored in the API's words.
func (s Snapshot) Durability() api.Durability {
	if s.Stored {
		return api.DurabilityStored
	}
	return api.DurabilityLocal
}

// A Checkpoint has its snapshot's id.
type Checkpoint struct {
	Snapshot
	Name    string `json:"name,omitempty"`
	Rolling bool   `json:"rolling,omitempty"`
	// Undone means that the sandbox has since been rolled back to an earlier one.
	Undone bool `json:"undone,omitempty"`
}

// View is the checkpoint as the API shows it.
func (c Checkpoint) View() api.Checkpoint {
	return api.Checkpoint{ID: c.ID, Name: c.Name, Rolling: c.Rolling, CreatedAt: c.Taken, DiskOnly: c.DiskOnly, Durability: c.Durability()}
}

// StoreStatus is how far the store has followed a sandbox.
type StoreStatus struct {
	owner.Status
	// Base is an earlier pause, or what was sent ahead of a move. It is kept only for the next
	// upload to build on. ParentBase serves the same end, but is the parent's to delete.
	Base       string `json:"base,omitempty"`
	ParentBase string `json:"parent_base,omitempty"`
	// Dropped lists snapshots that are still to be deleted from the store.
	Dropped []string `json:"dropped,omitempty"`
}

// Snapshots lists the sandbox's own, oldest first. The pointers lead into s.
func (s *Sandbox) Snapshots() []*Snapshot {
	var all []*Snapshot
	for i := range s.Checkpoints {
		all = append(all, &s.Checkpoints[i].Snapshot)
	}
	if s.Pause != nil {
		all = append(all, s.Pause)
	}
	return all
}

// Snapshot returns nil if the sandbox has none with that id.
func (s *Sandbox) Snapshot(id string) *Snapshot {
	for _, snapshot := range s.Snapshots() {
		if snapshot.ID == id {
			return snapshot
		}
	}
	return nil
}

// Clone returns a copy that may be changed, except within its maps.
func (s *Sandbox) Clone() *Sandbox {
	clone := *s
	clone.Checkpoints, clone.Store.Dropped = slices.Clone(s.Checkpoints), slices.Clone(s.Store.Dropped)
	if clone.Mounts = slices.Clone(s.Mounts); s.Pause != nil {
		clone.Pause = new(*s.Pause)
	}
	return &clone
}

// View is the sandbox as the API shows it, less what depends on the node's settings.
func (s *Sandbox) View() api.Sandbox {
	view := api.Sandbox{
		ID: s.ID, Tenant: s.Tenant, Node: s.Node, State: s.State, Template: s.Template, BuildID: s.BuildID, BakeID: s.BakeID, Parent: s.Parent,
		Labels: s.Labels, NodeLabels: s.NodeLabels, Size: s.Size, Lifecycle: s.Lifecycle, Access: s.Access, Secrets: s.Secrets,
		Platform: s.Platform, StartedFrom: s.StartedFrom, CreatedAt: s.CreatedAt, Failure: s.Failure, Recovered: s.Recovered, Pressure: s.Pressure,
	}
	view.Maximum = MaximumOf(s.Size, s.Hardware)
	for _, m := range s.Mounts {
		view.Volumes = append(view.Volumes, m.Mount)
	}
	if s.Proxy != nil {
		view.Proxy = new(*s.Proxy)
		view.Proxy.Password = ""
	}
	// A digest needs no field in the record, and so is the same on whichever node has that.
	settings, _ := json.Marshal(api.CreateRequest{Labels: view.Labels, Size: view.Size, Lifecycle: view.Lifecycle, Access: view.Access})
	view.Revision = fmt.Sprintf("%.12x", sha256.Sum256(settings))
	if s.State == api.StateRunning {
		view.ExpiresAt = s.ExpiresAt
	}
	if s.Pause != nil {
		view.PausedAt, view.DiskOnly, view.Durability = s.Pause.Taken, s.Pause.DiskOnly, s.Pause.Durability()
	}
	if s.LostOn != "" {
		view.State = api.StateUnavailable
	}
	return view
}

// MaximumOf is how far a machine of some size can grow.
func MaximumOf(size api.Size, h vmm.Hardware) api.Maximum {
	return api.Maximum{MaxCPUs: max(h.MaxCPUs, size.CPUs), MaxMemoryBytes: max(h.MaxMemory, size.MemoryBytes)}
}

// Gone reports whether nothing is left of a deleted sandbox, here or in the store.
func (s *Sandbox) Gone() bool { return s.State == Deleted && !s.Store.Begun && len(s.Mounts) == 0 }

// Save writes sandboxes, meters them and appends events, all or nothing. A sandbox
// that is Gone is removed.
func (db *DB) Save(sandboxes []*Sandbox, events ...api.Event) error {
	return db.updateUsage(func(tx *bbolt.Tx) (err error) {
		bucket, webhooks := tx.Bucket(sandboxesBucket), db.posterFor(tx, sandboxes[0].Tenant)
		for _, s := range sandboxes {
			if s.Sequence == 0 {
				if s.Sequence, err = bucket.NextSequence(); err != nil {
					return err
				}
			}
			key := s.Tenant + "/" + sequenceKey(s.Sequence)
			if webhooks.note(s, bucket, key); s.Gone() {
				err = bucket.Delete([]byte(key))
			} else {
				err = put(tx, sandboxesBucket, key, s)
			}
			if err == nil {
				err = db.meter(tx, s.Subject(), s.Level(), countedLabels(s.Labels))
			}
			if err != nil {
				return err
			}
		}
		return db.appendEvents(tx, sandboxes[0].Tenant, events, webhooks)
	})
}

// Sandboxes lists every tenant's sandboxes, deleted ones included.
func (db *DB) Sandboxes() ([]*Sandbox, error) { return all[Sandbox](db, sandboxesBucket) }

// List returns a page of a tenant's sandboxes and the event cursor of the same
// instant. options.Limit must be positive.
func (db *DB) List(tenant string, options api.ListOptions) (*api.SandboxList, error) {
	list := &api.SandboxList{Sandboxes: []api.Sandbox{}}
	prefix := []byte(tenant + "/")
	// A search of a record's text costs a hundredth of decoding it, which matters to
	// whoever wants the few running sandboxes among thousands of paused ones.
	wanted := []byte(`"state":"` + options.State)
	wantedID := []byte(`"id":"` + options.IDPrefix)
	if options.State == api.StateUnavailable {
		wanted = []byte(`"lost_on":`)
	}
	var records []*Sandbox
	err := db.bolt.View(func(tx *bbolt.Tx) error {
		list.Cursor = db.cursor(tx.Bucket(eventsBucket).Sequence())
		cursor := tx.Bucket(sandboxesBucket).Cursor()
		for key, content := cursor.Seek([]byte(tenant + "/" + options.Page)); bytes.HasPrefix(key, prefix); key, content = cursor.Next() {
			if !bytes.Contains(content, wanted) || !bytes.Contains(content, wantedID) {
				continue
			}
			var s Sandbox
			if err := json.Unmarshal(content, &s); err != nil {
				return err
			}
			if !matches(&s, options) {
				continue
			}
			if len(records) == options.Limit {
				list.NextPage = sequenceKey(s.Sequence)
				break
			}
			records = append(records, &s)
		}
		return nil
	})
	// db.View may wait for a lock whose holder waits for the database.
	for _, s := range records {
		list.Sandboxes = append(list.Sandboxes, db.View(s))
	}
	return list, err
}

// PageOf is List for another node's records, which are in the order of their Sequence.
func (db *DB) PageOf(records []*Sandbox, options api.ListOptions) *api.SandboxList {
	list := &api.SandboxList{Sandboxes: []api.Sandbox{}}
	for _, s := range records {
		if sequenceKey(s.Sequence) < options.Page || !matches(s, options) {
			continue
		}
		if len(list.Sandboxes) == options.Limit {
			list.NextPage = sequenceKey(s.Sequence)
			break
		}
		list.Sandboxes = append(list.Sandboxes, db.View(s))
	}
	return list
}

func matches(s *Sandbox, options api.ListOptions) bool {
	for key, want := range options.Labels {
		if value, ok := s.Labels[key]; !ok || value != want {
			return false
		}
	}
	return s.State != Deleted && !s.Serves && strings.HasPrefix(s.ID, options.IDPrefix) &&
		(options.State == "" || s.View().State == options.State) &&
		(options.Template == "" || s.Template == options.Template)
}
