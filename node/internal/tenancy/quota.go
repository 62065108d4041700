package tenancy

import (
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A Reservation is a share of a tenant's quota.
type Reservation struct {
	Tenant string
	// Size is that of each VM, or with none what one grows by.
	Size              api.Size
	Sandboxes, Builds int
}

func (r Reservation) addTo(h api.Holdings, sign int64) api.Holdings {
	vms := sign * int64(max(r.Sandboxes+r.Builds, 1))
	h.Running += sign * int64(r.Sandboxes)
	h.Builds += sign * int64(r.Builds)
	h.CPUs += vms * int64(r.Size.CPUs)
	h.MemoryBytes += vms * r.Size.MemoryBytes
	return h
}

// Admit grants all of a reservation or none of it, and none to a tenant that is not
// active. Release gives it back, in whole or in parts.
func (r *Registry) Admit(want Reservation) error {
	defer r.reserveInFleet(want)()
	r.mu.Lock()
	defer r.mu.Unlock()
	a, err := r.active(want.Tenant)
	if err != nil {
		return err
	}
	next := want.addTo(a.used, 1)
	if err = a.mayGrow(next); err == nil {
		a.used = next
	}
	return err
}

// CouldHold refuses a reservation that would not fit even if its tenant held nothing else.
func (r *Registry) CouldHold(want Reservation) error {
	return checkQuota(r.Record(want.Tenant).Quota.Holdings, api.Holdings{}, want.addTo(api.Holdings{}, 1))
}

// IsOverQuota reports that a tenant has more CPUs or memory than it may.
func (r *Registry) IsOverQuota(tenant string) bool {
	t, _ := r.Get(tenant)
	return checkQuota(t.Quota.Holdings, api.Holdings{}, api.Holdings{CPUs: t.Used.CPUs, MemoryBytes: t.Used.MemoryBytes}) != nil
}

// Memory is how much a tenant's VMs have been promised on this node.
func (r *Registry) Memory(tenant string) int64 {
	r.mu.Lock()
	defer r.mu.Unlock()
	if a := r.accounts[tenant]; a != nil {
		return a.used.MemoryBytes
	}
	return 0
}

// CheckActive refuses a tenant that is suspended, or is being or has been deleted.
func (r *Registry) CheckActive(tenant string) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	_, err := r.active(tenant)
	return err
}

func (r *Registry) active(tenant string) (*account, error) {
	switch a := r.accounts[tenant]; {
	case a == nil:
		return nil, NotFound(tenant)
	case a.record.Deleting:
		return nil, deleting(tenant)
	case a.record.Suspended:
		return nil, suspended(tenant)
	default:
		return a, nil
	}
}

// Count adds VMs that already run, whatever the quota.
func (r *Registry) Count(want Reservation) { r.add(want, 1) }

// Release gives back a reservation.
func (r *Registry) Release(want Reservation) { r.add(want, -1) }

func (r *Registry) add(want Reservation, sign int64) {
	r.mu.Lock()
	defer r.mu.Unlock()
	if a := r.accounts[want.Tenant]; a != nil {
		a.used = want.addTo(a.used, sign)
		r.fleet.reportSoon(a)
	}
}

// mayGrow refuses to raise anything past its quota. What is already past it, since the
// quota was lowered, does not hold up the rest.
func (a *account) mayGrow(next api.Holdings) error {
	return checkQuota(a.record.Quota.Holdings, plus(a.used, a.elsewhere), plus(next, a.elsewhere))
}

func checkQuota(quota, used, next api.Holdings) error {
	const stop = "pause or delete sandboxes"
	count := func(n int64) string { return strconv.FormatInt(n, 10) }
	for _, q := range []struct {
		name              string
		used, next, limit int64
		format            func(int64) string
		remedy            string
	}{
		{"running sandboxes", used.Running, next.Running, quota.Running, count, stop},
		{"builds", used.Builds, next.Builds, quota.Builds, count, "wait for a build to end"},
		{"vCPUs", used.CPUs, next.CPUs, quota.CPUs, count, stop},
		{"memory", used.MemoryBytes, next.MemoryBytes, quota.MemoryBytes, size.Format, stop},
		{"stored bytes", used.StoredBytes, next.StoredBytes, quota.StoredBytes, size.Format, freeStorage},
	} {
		if q.limit > 0 && q.next > q.used && q.next > q.limit {
			return api.Errorf(api.CodeQuotaExceeded, "the tenant's quota of %s is %s, with %s in use and %s more needed; %s, or ask the operator for more",
				q.name, q.format(q.limit), q.format(q.used), q.format(q.next-q.used), q.remedy)
		}
	}
	return nil
}

const freeStorage = "delete checkpoints, templates or paused sandboxes"

// IsOutOfStorage tells a refusal by the quota of stored bytes, which may be another node's.
func IsOutOfStorage(refusal *api.Error) bool {
	return refusal.Code == api.CodeQuotaExceeded && strings.Contains(refusal.Detail, freeStorage)
}

// CheckStorage refuses a tenant whose quota of stored bytes, or of disk, is used up.
func (r *Registry) CheckStorage(tenant string) error {
	t, err := r.Get(tenant)
	if limit := t.Quota.StoredBytes; limit > 0 && t.Used.StoredBytes >= limit {
		return api.Errorf(api.CodeQuotaExceeded, "the tenant's quota of stored bytes is %s, with %s in use; %s, or ask the operator for more",
			size.Format(limit), size.Format(t.Used.StoredBytes), freeStorage)
	}
	if limit := t.Quota.DiskBytes; limit > 0 && t.Used.DiskBytes >= limit {
		return api.Errorf(api.CodeQuotaExceeded, "the tenant's quota of disk is %s, with %s in use; delete files or sandboxes, or ask the operator for more",
			size.Format(limit), size.Format(t.Used.DiskBytes))
	}
	return err
}

// A DiskQuota is a tenant's limit for its running disks, and what they hold on all nodes.
type DiskQuota struct{ Limit, Used int64 }

// CountDisks sets what the disks of each tenant's sandboxes hold on this node. It returns the
// quotas of those tenants that have one.
func (r *Registry) CountDisks(held map[string]int64) map[string]DiskQuota {
	r.mu.Lock()
	defer r.mu.Unlock()
	quotas := map[string]DiskQuota{}
	for name, a := range r.accounts {
		if a.used.DiskBytes = held[name]; a.record.Quota.DiskBytes > 0 && held[name] > 0 {
			quotas[name] = DiskQuota{a.record.Quota.DiskBytes, held[name] + a.elsewhere.DiskBytes}
		}
	}
	return quotas
}

// AdmitStored sets how much a sandbox or template stores, if the quota allows.
func (r *Registry) AdmitStored(subject state.Subject, bytes int64) error {
	return r.setStored(subject, bytes, true)
}

// CountStored sets it whatever the quota.
func (r *Registry) CountStored(subject state.Subject, bytes int64) {
	_ = r.setStored(subject, bytes, false)
}

func (r *Registry) setStored(subject state.Subject, bytes int64, bounded bool) error {
	r.mu.Lock()
	defer r.mu.Unlock()
	a := r.accounts[subject.Tenant]
	if a != nil && bounded {
		next := a.used
		next.StoredBytes += bytes - a.stored[subject]
		if err := a.mayGrow(next); err != nil {
			return err
		}
	}
	r.fleet.noteTemplate(subject, bytes)
	if a == nil {
		return NotFound(subject.Tenant)
	}
	a.store(subject, bytes)
	r.fleet.reportSoon(a)
	return nil
}

func (a *account) store(subject state.Subject, bytes int64) {
	more := bytes - a.stored[subject]
	if a.used.StoredBytes += more; subject.Template != "" {
		a.templates += more
	}
	if a.stored[subject] = bytes; bytes == 0 {
		delete(a.stored, subject)
	}
}

// combine applies f to each pair of figures.
func combine(a, b api.Holdings, f func(a, b int64) int64) api.Holdings {
	return api.Holdings{
		Running: f(a.Running, b.Running), CPUs: f(a.CPUs, b.CPUs), MemoryBytes: f(a.MemoryBytes, b.MemoryBytes),
		DiskBytes: f(a.DiskBytes, b.DiskBytes), StoredBytes: f(a.StoredBytes, b.StoredBytes), Builds: f(a.Builds, b.Builds),
	}
}

func plus(a, b api.Holdings) api.Holdings {
	return combine(a, b, func(a, b int64) int64 { return a + b })
}

func minus(a, b api.Holdings) api.Holdings {
	return combine(a, b, func(a, b int64) int64 { return a - b })
}
