package chunkstore

import "hash/maphash"

// A catalog finds the place of a chunk by its name. It is most of an upload's
// memory, so it is a table of places that leaves the names with their packs, at
// about half the size of a map.
type catalog struct {
	// names has the chunks of each pack.
	names [][]chunkName
	// slots is an open-addressed table of slotOf(place), with 0 for none.
	slots []uint32
	used  int
	seed  maphash.Seed
}

// maxPacks is as many packs as fit in a slot.
const maxPacks = 1<<32/packChunks - 1

func slotOf(p place) uint32 { return p.pack*packChunks + p.chunk + 1 }

func placeOf(slot uint32) place { return place{(slot - 1) / packChunks, (slot - 1) % packChunks} }

func newCatalog() *catalog {
	return &catalog{slots: make([]uint32, 1024), seed: maphash.MakeSeed()}
}

func (c *catalog) name(p place) chunkName { return c.names[p.pack][p.chunk] }

// probe returns the slot that has name, or the free one where it belongs.
func (c *catalog) probe(name chunkName) *uint32 {
	// In the clear a guest can choose names, so they are hashed again.
	for i := maphash.Comparable(c.seed, name); ; i++ {
		slot := &c.slots[i&uint64(len(c.slots)-1)]
		if *slot == 0 || c.name(placeOf(*slot)) == name {
			return slot
		}
	}
}

func (c *catalog) find(name chunkName) (place, bool) {
	slot := *c.probe(name)
	return placeOf(slot), slot != 0
}

// offer makes a chunk that is in names available, unless an equal one already is.
func (c *catalog) offer(p place) {
	slot := c.probe(c.name(p))
	if *slot != 0 {
		return
	}
	*slot = slotOf(p)
	if c.used++; c.used > len(c.slots)/4*3 {
		old := c.slots
		c.slots = make([]uint32, 2*len(old))
		for _, slot := range old {
			if slot != 0 {
				*c.probe(c.name(placeOf(slot))) = slot
			}
		}
	}
}
