package sandbox

import (
	"cmp"
	"context"
	"errors"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/fair"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/network/ingress"
	"github.com/kilnvm/kiln/node/internal/owner"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
	"github.com/kilnvm/kiln/node/internal/sandbox/clock"
	"github.com/kilnvm/kiln/node/internal/sandbox/expiry"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// A Directory answers questions about sandboxes, from this node's records or else from the
// store's. It takes none.
type Directory struct {
	recorder *recorder
	uploader *uploader
	expiry   expiry.Policy
	clock    *clock.Clock
	// searches keeps those for a link's signer, which anyone can cause, to a part of the CPUs.
	searches *fair.Turns
}

// view is a sandbox as the API shows it under the present settings.
func (d *Directory) view(record *state.Sandbox) api.Sandbox {
	sb := d.recorder.table.get(record.ID)
	if sb != nil {
		record = sb.orFailed(record)
	}
	view, tenant := record.View(), d.recorder.room.tenants.Record(record.Tenant)
	if sb != nil {
		d.recorder.describeSleep(sb, &view)
	}
	view.EffectiveRetentionSeconds = int64(d.expiry.RetentionOf(record, tenant).Seconds())
	view.ExpiresAt = d.expiry.DeadlineOf(record, tenant).At(d.clock.Read())
	if record.Pause != nil {
		view.Durability = d.durability(*record.Pause)
	}
	if unsettled, remaining, cause := d.recorder.launcher.Disks.Progress(record.Disks); unsettled {
		if view.Fetching = (&api.Fetching{RemainingBytes: remaining}); cause != nil {
			view.Fetching.Problem = problem.From(cause, api.CodeInternal).Detail
		}
	}
	return view
}

func (d *Directory) durability(s state.Snapshot) api.Durability {
	if d.uploader.snapshots.PrivateStore {
		return api.DurabilityLocal
	}
	return s.Durability()
}

// lookUp returns a sandbox's record, and whether it is this node's.
func (d *Directory) lookUp(ctx context.Context, tenant, id string) (record *state.Sandbox, here bool, err error) {
	sb, err := d.recorder.table.find(ctx, tenant, id)
	if err == nil {
		return sb.get(), true, nil
	} else if !errors.Is(err, errNotHere) {
		return nil, false, err
	}
	s, err := d.read(ctx, tenant, id)
	return s.Sandbox, false, err
}

// read makes a record from the store say what this node knows of its owner.
func (d *Directory) read(ctx context.Context, tenant, id string) (stored, error) {
	s, err := readStored(ctx, d.recorder.owner, tenant, id)
	if err == nil && d.recorder.owner.IsOrphan(s.owner) {
		s.Sandbox.State, s.Sandbox.ExpiresAt = api.StateUnavailable, time.Time{}
	}
	return s, err
}

// Get describes a sandbox.
func (d *Directory) Get(ctx context.Context, tenant, id string) (api.Sandbox, error) {
	record, _, err := d.lookUp(ctx, tenant, id)
	if err != nil {
		return api.Sandbox{}, err
	}
	return d.view(record), nil
}

// Checkpoints lists a sandbox's checkpoints, oldest first.
func (d *Directory) Checkpoints(ctx context.Context, tenant, id string) ([]api.Checkpoint, error) {
	record, _, err := d.lookUp(ctx, tenant, id)
	if err != nil {
		return nil, err
	}
	list := []api.Checkpoint{}
	for _, c := range record.Checkpoints {
		view := c.View()
		view.Durability = d.durability(c.Snapshot)
		list = append(list, view)
	}
	return list, nil
}

// Console returns what a running sandbox has lately printed on its console, or the
// last lines of a failed one's.
func (d *Directory) Console(ctx context.Context, tenant, id string) (string, error) {
	if sb, err := d.recorder.table.find(ctx, tenant, id); err == nil {
		if _, vm := sb.current(); vm != nil {
			return vm.Slot.Process.Console.String(), nil
		}
	}
	record, _, err := d.lookUp(ctx, tenant, id)
	if err != nil || record.Failure == nil {
		return "", err
	}
	return record.Failure.Console + "\n", nil
}

// CheckEgress asks a sandbox's policy about a destination, or with no id the default one.
func (d *Directory) CheckEgress(ctx context.Context, tenant, id, destination string) (verdict api.EgressVerdict, err error) {
	record := &state.Sandbox{}
	if id != "" {
		if record, _, err = d.lookUp(ctx, tenant, id); err != nil {
			return verdict, err
		}
	}
	return d.recorder.launcher.Access.CheckEgress(ctx, tenant, record.Egress, destination)
}

// A Place is a kind of Whereabouts.
type Place int

// The places.
const (
	Here        Place = iota // this node has it
	Elsewhere                // Node has it, and alone can answer for it
	Stored                   // any node may take it; Node has the local copy
	Unavailable              // Node has it, and is absent
)

// Whereabouts says where a sandbox is.
type Whereabouts struct {
	Place   Place
	Node    string
	Sandbox api.Sandbox
}

// Has reports that this node has a record of a sandbox, which may be stale.
func (d *Directory) Has(id string) bool {
	sb := d.recorder.table.get(id)
	return sb != nil && !sb.get().Store.Taken
}

// EpochOf returns the epoch in which this node had its record of a sandbox, or 0 if it has none.
func (d *Directory) EpochOf(id string) uint64 {
	if sb := d.recorder.table.get(id); sb != nil {
		return sb.get().Store.Moves + 1
	}
	return 0
}

// Locate finds a sandbox, and drops this node's copy if that is stale.
func (d *Directory) Locate(ctx context.Context, tenant, id string) (Whereabouts, error) {
	d.DropIfStale(ctx, tenant, id)
	sb, err := d.recorder.table.find(ctx, tenant, id)
	if err == nil {
		return Whereabouts{Here, d.recorder.db.NodeID, d.view(sb.get())}, nil
	} else if !errors.Is(err, errNotHere) {
		return Whereabouts{}, err
	}
	s, err := d.read(ctx, tenant, id)
	if err != nil {
		return Whereabouts{}, err
	}
	w := Whereabouts{Elsewhere, s.owner.Node, d.view(s.Sandbox)}
	if s.owner.Is(owner.Offered) {
		w.Place = Stored
	} else if s.Sandbox.State == api.StateUnavailable {
		w.Place = Unavailable
	}
	return w, nil
}

// stalePatience is how long DropIfStale waits for the store.
const stalePatience = 3 * time.Second

// DropIfStale forgets this node's copy of a sandbox if another has taken it. It asks the
// store only if one could have. With no answer the copy stays: nothing runs it until there is one.
func (d *Directory) DropIfStale(ctx context.Context, tenant, id string) {
	sb, err := d.recorder.table.find(ctx, tenant, id)
	if _, held := d.recorder.owner.Term(); err == nil && (sb.get().Store.Offered || held && sb.owner.Fence() != nil) {
		ctx, cancel := context.WithTimeout(ctx, stalePatience)
		defer cancel()
		_ = d.recorder.recheck(ctx, sb)
	}
}

// ListAbsent returns a page of a tenant's sandboxes on a node that cannot be asked, as
// the store has them. Each page costs a read of them all.
func (d *Directory) ListAbsent(ctx context.Context, tenant, node string, options api.ListOptions) (*api.SandboxList, error) {
	holdings, err := d.recorder.owner.Holdings(ctx, node, tenant)
	if err != nil {
		return nil, err
	}
	var mu sync.Mutex
	var records []*state.Sandbox
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(4 * recordsAtOnce)
	for _, h := range holdings {
		group.Go(func() error {
			s, err := d.read(ctx, tenant, h.ID)
			if err == nil && s.owner.Node == node && s.owner.Epoch == h.Epoch {
				mu.Lock()
				defer mu.Unlock()
				records = append(records, s.Sandbox)
			}
			return unlessGone(err)
		})
	}
	if err := group.Wait(); err != nil {
		return nil, err
	}
	slices.SortFunc(records, func(a, b *state.Sandbox) int { return cmp.Compare(a.Sequence, b.Sequence) })
	return d.recorder.db.PageOf(records, options), nil
}

// TenantOf returns the tenant of any sandbox that the store knows, for a request that
// comes with no key.
func (d *Directory) TenantOf(ctx context.Context, id string) (string, error) {
	if !ids.Valid(id) {
		return "", notFound(id)
	}
	tenant, err := d.recorder.owner.TenantOf(ctx, id)
	if errors.Is(err, store.ErrNotFound) {
		return "", notFound(id)
	}
	return tenant, err
}

// Signer returns the id of the sandbox whose agent token made a signature, or "". Such
// a link names no sandbox, so each is tried, in the client's turn.
func (d *Directory) Signer(ctx context.Context, client string, signature ingress.Signature) string {
	done, err := d.searches.Wait(ctx, client)
	if err != nil {
		return ""
	}
	defer done()
	isBy := signature.Verifier()
	for _, sb := range d.recorder.table.all() {
		if record := sb.get(); record.State != state.Deleted && isBy(access.AgentToken(record)) {
			return sb.id
		}
	}
	return ""
}

// Authorize returns the tenant of a sandbox whose port is public, or opened by
// proof. Anyone may ask, so it never calls the store, and it refuses a wrong token
// and a wrong id alike.
func (d *Directory) Authorize(id string, port int, proof ingress.Proof) (tenant string, err error) {
	if sb := d.recorder.table.get(id); sb != nil && access.Opens(sb.get(), port, proof) {
		return sb.get().Tenant, nil
	}
	return "", api.Errorf(api.CodeUnauthorized,
		"there is no such sandbox on this node, or the port is private and its token is missing or wrong; `kiln url ID PORT` prints a link with the token, which also goes in the header %s", api.TokenHeader)
}

// Opens is Authorize for a sandbox that may be only in the store.
func (d *Directory) Opens(ctx context.Context, tenant, id string, port int, proof ingress.Proof) bool {
	record, _, err := d.lookUp(ctx, tenant, id)
	return err == nil && access.Opens(record, port, proof)
}
