package pressure

import (
	"fmt"
	"math/rand/v2"
	"slices"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

const (
	mib, gib = 1 << 20, 1 << 30
	step     = 100 * time.Millisecond
)

// A writer is a guest that wants so many bytes a second.
type writer struct {
	Guest
	disk, memory int64
	// overShared has it write over blocks that a checkpoint shares, so its disk's size stays.
	overShared bool
	history    []api.PressureAction
}

// A host has writers that obey each verdict one step late.
type host struct {
	Disk
	now           time.Time
	free, reserve int64
	quota         int64 // of every tenant
	writers       []*writer
}

func (h *host) add(tenant string, disk int64) *writer {
	id := fmt.Sprint(len(h.writers))
	h.writers = append(h.writers, &writer{Guest: Guest{ID: id, Tenant: tenant, VM: id}, disk: disk, history: []api.PressureAction{""}})
	return h.writers[len(h.writers)-1]
}

func (h *host) headroom() int64 {
	headroom := h.free - h.reserve
	for _, w := range h.writers {
		headroom -= w.Capture
	}
	return headroom
}

func (h *host) run(length time.Duration) {
	for range length / step {
		var guests []Guest
		quotas := map[string]tenancy.DiskQuota{}
		for _, w := range h.writers {
			if guests = append(guests, w.Guest); h.quota > 0 {
				quotas[w.Tenant] = tenancy.DiskQuota{Limit: h.quota, Used: quotas[w.Tenant].Used + w.Disk}
			}
		}
		verdicts := h.Judge(h.now, admission.DiskRoom{Free: h.free, Reserve: h.reserve, Headroom: h.headroom()}, quotas, guests, func(string) bool { return true })
		h.now = h.now.Add(step)
		for i, w := range h.writers {
			if !w.Was.Halt {
				h.write(w)
			}
			if w.Was = verdicts[i]; w.Was.Action != w.history[len(w.history)-1] {
				w.history = append(w.history, w.Was.Action)
			}
		}
	}
}

func (h *host) write(w *writer) {
	bytes := w.disk / 10
	if w.Was.Rate > 0 {
		bytes = min(bytes, w.Was.Rate/10)
	}
	if h.free, w.Written, w.Capture = h.free-bytes, w.Written+bytes, w.Capture+w.memory/10; !w.overShared {
		w.Disk += bytes
	}
}

func (h *host) trim(w *writer) { h.free, w.Disk, w.disk = h.free+w.Disk, 0, 0 }

func wantHistory(t *testing.T, w *writer, want ...api.PressureAction) {
	t.Helper()
	if !slices.Equal(w.history[1:], want) {
		t.Errorf("guest %s of %s was %q, want %q", w.ID, w.Tenant, w.history[1:], want)
	}
}

func TestTheFastestIsSlowedThenHeldAndGoesOnWhenThereIsRoom(t *testing.T) {
	for _, overShared := range []bool{false, true} {
		h := &host{free: 12 * gib, reserve: 2 * gib}
		hog, logger := h.add("one", 512*mib), h.add("one", 64<<10)
		hog.overShared = overShared
		h.run(2 * time.Minute)
		wantHistory(t, hog, api.PressureSlowed, api.PressureHeld)
		if h.headroom() < h.reserve {
			t.Errorf("the hog has left %d MiB of headroom", h.headroom()/mib)
		}
		h.free += 100 * gib
		h.run(10 * time.Second)
		wantHistory(t, hog, api.PressureSlowed, api.PressureHeld, "")
		wantHistory(t, logger)
	}
}

func TestAHeldGuestThatIsLetGoMayDeleteAndMayNotFill(t *testing.T) {
	h := &host{free: 8 * gib, reserve: 2 * gib}
	hog := h.add("one", 512*mib)
	h.run(2 * time.Minute)
	for range 100 {
		if hog.Was.Grace && hog.Was.Halt {
			hog.Was = hog.Was.LetGo()
		}
		h.run(time.Second)
	}
	if !hog.Was.Halt || hog.Was.Grace || h.headroom() < h.reserve/2 {
		t.Errorf("one that asks again and again is %+v, with %d MiB of headroom", hog.Was, h.headroom()/mib)
	}

	h = &host{free: 8 * gib, reserve: 2 * gib}
	hog = h.add("one", 512*mib)
	h.run(2 * time.Minute)
	hog.Was, hog.disk = hog.Was.LetGo(), 0
	if h.run(time.Minute); hog.Was.Halt || !hog.Was.Trim {
		t.Errorf("one that has stopped growing is %+v", hog.Was)
	}
	h.trim(hog)
	if h.run(10 * time.Second); hog.Was != (Verdict{}) {
		t.Errorf("one that has deleted its files is %+v", hog.Was)
	}
}

// One tenant has any number of guests that grow in any way, and come at any time.
func TestNoTenantTakesTheRoomOfAnother(t *testing.T) {
	for seed := range uint64(20) {
		r := rand.New(rand.NewPCG(seed, 0))
		reserve := int64(16+r.IntN(112)) * gib
		h := &host{free: 3*reserve + r.Int64N(20*gib), reserve: reserve}
		quiet := h.add("quiet", 256<<10)
		for range 1 + r.IntN(30) {
			h.run(time.Duration(r.IntN(20)) * step)
			if h.Admit("noisy") == nil {
				w := h.add("noisy", r.Int64N(512*mib))
				w.overShared, w.memory = r.IntN(3) == 0, r.Int64N(2)*r.Int64N(256*mib)
			}
		}
		h.run(3 * time.Minute)
		late := h.add("quiet", 100*mib)
		if h.run(5 * time.Second); h.headroom() < reserve/2 || h.Admit("quiet") != nil {
			t.Errorf("seed %d: %d MiB of headroom are left", seed, h.headroom()/mib)
		}
		wantHistory(t, quiet)
		wantHistory(t, late)
	}
}

func TestManyTenantsThatBeginInTurnNeverFillTheDisk(t *testing.T) {
	h := &host{free: 7 * gib, reserve: 2 * gib}
	for i := range 60 {
		h.add(fmt.Sprint(i), 0)
	}
	for _, w := range h.writers {
		w.disk = 512 * mib
		h.run(time.Second)
	}
	if h.run(time.Minute); h.free < h.reserve*2/5 {
		t.Errorf("%d MiB are free", h.free/mib)
	}
}

func TestAllAreHeldWhenSomethingElseFillsTheDisk(t *testing.T) {
	h := &host{free: 100 * gib, reserve: 2 * gib}
	still := h.add("one", 0)
	h.run(time.Second)
	h.free = 100 * mib
	if h.run(time.Second); still.Was.Grace {
		t.Error("it could be let go on to an I/O error")
	}
	h.free = 3 * gib
	h.run(time.Second)
	wantHistory(t, still, api.PressureHeld, "")
}

func TestAQuotaHoldsOnlyThoseThatGrow(t *testing.T) {
	h := &host{free: 1000 * gib, reserve: 2 * gib, quota: gib}
	hog, still, other := h.add("one", 200*mib), h.add("one", 0), h.add("two", mib)
	h.run(time.Minute)
	if hog.Was.Cause != api.PressureDiskQuota || hog.Disk > gib+mib || !still.Was.Trim {
		t.Errorf("the hog holds %d MiB and is %+v, and its sibling is %+v", hog.Disk/mib, hog.Was, still.Was)
	}
	h.quota = 1000 * gib
	h.run(time.Second)
	wantHistory(t, hog, api.PressureSlowed, api.PressureHeld, "")
	wantHistory(t, still)
	wantHistory(t, other)
}

func TestAHoldLastsThroughARestart(t *testing.T) {
	h := &host{free: 8 * gib, reserve: 2 * gib}
	hog := h.add("one", 512*mib)
	h.run(2 * time.Minute)
	h.Disk = Disk{}
	h.run(time.Minute)
	wantHistory(t, hog, api.PressureSlowed, api.PressureHeld)
}

func TestCheckpointsCountUntilTheyAreDeleted(t *testing.T) {
	h := &host{free: 5 * gib, reserve: 2 * gib}
	w := h.add("one", 0)
	h.run(time.Second)
	h.free -= 5 * gib / 2
	h.Charge(w.ID, "first", 5*gib/2)
	if h.run(time.Second); api.CodeOf(h.Admit("one")) != api.CodeDiskPressure || h.Admit("two") != nil {
		t.Errorf("the tenant gets %v, and another %v", h.Admit("one"), h.Admit("two"))
	}
	h.Refund(w.ID, "first")
	if h.run(time.Second); h.Admit("one") != nil {
		t.Error(h.Admit("one"))
	}
}

func TestATenantsSmallWritersGoOnBesideItsManyHogs(t *testing.T) {
	h := &host{free: 50 * gib, reserve: 16 * gib}
	logger := h.add("one", 64<<10)
	for range 20 {
		h.add("one", 512*mib)
	}
	h.run(2 * time.Minute)
	wantHistory(t, logger)
	wantHistory(t, h.writers[1], api.PressureSlowed, api.PressureHeld)
}
