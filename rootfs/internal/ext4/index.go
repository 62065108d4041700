package ext4

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"slices"
)

// tar2ext4 writes directories as plain lists, which Linux searches from end to
// end for each name it has not cached. Large ones are therefore rewritten in
// place as hash trees. The room for that comes from padding: entries with a
// name and a device number (0:0) that no tree can supply, removed on mending.
const (
	indexAbove    = 4 * blockSize // bytes of entries
	paddingPrefix = ".wh."
	maxRecord     = 264 // an entry with the longest name
	rootSlots     = (blockSize - 32) / 8
	nodeSlots     = (blockSize - 8) / 8
	hashTEA       = 2
)

func recordSize(nameLength int) int { return align4(8 + nameLength) }

// pad makes a directory whose entries take size bytes large enough to index.
func (e *emitter) pad(dir string, size int) error {
	if size <= indexAbove {
		return nil
	}
	leaves := size/(blockSize-maxRecord) + 1
	for ; size < (leaves+leaves/nodeSlots+2)*blockSize; size += maxRecord {
		name := fmt.Sprintf(".%s/%s%0251d", dir, paddingPrefix, size)
		if err := e.tw.WriteHeader(&tar.Header{Format: tar.FormatPAX, Typeflag: tar.TypeChar, Name: name}); err != nil {
			return err
		}
	}
	return nil
}

type record struct {
	hash uint32
	raw  []byte
}

// slot points at the block that holds the hashes from its own upwards.
type slot struct{ hash, block uint32 }

// indexDirectory rewrites a directory's blocks, if they hold padding.
func indexDirectory(dir []byte) (indexed bool, err error) {
	var records []record
	size := 0
	for rest := bytes.Clone(dir)[24:]; len(rest) > 0; { // after "." and ".."
		length, used := int(le.Uint16(rest[4:])), recordSize(int(rest[6]))
		if length < used || length > len(rest) {
			return false, errors.New("a directory entry has a wrong length")
		}
		if name := rest[8 : 8+int(rest[6])]; bytes.HasPrefix(name, []byte(paddingPrefix)) {
			indexed = true
		} else if len(name) > 0 {
			records, size = append(records, record{hashName(name), rest[:used]}), size+used
		}
		rest = rest[length:]
	}
	if !indexed {
		return false, nil
	}
	slices.SortStableFunc(records, func(a, b record) int { return cmp.Compare(a.hash, b.hash) })
	clear(dir[24:])
	block := func(n int) []byte { return dir[n*blockSize:][:blockSize] }

	// Every block must be in the tree, so the entries are spread over all leaves.
	leaves, nodes := len(dir)/blockSize-1, 0
	if leaves > rootSlots {
		nodes = (leaves + nodeSlots) / (nodeSlots + 1)
		leaves -= nodes
	}
	slots := make([]slot, leaves)
	for leaf, next, placed := 0, 0, 0; leaf < leaves; leaf++ {
		slots[leaf] = slot{records[next].hash, uint32(1 + leaf)}
		if next > 0 && records[next-1].hash == records[next].hash {
			slots[leaf].hash |= 1 // the hash continues from the leaf before
		}
		var last []byte
		for room := block(1 + leaf); placed < size*(leaf+1)/leaves; next++ {
			n := copy(room, records[next].raw)
			last, room, placed = room, room[n:], placed+n
		}
		le.PutUint16(last[4:], uint16(len(last)))
	}

	root := block(0)
	le.PutUint16(root[16:], blockSize-12) // ".." hides the index from old readers
	root[28], root[29] = hashTEA, 8
	if nodes > 0 {
		root[30] = 1 // levels below the root
		upper := make([]slot, nodes)
		for i := range upper {
			part, node := slots[leaves*i/nodes:leaves*(i+1)/nodes], block(1+leaves+i)
			le.PutUint16(node[4:], blockSize)
			putSlots(node[8:], part)
			upper[i] = slot{part[0].hash, uint32(1 + leaves + i)}
		}
		slots = upper
	}
	putSlots(root[32:], slots)
	return true, nil
}

func putSlots(b []byte, slots []slot) {
	for i, s := range slots {
		le.PutUint32(b[8*i:], s.hash)
		le.PutUint32(b[8*i+4:], s.block)
	}
	// The capacity and the count stand in place of the first hash.
	le.PutUint16(b, uint16(len(b)/8))
	le.PutUint16(b[2:], uint16(len(slots)))
}

// hashName is ext4's TEA hash, for unsigned bytes and the default seed.
func hashName(name []byte) uint32 {
	h0, h1 := uint32(0x67452301), uint32(0xefcdab89)
	for ; len(name) > 0; name = name[min(16, len(name)):] {
		fill := uint32(len(name)) * 0x01010101
		key := [4]uint32{fill, fill, fill, fill}
		for i, c := range name[:min(16, len(name))] {
			key[i/4] = key[i/4]<<8 + uint32(c)
		}
		x, y, sum := h0, h1, uint32(0)
		for range 16 {
			sum += 0x9e3779b9
			x += (y<<4 + key[0]) ^ (y + sum) ^ (y>>5 + key[1])
			y += (x<<4 + key[2]) ^ (x + sum) ^ (x>>5 + key[3])
		}
		h0, h1 = h0+x, h1+y
	}
	return min(h0&^1, 0xfffffffc) // the highest value marks a directory's end
}
