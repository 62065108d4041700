package ext4

import (
	"encoding/binary"
	"fmt"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/rootfs/internal/fault"
)

var le = binary.LittleEndian

// Offsets of the fields that mending touches. The kernel's
// Documentation/filesystems/ext4 describes them.
const (
	superOffset         = 1024
	superInodes         = 0x00
	superFreeInodes     = 0x10
	superInodesPerGroup = 0x28
	superCompat         = 0x5c
	superHash           = 0xfc
	superFlags          = 0x160

	groupSize        = 32
	groupInodeBitmap = 0x04
	groupInodeTable  = 0x08
	groupFreeInodes  = 0x0e

	inodeLength     = 0x04
	inodeAtime      = 0x08
	inodeCtime      = 0x0c
	inodeMtime      = 0x10
	inodeFlags      = 0x20
	inodeBlocks     = 0x28 // an extent tree, or a device number
	inodeXattrBlock = 0x68
	inodeCtimeExtra = 0x84
	inodeMtimeExtra = 0x88
	inodeAtimeExtra = 0x8c
)

// volume is a file system that tar2ext4 has just written.
type volume struct {
	f    *os.File
	maps []*sparse.Map
}

// edit reads size bytes at offset, and writes back what change makes of them.
func (v volume) edit(offset int64, size int, change func([]byte) error) error {
	b := make([]byte, size)
	if _, err := v.f.ReadAt(b, offset); err != nil {
		return err
	}
	if err := change(b); err != nil {
		return err
	}
	_, err := v.f.WriteAt(b, offset)
	return err
}

// blockAt returns the position of the block whose number is stored in field.
func blockAt(field []byte) int64 { return int64(le.Uint32(field)) * blockSize }

func mend(f *os.File, maps []*sparse.Map) error {
	v := volume{f, maps}
	err := v.edit(superOffset, 1024, func(super []byte) error {
		perGroup := int(le.Uint32(super[superInodesPerGroup:]))
		groups := int(le.Uint32(super[superInodes:])) / perGroup
		super[superCompat] |= 0x20 // dir_index
		super[superFlags] |= 0x02  // hashes take bytes as unsigned
		super[superHash] = hashTEA
		return v.edit(blockSize, groups*groupSize, func(table []byte) error {
			for group := range slices.Chunk(table, groupSize) {
				freed, err := v.mendGroup(group, perGroup)
				if err != nil {
					return err
				}
				le.PutUint32(super[superFreeInodes:], le.Uint32(super[superFreeInodes:])+uint32(freed))
			}
			return nil
		})
	})
	if err != nil {
		return fmt.Errorf("finish the file system: %w", err)
	}
	return nil
}

// mendGroup returns the number of padding inodes that it freed.
func (v volume) mendGroup(group []byte, inodes int) (freed int, err error) {
	err = v.edit(blockAt(group[groupInodeBitmap:]), blockSize, func(bitmap []byte) error {
		// The bits past the group's last inode must be set.
		for i := inodes / 8; i < blockSize; i++ {
			bitmap[i] = 0xff
		}
		return v.edit(blockAt(group[groupInodeTable:]), inodes*inodeSize, func(table []byte) error {
			for i := range inodes {
				inode := table[i*inodeSize:][:inodeSize]
				if le.Uint16(inode)&unix.S_IFMT == unix.S_IFCHR && le.Uint64(inode[inodeBlocks:]) == 0 {
					clear(inode)
					bitmap[i/8] &^= 1 << (i % 8)
					freed++
				} else if err := v.mendInode(inode); err != nil {
					return err
				}
			}
			return nil
		})
	})
	le.PutUint16(group[groupFreeInodes:], le.Uint16(group[groupFreeInodes:])+uint16(freed))
	return freed, err
}

func (v volume) mendInode(inode []byte) error {
	if number := le.Uint32(inode[inodeAtime:]); number != 0 && le.Uint16(inode)&unix.S_IFMT == unix.S_IFREG {
		if err := v.mendHoles(inode, v.maps[number-1]); err != nil {
			return err
		}
	}
	// Set here, these times cost no PAX header for each file.
	copy(inode[inodeAtime:][:4], inode[inodeMtime:])
	copy(inode[inodeCtime:][:4], inode[inodeMtime:])
	copy(inode[inodeAtimeExtra:][:4], inode[inodeMtimeExtra:])
	copy(inode[inodeCtimeExtra:][:4], inode[inodeMtimeExtra:])

	if at := blockAt(inode[inodeXattrBlock:]); at != 0 {
		if err := v.edit(at, blockSize, sortXattrs); err != nil {
			return err
		}
	}
	size := int(le.Uint32(inode[inodeLength:]))
	if le.Uint16(inode)&unix.S_IFMT != unix.S_IFDIR || size <= indexAbove {
		return nil
	}
	// A directory is contiguous, so its first extent locates all of it.
	extents := inode[inodeBlocks:]
	if depth := le.Uint16(extents[6:]); depth != 0 {
		return fault.TooLarge("a directory's entries take more than the limit of 512 MiB")
	}
	return v.edit(blockAt(extents[20:]), size, func(dir []byte) error {
		indexed, err := indexDirectory(dir)
		if indexed {
			le.PutUint32(inode[inodeFlags:], le.Uint32(inode[inodeFlags:])|0x1000)
		}
		return err
	})
}
