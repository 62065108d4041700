package pressure

import (
	"cmp"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/admission"
)

const (
	// pausesAtOnce bounds the guests that stand still while they wait to be written.
	pausesAtOnce = 16
	// settling is how long a host goes on showing stalls after its guests have been given room.
	settling = 5 * time.Second
	// noise is what a guest's memory may grow by between two looks while it does next to nothing.
	noise = 256 << 10
)

// Memory gets the host's memory back from guests. The zero value is ready, and safe for concurrent use.
type Memory struct {
	mu   sync.Mutex
	last map[string]int64 // each VM's private memory
	// calm is when the host last did not thrash, or had guests on their way out.
	calm time.Time
	// tenants has what each holds, and most the largest of those if it is worth taking from.
	tenants map[string]int64
	most    int64
}

// Judge returns a verdict for each guest. As the reserve is used up, it first asks idle guests
// for their caches, then puts quiet ones to sleep, then pauses some, and holds the others that grow
// faster than that frees.
func (m *Memory) Judge(now time.Time, room admission.MemoryRoom, guests []Guest) []Verdict {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.addUp(room, guests)
	verdicts, sizes := make([]Verdict, len(guests)), make(map[string]int64, len(guests))
	pausing := slices.ContainsFunc(guests, func(g Guest) bool { return isLeaving(g) || g.Was.Sleep })
	if !room.Thrashing || pausing || m.calm.IsZero() {
		m.calm = now
	}
	for i, g := range guests {
		last, known := m.last[g.VM]
		sizes[g.VM] = g.Private
		wasHeld := g.Was.Halt && g.Was.Cause == api.PressureMemory
		switch {
		case isLeaving(g) && room.Low():
			verdicts[i] = paused(g)
		case known && g.Private > last+noise && room.Exhausted(), wasHeld && room.Free < room.Reserve*5/8:
			verdicts[i] = held(api.PressureMemory)
		case g.Was.Sleep && g.Drowsy && room.Low():
			verdicts[i].Sleep = true
		case g.Idle && room.Low():
			verdicts[i].Reclaim = true
		}
	}
	m.last = sizes
	switch {
	case room.Free < room.Reserve*3/4:
		choose(guests, verdicts, room.Reserve*5/4-room.Free, func(g Guest) int64 { return g.Private })
	case now.Sub(m.calm) >= settling:
		choose(guests, verdicts, room.Reserve/2, func(g Guest) int64 { return g.Resident })
	}
	return verdicts
}

func (m *Memory) addUp(room admission.MemoryRoom, guests []Guest) {
	m.tenants, m.most = map[string]int64{}, 0
	for _, g := range guests {
		if m.tenants[g.Tenant] += g.Resident; m.tenants[g.Tenant] > room.Reserve/4 {
			m.most = max(m.most, m.tenants[g.Tenant])
		}
	}
}

// BelowShare reports that another tenant holds more, and so would give way to this one.
func (m *Memory) BelowShare(tenant string) bool {
	m.mu.Lock()
	defer m.mu.Unlock()
	return m.tenants[tenant] < m.most
}

func isLeaving(g Guest) bool { return g.Was.Action == api.PressurePaused }

func paused(g Guest) Verdict {
	return Verdict{Action: api.PressurePaused, Cause: api.PressureMemory, Halt: !g.Idle || g.Was.Halt}
}

// choose marks guests until their sizes add up to need: those that can sleep, the largest first, and only
// then others to be paused. It takes these from the tenants that are above their share, and of those
// first the idle guests, and then the largest.
func choose(guests []Guest, verdicts []Verdict, need int64, size func(Guest) int64) {
	tenants, leaving := map[string]int64{}, 0
	var staying []int
	for i, g := range guests {
		if verdicts[i].Action == api.PressurePaused || verdicts[i].Sleep {
			need, leaving = need-size(g), leaving+1
		} else {
			tenants[g.Tenant], staying = tenants[g.Tenant]+size(g), append(staying, i)
		}
	}
	for ; need > 0 && leaving < pausesAtOnce && len(staying) > 0; leaving++ {
		share := fairShare(tenants, need)
		rank := func(i int) (rank int) {
			if guests[i].Drowsy {
				return 4
			}
			if tenants[guests[i].Tenant] > share {
				rank += 2
			}
			if guests[i].Idle {
				rank++
			}
			return rank
		}
		i := slices.MaxFunc(staying, func(a, b int) int {
			return cmp.Or(cmp.Compare(rank(a), rank(b)), cmp.Compare(size(guests[a]), size(guests[b])))
		})
		g := guests[i]
		if verdicts[i], need, tenants[g.Tenant] = paused(g), need-size(g), tenants[g.Tenant]-size(g); g.Drowsy {
			verdicts[i] = Verdict{Sleep: true}
		}
		staying = slices.DeleteFunc(staying, func(other int) bool { return other == i })
	}
}

// fairShare is the highest bound on every tenant that frees so much: the max-min fair share.
func fairShare(tenants map[string]int64, need int64) int64 {
	uses := slices.Sorted(maps.Values(tenants))
	var above int64
	for i, use := range slices.Backward(uses) {
		above += use
		if share := (above - need) / int64(len(uses)-i); i == 0 || share >= uses[i-1] {
			return share
		}
	}
	return 0
}
