package ext4

import (
	"encoding/binary"
	"fmt"
	"os"
)

var le = binary.LittleEndian

// Offsets of the fields that mending touches. The kernel's
// Documentation/filesystems/ext4 describes them.
const (
	superOffset         = 1024
	superInodes         = 0x00
	superInodesPerGroup = 0x28

	groupSize        = 32
	groupInodeBitmap = 0x04
	groupInodeTable  = 0x08

	inodeAtime      = 0x08
	inodeCtime      = 0x0c
	inodeMtime      = 0x10
	inodeXattrBlock = 0x68
	inodeCtimeExtra = 0x84
	inodeMtimeExtra = 0x88
	inodeAtimeExtra = 0x8c
)

// volume is a file system that tar2ext4 has just written.
type volume struct {
	f *os.File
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

func mend(f *os.File) error {
	v := volume{f}
	err := v.edit(superOffset, 1024, func(super []byte) error {
		perGroup := int(le.Uint32(super[superInodesPerGroup:]))
		groups := make([]byte, int(le.Uint32(super[superInodes:]))/perGroup*groupSize)
		if _, err := f.ReadAt(groups, blockSize); err != nil {
			return err
		}
		for ; len(groups) > 0; groups = groups[groupSize:] {
			if err := v.mendGroup(groups[:groupSize], perGroup); err != nil {
				return err
			}
		}
		return nil
	})
	if err != nil {
		return fmt.Errorf("finish the file system: %w", err)
	}
	return nil
}

func (v volume) mendGroup(group []byte, inodes int) error {
	// The bits past the group's last inode must be set.
	err := v.edit(blockAt(group[groupInodeBitmap:]), blockSize, func(bitmap []byte) error {
		for i := inodes / 8; i < blockSize; i++ {
			bitmap[i] = 0xff
		}
		return nil
	})
	if err != nil {
		return err
	}
	return v.edit(blockAt(group[groupInodeTable:]), inodes*inodeSize, func(table []byte) error {
		for ; len(table) > 0; table = table[inodeSize:] {
			if err := v.mendInode(table[:inodeSize]); err != nil {
				return err
			}
		}
		return nil
	})
}

func (v volume) mendInode(inode []byte) error {
	// Set here, these times cost no PAX header for each file.
	copy(inode[inodeAtime:][:4], inode[inodeMtime:])
	copy(inode[inodeCtime:][:4], inode[inodeMtime:])
	copy(inode[inodeAtimeExtra:][:4], inode[inodeMtimeExtra:])
	copy(inode[inodeCtimeExtra:][:4], inode[inodeMtimeExtra:])

	if at := blockAt(inode[inodeXattrBlock:]); at != 0 {
		return v.edit(at, blockSize, sortXattrs)
	}
	return nil
}
