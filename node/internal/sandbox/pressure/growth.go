package pressure

import (
	"math"
	"time"

	"github.com/kilnvm/kiln/internal/microvm"
)

// A growth follows what one sandbox takes of the host's disk.
type growth struct {
	tenant, vm string
	last       microvm.Usage
	// disk and memory are the changes since the last look. Memory counts, since a pause must
	// have room for it.
	disk, memory int64
	// rate is the disk's, in bytes a second over about the last second.
	rate float64
	// taken is their sum since the rationing began.
	taken int64
	// admitted is the part of taken that its VM needed to start, and so counts only for its tenant.
	admitted int64
	// snapshots has the parts of taken that its checkpoints and forks took.
	snapshots map[string]int64
	// slowUntil is when a guest that is slowed has been calm for long enough.
	slowUntil time.Time
}

// follow takes a new look at a guest. It returns how much more the guest may have taken than
// its disk's size shows: to write over, or to free, a block that a snapshot shares changes
// the host's room and the disk's size unequally.
func (g *growth) follow(guest Guest) (doubt int64) {
	last := g.last
	if g.vm != guest.VM {
		// What the new VM's disk holds was there before. A pause's memory stays on the disk.
		last = guest.Usage
		last.Capture = min(g.last.Capture, guest.Capture)
		g.admitted += guest.Capture - last.Capture
	}
	g.vm, g.last = guest.VM, guest.Usage
	g.disk, g.memory = guest.Disk-last.Disk, guest.Capture-last.Capture
	return max(guest.Written-last.Written-g.disk, 0)
}

// settle adds the changes up, a time after the last look.
func (g *growth) settle(passed time.Duration, rationed bool) {
	if passed > 0 {
		g.rate += (1 - math.Exp(-passed.Seconds())) * (float64(max(g.disk, 0))/passed.Seconds() - g.rate)
	}
	if g.taken += g.disk + g.memory; !rationed {
		g.taken, g.admitted = 0, 0
		clear(g.snapshots)
	}
}
