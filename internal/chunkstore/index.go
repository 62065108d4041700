package chunkstore

import (
	"hash/maphash"
	"math/bits"
)

// A chunkIndex finds the place of a chunk by its name. It is most of an upload's
// memory, so it is a table of places that leaves the names with their packs, at
// about half the size of a map.
type chunkIndex struct {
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

func newChunkIndex() *chunkIndex {
	return &chunkIndex{slots: make([]uint32, 1024), seed: maphash.MakeSeed()}
}

func (x *chunkIndex) name(p place) chunkName { return x.names[p.pack][p.chunk] }

// probe returns the slot that has name, or the free one where it belongs.
func (x *chunkIndex) probe(name chunkName) *uint32 {
	// In the clear a guest can choose names, so they are hashed again.
	for i := maphash.Comparable(x.seed, name); ; i++ {
		slot := &x.slots[i&uint64(len(x.slots)-1)]
		if *slot == 0 || x.name(placeOf(*slot)) == name {
			return slot
		}
	}
}

func (x *chunkIndex) find(name chunkName) (place, bool) {
	slot := *x.probe(name)
	return placeOf(slot), slot != 0
}

// makeRoom sizes an empty table for all of names, which spares it growing by steps.
func (x *chunkIndex) makeRoom() {
	chunks := len(x.slots) / 2
	for _, names := range x.names {
		chunks += len(names)
	}
	x.slots = make([]uint32, 1<<bits.Len(uint(chunks/3*4)))
}

// add makes a chunk that is in names available, unless an equal one already is.
func (x *chunkIndex) add(p place) {
	slot := x.probe(x.name(p))
	if *slot != 0 {
		return
	}
	*slot = slotOf(p)
	if x.used++; x.used > len(x.slots)/4*3 {
		old := x.slots
		x.slots = make([]uint32, 2*len(old))
		for _, slot := range old {
			if slot != 0 {
				*x.probe(x.name(placeOf(slot))) = slot
			}
		}
	}
}
