package admission

import (
	"slices"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/size"
)

// DiskRoom is the state of the data disk at one instant, in bytes.
type DiskRoom struct {
	Free, Reserve int64
	// Headroom is what is free, less the reserve, the room to pause all that runs, and what
	// the node has claimed for its own writes. It may be below zero.
	Headroom int64
}

// Rationed reports that the disk is so full that all who take of it must share what is left.
func (r DiskRoom) Rationed() bool { return r.Headroom < 2*r.Reserve }

// Floor is the part of the reserve that nothing may touch but the node's records.
func (r DiskRoom) Floor() int64 { return min(r.Reserve/4, 256<<20) }

// A Disk counts the room on the data disk that is free, yet spoken for.
type Disk struct {
	// Measure may be replaced before any use, by one that spares the measuring of the memory.
	Measure func() Usage

	reserve int64

	mu     sync.Mutex
	owed   int64
	claims []*Claim // oldest first; replaced, never changed
}

// Owe says how much room it would take to pause all that runs.
func (d *Disk) Owe(bytes int64) {
	d.mu.Lock()
	defer d.mu.Unlock()
	d.owed = bytes
}

// Room measures the disk.
func (d *Disk) Room() DiskRoom { return d.room(d.Measure()) }

func (d *Disk) room(usage Usage) DiskRoom {
	room, _ := d.roomAfter(usage, nil)
	return room
}

// roomAfter counts the claims up to last, or with nil all. It also returns how much of those
// is still to be written.
func (d *Disk) roomAfter(usage Usage, last *Claim) (room DiskRoom, unwritten int64) {
	d.mu.Lock()
	owed, claims := d.owed, d.claims
	d.mu.Unlock()
	if last != nil {
		claims = claims[:slices.Index(claims, last)+1]
	}
	var claimed int64
	for _, c := range claims {
		written := min(c.Written(), c.Bytes)
		if unwritten += c.Bytes - written; c.ForPause {
			owed -= written
		} else {
			claimed += c.Bytes - written
		}
	}
	return DiskRoom{Free: usage.Free(), Reserve: d.reserve, Headroom: usage.Free() - d.reserve - max(owed, 0) - claimed}, unwritten
}

func (d *Disk) pressure(room DiskRoom) error {
	return api.Errorf(api.CodeDiskPressure, "the node has %s of disk free, of which %s is its reserve, and %s is kept for pauses and for work under way; delete sandboxes, checkpoints or templates, or use another node",
		size.Format(room.Free), size.Format(room.Reserve), size.Format(room.Free-room.Reserve-room.Headroom))
}

// A Write is something large that the node is about to put on the disk. Were it to run out of
// room, so would the guests, and so it is claimed first.
type Write struct {
	// Bytes is the most that it takes, and Written says how much it has taken so far.
	Bytes   int64
	Written func() int64
	// ForPause lets it have the room that is kept for pauses, and most of the reserve.
	ForPause bool
}

// A Claim holds room for a write.
type Claim struct {
	Write
	disk *Disk
}

// Claim counts a write from now until Release, whether or not it fits.
func (d *Disk) Claim(w Write) *Claim {
	c := &Claim{w, d}
	d.mu.Lock()
	defer d.mu.Unlock()
	d.claims = append(slices.Clip(d.claims), c)
	return c
}

// Fits reports that there is room for the write beside those that were claimed before it.
func (c *Claim) Fits() bool {
	room, unwritten := c.disk.roomAfter(c.disk.Measure(), c)
	if c.ForPause {
		return room.Free-unwritten >= room.Floor()
	}
	return room.Headroom >= 0
}

// IsFirst reports that no earlier claim is left, whose end could make room.
func (c *Claim) IsFirst() bool {
	c.disk.mu.Lock()
	defer c.disk.mu.Unlock()
	return c.disk.claims[0] == c
}

// Refuse releases a claim that does not fit, and says why.
func (c *Claim) Refuse() error {
	defer c.Release()
	return c.disk.pressure(c.disk.Room())
}

// Release ends the claim.
func (c *Claim) Release() {
	d := c.disk
	d.mu.Lock()
	defer d.mu.Unlock()
	d.claims = slices.DeleteFunc(slices.Clone(d.claims), func(other *Claim) bool { return other == c })
}
