package ext4

import (
	"bytes"
	"io"
	"slices"
	"time"

	"github.com/kilnvm/kiln/internal/sparse"
)

// tar2ext4 knows no holes. It is given only the data of such a file, and mending then says
// where in the file each part lies. The file's time of access numbers its map meanwhile.

const (
	extentsFlag  = 0x80000
	extentMagic  = 0xf30a
	extentSize   = 12 // of a node's header too
	extentBlocks = 32768
	rootExtents  = 4
	leafExtents  = blockSize/extentSize - 1
)

// An extent is a run of a file's blocks. at counts from the first block of its data.
type extent struct{ block, count, at int64 }

func blocksOf(bytes int64) int64 { return (bytes + blockSize - 1) / blockSize }

func extentsOf(m *sparse.Map) (list []extent) {
	var at int64
	for _, r := range m.Data {
		for block, end := r.Start/blockSize, blocksOf(r.End); block < end; block += extentBlocks {
			count := min(end-block, extentBlocks)
			list, at = append(list, extent{block, count, at}), at+count
		}
	}
	return list
}

// withHoles returns what tar2ext4 is to get of a file, and as its time of access. If the inode
// cannot hold the extents, the content ends with a spare block for them.
func (e *emitter) withHoles(m *sparse.Map, data io.Reader) (content io.Reader, size int64, accessed time.Time) {
	e.maps = append(e.maps, m)
	if size = m.Stored(); len(extentsOf(m)) > rootExtents {
		size = (blocksOf(size) + 1) * blockSize
	}
	return io.MultiReader(data, bytes.NewReader(make([]byte, size-m.Stored()))), size, time.Unix(int64(len(e.maps)), 0)
}

// writeNode fills a node of an extent tree.
func writeNode(node []byte, depth int, entries [][3]uint32) {
	clear(node)
	for i, value := range []int{extentMagic, len(entries), len(node)/extentSize - 1, depth} {
		le.PutUint16(node[2*i:], uint16(value))
	}
	for i, entry := range entries {
		for j, word := range entry {
			le.PutUint32(node[(i+1)*extentSize+4*j:], word)
		}
	}
}

// mendHoles gives an inode its true size and extents.
func (v volume) mendHoles(inode []byte, m *sparse.Map) error {
	root := inode[inodeBlocks:][:(rootExtents+1)*extentSize]
	first := blockAt(root[20:]) / blockSize
	var leaves []int64
	if depth := le.Uint16(root[6:]); depth != 0 {
		leaves = append(leaves, blockAt(root[16:])/blockSize)
		err := v.edit(blockAt(root[16:]), 24, func(leaf []byte) error {
			first = blockAt(leaf[20:]) / blockSize
			return nil
		})
		if err != nil {
			return err
		}
	}
	le.PutUint32(inode[inodeLength:], uint32(m.Size))
	le.PutUint32(inode[inodeLengthHigh:], uint32(m.Size>>32))
	le.PutUint32(inode[inodeFlags:], le.Uint32(inode[inodeFlags:])|extentsFlag)
	var entries, index [][3]uint32
	for _, e := range extentsOf(m) {
		entries = append(entries, [3]uint32{uint32(e.block), uint32(e.count), uint32(first + e.at)})
	}
	if len(entries) <= rootExtents {
		writeNode(root, 0, entries)
		return nil
	}
	leaves = append(leaves, first+blocksOf(m.Stored()))
	for part := range slices.Chunk(entries, (len(entries)+len(leaves)-1)/len(leaves)) {
		leaf, at := make([]byte, blockSize), leaves[len(index)]
		writeNode(leaf[:(leafExtents+1)*extentSize], 0, part)
		if _, err := v.f.WriteAt(leaf, at*blockSize); err != nil {
			return err
		}
		index = append(index, [3]uint32{part[0][0], uint32(at), 0})
	}
	writeNode(root, 1, index)
	return nil
}

// holes reads back what mendHoles wrote. It returns nil for a file that has none.
func (r *reader) holes(inode []byte, size int64) *sparse.Map {
	entries := func(node []byte) [][]byte {
		count := min(int(le.Uint16(node[2:])), len(node)/extentSize-1)
		return slices.Collect(slices.Chunk(node[extentSize:][:count*extentSize], extentSize))
	}
	root := inode[inodeBlocks:][:(rootExtents+1)*extentSize]
	extents := entries(root)
	if depth := le.Uint16(root[6:]); depth != 0 {
		extents = nil
		for _, entry := range entries(root) {
			extents = append(extents, entries(r.at(blockAt(entry[4:]), blockSize))...)
		}
	}
	m := &sparse.Map{Size: size}
	for _, e := range extents {
		m.Data = sparse.Extend(m.Data, sparse.Range{Start: blockAt(e), End: min(blockAt(e)+int64(le.Uint16(e[4:]))*blockSize, size)})
	}
	if m.Stored() == size {
		return nil
	}
	return m
}
