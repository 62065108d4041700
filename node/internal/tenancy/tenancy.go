// Package tenancy knows who may use the node and how much: tenants, their keys,
// their quotas and their open requests. It knows nothing of VMs.
package tenancy

import (
	"maps"
	"regexp"
	"slices"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A Registry is safe for concurrent use.
type Registry struct {
	db *state.DB
	// doomed wakes FinishDeletions.
	doomed chan struct{}

	// changing orders the changes of tenants and keys. Each is saved first and then
	// applied under mu, so that requests never wait for the disk.
	changing sync.Mutex

	mu       sync.Mutex
	accounts map[string]*account

	fleet *fleet // nil outside a fleet
}

// An account is a tenant and what it holds. Only its record outlives the process:
// at each start, the node's parts count the rest anew.
type account struct {
	record state.Tenant
	used   api.Holdings
	stored map[state.Subject]int64 // adds up to used.StoredBytes
	rate   bucket
	calls  map[*Call]bool
	delay  string
	// elsewhere is what the tenant holds on a fleet's other nodes. It leaves out templates,
	// which every node counts in used, and which take up templates of that.
	elsewhere api.Holdings
	templates int64
}

func newAccount(record state.Tenant) *account {
	return &account{record: record, stored: map[state.Subject]int64{}, calls: map[*Call]bool{}}
}

func (a *account) view() api.Tenant {
	t := a.record
	return api.Tenant{
		Name: t.Name, State: t.State(), Quota: t.Quota, Used: plus(a.used, a.elsewhere), CreatedAt: t.CreatedAt, Delay: a.delay,
		RetentionSeconds: t.RetentionSeconds, SleepAfterSeconds: t.SleepAfterSeconds,
	}
}

// Open reads the tenants in db.
func Open(db *state.DB) (*Registry, error) {
	records, err := db.Tenants()
	if err != nil {
		return nil, err
	}
	r := &Registry{db: db, doomed: make(chan struct{}, 1), accounts: map[string]*account{}}
	for _, record := range records {
		r.accounts[record.Name] = newAccount(*record)
	}
	return r, nil
}

var namePattern = regexp.MustCompile(`^[a-z0-9][a-z0-9_-]{0,62}$`)

// CheckName refuses what cannot name a tenant.
func CheckName(name string) error {
	if !namePattern.MatchString(name) {
		return api.Errorf(api.CodeInvalidRequest, "%.80q cannot name a tenant; use up to 63 of a-z, 0-9, - and _, starting with a letter or digit", name)
	}
	return nil
}

// NotFound is the answer for a tenant that is absent, or that the caller may not see.
func NotFound(name string) error {
	return api.Errorf(api.CodeTenantNotFound, "there is no tenant %.80q; `kiln tenant ls` lists them", name)
}

func suspended(name string) error {
	return api.Errorf(api.CodeTenantSuspended, "the tenant %s is suspended; the node's operator can reinstate it", name)
}

func deleting(name string) error {
	return api.Errorf(api.CodeTenantNotFound, "the tenant %s is being deleted", name)
}

// Record returns a tenant's record, or the zero one.
func (r *Registry) Record(name string) state.Tenant {
	r.mu.Lock()
	defer r.mu.Unlock()
	if a := r.accounts[name]; a != nil {
		return a.record
	}
	return state.Tenant{}
}

// Get describes a tenant.
func (r *Registry) Get(name string) (api.Tenant, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if a := r.accounts[name]; a != nil {
		return a.view(), nil
	}
	return api.Tenant{}, NotFound(name)
}

// List describes every tenant, by name.
func (r *Registry) List() (list []api.Tenant) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, name := range slices.Sorted(maps.Keys(r.accounts)) {
		list = append(list, r.accounts[name].view())
	}
	return list
}

// Create makes a tenant.
func (r *Registry) Create(request api.CreateTenantRequest) (api.Tenant, error) {
	if err := CheckName(request.Name); err != nil {
		return api.Tenant{}, err
	}
	record := state.Tenant{Name: request.Name, Quota: request.Quota, RetentionSeconds: request.RetentionSeconds, SleepAfterSeconds: request.SleepAfterSeconds, CreatedAt: r.db.Now().UTC()}
	err := r.save(func() (edit, error) {
		if other := r.Record(request.Name); other.Name != "" {
			return edit{}, api.Errorf(api.CodeAlreadyExists, "there is already a tenant %s, which is %s; choose another name", other.Name, other.State())
		}
		return edit{tenant: &record}, nil
	})
	if err != nil {
		return api.Tenant{}, err
	}
	return newAccount(record).view(), nil
}

// Update suspends or reinstates a tenant, or replaces its quota or its defaults.
func (r *Registry) Update(name string, request api.UpdateTenantRequest) (api.Tenant, error) {
	return r.change(name, func(t *state.Tenant) error {
		if t.Deleting {
			return deleting(name)
		}
		if request.Quota != nil {
			t.Quota = *request.Quota
		}
		if request.RetentionSeconds != nil {
			t.RetentionSeconds = *request.RetentionSeconds
		}
		if request.SleepAfterSeconds != nil {
			t.SleepAfterSeconds = *request.SleepAfterSeconds
		}
		if request.Suspended != nil && *request.Suspended != t.Suspended {
			if t.Suspended = *request.Suspended; !t.Suspended {
				t.ReinstatedAt = r.db.Now().UTC()
			}
		}
		return nil
	})
}

// EditWebhooks saves what alter makes of a tenant's webhooks.
func (r *Registry) EditWebhooks(name string, alter func(*state.Tenant) error) error {
	_, err := r.change(name, func(t *state.Tenant) error {
		if t.Deleting {
			return deleting(name)
		}
		t.Webhooks = slices.Clone(t.Webhooks)
		return alter(t)
	})
	return err
}

// change saves an edited record.
func (r *Registry) change(name string, alter func(*state.Tenant) error) (view api.Tenant, err error) {
	var record state.Tenant
	err = r.save(func() (edit, error) {
		if record = r.Record(name); record.Name == "" {
			return edit{}, NotFound(name)
		}
		if err := alter(&record); err != nil {
			return edit{}, err
		}
		if name == state.DefaultTenant && record.State() != api.TenantActive {
			return edit{}, api.Errorf(api.CodeForbidden, "the tenant %s holds the operators' keys and the published templates, so it cannot be suspended or deleted", name)
		}
		return edit{tenant: &record}, nil
	})
	if err != nil {
		return view, err
	}
	if view, err = r.Get(name); err != nil { // its deletion has already finished
		return newAccount(record).view(), nil
	}
	return view, nil
}

// An edit is of a tenant, or else of keys.
type edit struct {
	tenant  *state.Tenant
	newKey  *state.Key
	revoked []*state.Key
}

// save makes the edit that plan returns. No other comes between the two.
func (r *Registry) save(plan func() (edit, error)) error {
	if r.fleet != nil {
		return r.saveInFleet(plan)
	}
	r.changing.Lock()
	defer r.changing.Unlock()
	e, err := plan()
	if err != nil {
		return err
	}
	if e.tenant != nil {
		if err = r.db.PutTenant(*e.tenant); err == nil {
			r.apply(*e.tenant)
		}
		return err
	}
	var revoked []string
	for _, key := range e.revoked {
		revoked = append(revoked, key.Hash)
	}
	if len(revoked) > 0 {
		if err := r.db.DeleteKey(revoked...); err != nil {
			return err
		}
		r.endCalls(revoked...)
	}
	if e.newKey != nil {
		return r.db.PutKey(*e.newKey)
	}
	return nil
}

// apply puts a record into force, and ends the calls that it no longer allows.
func (r *Registry) apply(record state.Tenant) {
	r.mu.Lock()
	defer r.mu.Unlock()
	a := r.accounts[record.Name]
	if a == nil {
		a = newAccount(record)
		r.accounts[record.Name] = a
		r.fleet.chargeTemplates(a)
	}
	a.record = record
	for call := range a.calls {
		if err := a.allows(call.Key); err != nil {
			call.cancel(err)
		}
	}
	if record.Deleting {
		signal(r.doomed)
	}
}

func signal(wake chan struct{}) {
	select {
	case wake <- struct{}{}:
	default:
	}
}
