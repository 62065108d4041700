package cluster

import (
	"crypto/sha256"
	"encoding/binary"
)

// A digest is a Bloom filter, of whatever length there was room for.
type digest []byte

const (
	maxDigest = 256 // bytes
	// With these, a key that is absent seems present one time in 400, or in 10 when
	// the digest is as crowded as it may be.
	roomyBits, crowdedBits = 16, 5
)

// A mark is the bits that stand for one key, before they are fitted to a length.
type mark [4]uint32

func markOf(key string) (m mark) {
	sum := sha256.Sum256([]byte(key))
	for i := range m {
		m[i] = binary.BigEndian.Uint32(sum[4*i:])
	}
	return m
}

// newDigest takes as many of the first keys as fit in room bytes.
func newDigest(keys []string, room int) digest {
	if len(keys) == 0 {
		return nil
	}
	d := make(digest, min(max(len(keys)*roomyBits/8, 8), maxDigest, room))
	for _, key := range keys[:min(len(keys), len(d)*8/crowdedBits)] {
		for _, bit := range markOf(key) {
			d[bit/8%uint32(len(d))] |= 1 << (bit % 8)
		}
	}
	return d
}

func (d digest) has(key string) bool { return d.holds(markOf(key)) }

func (d digest) holds(m mark) bool {
	for _, bit := range m {
		if len(d) == 0 || d[bit/8%uint32(len(d))]&(1<<(bit%8)) == 0 {
			return false
		}
	}
	return true
}
