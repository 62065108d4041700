package templates

import (
	"encoding/binary"
	"slices"
)

// sketchSize is how many blocks stand for a disk. It is as many as overlap has bits for.
const sketchSize = 64

// A sketch is the least of the distinct checksums of a disk's blocks, in order, four bytes each.
// That is a sample of them which is the same wherever they lie, so disks that have many blocks in
// common have much of their sketches in common.
type sketch []byte

func sketchOf(sums []uint32) (s sketch) {
	var least []uint32
	for _, sum := range sums {
		if sum == 0 || len(least) == sketchSize && sum >= least[sketchSize-1] {
			continue
		}
		if i, found := slices.BinarySearch(least, sum); !found {
			least = slices.Insert(least[:min(len(least), sketchSize-1)], i, sum)
		}
	}
	for _, sum := range least {
		s = binary.BigEndian.AppendUint32(s, sum)
	}
	return s
}

// overlap has a bit for each of s's checksums, which is set if other has it too.
func (s sketch) overlap(other sketch) (bits uint64) {
	for bit := uint64(1); len(s) >= 4 && len(other) >= 4; {
		ours, theirs := binary.BigEndian.Uint32(s), binary.BigEndian.Uint32(other)
		if ours == theirs {
			bits |= bit
		}
		if ours <= theirs {
			s, bit = s[4:], bit<<1
		} else {
			other = other[4:]
		}
	}
	return bits
}
