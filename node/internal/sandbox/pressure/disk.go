package pressure

import (
	"maps"
	"math/bits"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

const (
	// leastRate leaves a slowed guest able to work.
	leastRate = 1 << 20
	// braking is the least time in which a guest may use up what it has left.
	braking = 4 * time.Second
	// calmFor is how long a slowed guest must stay well below its limit to lose it.
	calmFor = 5 * time.Second
)

// Disk shares out the last of the host's disk, and holds tenants to their quotas of it. The
// zero value is ready, and safe for concurrent use.
//
// Once room is rationed, each may take only a share of what is left at that moment. So the
// fastest reaches its share first, and whoever comes later still finds room.
type Disk struct {
	mu        sync.Mutex
	sandboxes map[string]*growth
	tenants   map[string]tenant
	room      admission.DiskRoom
	judged    time.Time
}

// A tenant is what some sandboxes have taken together.
type tenant struct {
	taken int64
	// fast counts those of its sandboxes that grow fast enough to be slowed.
	sandboxes, fast int64
}

// A share is how much one sandbox, and all of one tenant's, may have taken.
type share struct{ sandbox, tenant int64 }

// shareOf leaves the upper half of the reserve to those who take little.
func shareOf(room admission.DiskRoom) share {
	last := room.Headroom + room.Reserve/2
	return share{sandbox: max(room.Headroom/2, last/64), tenant: max(2*room.Headroom, last/4)}
}

// graceOf is the share of a guest that has been let go on. It must be able to write out its
// page cache, or it could delete nothing.
func graceOf(room admission.DiskRoom) share {
	last := room.Headroom + room.Reserve/2
	return share{sandbox: last, tenant: 2 * last}
}

// Judge returns a verdict for each guest. exists says whether a sandbox that is not among them
// is still on the node, and so keeps what it has taken.
func (d *Disk) Judge(now time.Time, room admission.DiskRoom, quotas map[string]tenancy.DiskQuota, guests []Guest, exists func(id string) bool) []Verdict {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.follow(now, room, guests, exists)
	verdicts := make([]Verdict, len(guests))
	for i, guest := range guests {
		g := d.sandboxes[guest.ID]
		verdicts[i] = g.judge(now, guest.Was, d.hostLimit(g))
		if quota, ok := quotas[guest.Tenant]; ok {
			verdicts[i] = verdicts[i].And(g.judge(now, guest.Was, d.quotaLimit(g, quota)))
		}
		if room.Free < room.Floor() {
			verdicts[i] = held(api.PressureDisk) // the next write of any guest could fail
		} else if room.Free < room.Reserve {
			// All of them could begin to write between two looks.
			verdicts[i] = verdicts[i].And(Verdict{Rate: rateFor((room.Free - room.Floor()) / int64(len(guests)))})
		}
	}
	return verdicts
}

func (d *Disk) follow(now time.Time, room admission.DiskRoom, guests []Guest, exists func(id string) bool) {
	first := d.sandboxes == nil
	if first {
		d.sandboxes, d.room, d.judged = map[string]*growth{}, room, now
	}
	unexplained, doubts, doubted := d.room.Free-room.Free, make([]int64, len(guests)), int64(0)
	running := map[string]bool{}
	for i, guest := range guests {
		g := d.sandboxes[guest.ID]
		if g == nil {
			g = &growth{tenant: guest.Tenant, snapshots: map[string]int64{}}
			d.sandboxes[guest.ID] = g
		}
		if first { // it ran under the last node, which alone knew how it had grown
			if g.last = guest.Usage; guest.Was.Halt {
				g.taken = min(guest.Disk, max(shareOf(room).sandbox, 0))
			}
		}
		doubts[i], running[guest.ID] = g.follow(guest), true
		unexplained, doubted = unexplained-g.disk, doubted+doubts[i]
	}
	// What the host has lost beyond the disks' growth is put down to those who may have taken it.
	blame := min(float64(max(unexplained, 0))/float64(max(doubted, 1)), 1)
	for i, guest := range guests {
		g := d.sandboxes[guest.ID]
		g.disk += int64(blame * float64(doubts[i]))
		g.settle(now.Sub(d.judged), room.Rationed())
	}
	maps.DeleteFunc(d.sandboxes, func(id string, _ *growth) bool { return !running[id] && (!room.Rationed() || !exists(id)) })
	d.room, d.judged, d.tenants = room, now, map[string]tenant{}
	for _, g := range d.sandboxes {
		t := d.tenants[g.tenant]
		if t.taken, t.sandboxes = t.taken+g.taken, t.sandboxes+1; g.rate > leastRate/2 {
			t.fast++
		}
		d.tenants[g.tenant] = t
	}
}

// A limit is one bound on a guest's growth.
type limit struct {
	cause   api.PressureCause
	growing bool
	// left is how much more it may take, and grace how much once it has been let go on.
	left, grace int64
	// part is its part of what its tenant has left, if all that are fast go on.
	part int64
	// release is how much must be left for a hold to end, lest it come and go.
	release int64
	// shared means that all of the tenant's sandboxes are at the limit together.
	shared bool
}

func (d *Disk) hostLimit(g *growth) limit {
	t, own := d.tenants[g.tenant], g.taken-g.admitted
	left := func(s share) int64 {
		// Those that took least of a tenant's share go on, and add at most an eighth to it.
		return min(s.sandbox-own, max(s.tenant-t.taken, s.tenant/(8*t.sandboxes)-own))
	}
	s := shareOf(d.room)
	return limit{
		cause: api.PressureDisk, growing: g.disk+g.memory > 0, left: left(s), grace: left(graceOf(d.room)),
		part: (s.tenant - t.taken) / max(t.fast, 1), release: max(s.sandbox/4, 1), shared: d.room.Rationed() && t.taken >= s.tenant,
	}
}

func (d *Disk) quotaLimit(g *growth, quota tenancy.DiskQuota) limit {
	left := quota.Limit - quota.Used
	return limit{
		cause: api.PressureDiskQuota, growing: g.disk > 0, left: left, grace: left + max(quota.Limit/10, 64<<20),
		part: left / max(d.tenants[g.tenant].fast, 1), release: max(quota.Limit/32, 1), shared: left <= 0,
	}
}

func (g *growth) judge(now time.Time, was Verdict, l limit) Verdict {
	mine, tight := was.Cause == l.cause, l.left < l.release
	letGo := was.Action == api.PressureSlowed && was.Grace && tight
	if letGo {
		l.left, l.part = l.grace, l.grace
	}
	if l.growing && l.left <= 0 || mine && was.Halt && tight {
		v := held(l.cause)
		v.Grace = l.grace > 0
		return v
	}
	rate := rateFor(min(l.left, l.part))
	slowed := mine && was.Action == api.PressureSlowed
	if g.rate > float64(rate) || slowed && g.rate > float64(rate)/4 {
		slowed, g.slowUntil = true, now.Add(calmFor)
	}
	if letGo || slowed && now.Before(g.slowUntil) {
		return Verdict{Action: api.PressureSlowed, Cause: l.cause, Rate: rate, Grace: letGo, Trim: true}
	}
	return Verdict{Trim: l.shared}
}

// rateFor is the limit of a guest that has so many bytes left. It is a power of two, so that
// the VMM is seldom told of a new one.
func rateFor(left int64) int64 {
	return 1 << (bits.Len64(uint64(max(left/int64(braking.Seconds()), leastRate))) - 1)
}

// Charge counts a snapshot that a running sandbox has left on the disk.
func (d *Disk) Charge(id, snapshot string, bytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if g := d.sandboxes[id]; g != nil && d.room.Rationed() {
		g.snapshots[snapshot] = bytes
		g.taken += bytes
	}
}

// Refund is for a snapshot that has gone.
func (d *Disk) Refund(id, snapshot string) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if g := d.sandboxes[id]; g != nil {
		g.taken -= g.snapshots[snapshot]
		delete(g.snapshots, snapshot)
	}
}

// Admit refuses a new VM or snapshot to a tenant that has taken its share.
func (d *Disk) Admit(name string) error {
	d.mu.Lock()
	defer d.mu.Unlock()
	if taken := d.tenants[name].taken; taken > 0 && taken >= shareOf(d.room).tenant {
		return admission.OverShareError{Refusal: api.Errorf(api.CodeDiskPressure,
			"the node's disk is nearly full, and the tenant has had its share of the rest, %s; delete files or sandboxes, or use another node", size.Format(taken))}
	}
	return nil
}
