package ext4

import (
	"archive/tar"
	"bufio"
	"io"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/rootfs/internal/fault"
)

// More offsets, beside those that mending needs.
const (
	superBlockShift = 0x18
	superMagic      = 0x38
	superInodeSize  = 0x58

	inodeUID        = 0x02
	inodeGID        = 0x18
	inodeLinks      = 0x1a
	inodeLengthHigh = 0x6c
	inodeUIDHigh    = 0x78
	inodeGIDHigh    = 0x7a
	inodeXattrs     = inodeSize - xattrInodeRoom - 8

	rootInode  = 2
	xattrMagic = 0xea020000
)

var fileTypes = map[uint16]byte{
	unix.S_IFREG: tar.TypeReg, unix.S_IFDIR: tar.TypeDir, unix.S_IFLNK: tar.TypeSymlink,
	unix.S_IFCHR: tar.TypeChar, unix.S_IFBLK: tar.TypeBlock, unix.S_IFIFO: tar.TypeFifo,
}

// Read is the inverse of Write: it gives w the disk's tree as a tar stream. It knows
// only the layout that Write makes, in which every file's data is in one piece. The disk may
// be hostile, and so then is the stream.
func Read(w io.Writer, disk *os.File) error {
	info, err := disk.Stat()
	if err != nil {
		return err
	}
	buffered := bufio.NewWriterSize(w, 256<<10)
	r := &reader{disk: disk, tw: tar.NewWriter(buffered), names: map[uint32]string{}, budget: info.Size(), buf: make([]byte, 256<<10)}
	super := r.at(superOffset, 1024)
	r.perGroup = le.Uint32(super[superInodesPerGroup:])
	if le.Uint16(super[superMagic:]) != 0xef53 || le.Uint32(super[superBlockShift:]) != 2 || le.Uint16(super[superInodeSize:]) != inodeSize || r.perGroup == 0 {
		return errForeign
	}
	if err := r.emit(".", rootInode); err != nil {
		return err
	}
	if err := r.tw.Close(); err != nil {
		return err
	}
	return buffered.Flush()
}

var errForeign = fault.Invalid("the disk is damaged, or was not made by Kiln")

type reader struct {
	disk     *os.File
	tw       *tar.Writer
	perGroup uint32
	names    map[uint32]string // the first of each directory, and of each file that has several
	budget   int64             // bytes of directories that the disk has room for yet
	buf      []byte
	err      error // of the first read that failed
}

// at returns zeros after a failure.
func (r *reader) at(offset int64, size int) []byte {
	b := make([]byte, size)
	if _, err := r.disk.ReadAt(b, offset); err == io.EOF {
		r.err = errForeign
	} else if err != nil {
		r.err = err
	}
	return b
}

// start locates an inode's contents.
func (r *reader) start(inode []byte) int64 {
	node := inode[inodeBlocks:]
	if depth := le.Uint16(node[6:]); depth != 0 {
		node = r.at(blockAt(node[16:]), 24)
	}
	return blockAt(node[20:])
}

func (r *reader) emit(path string, number uint32) error {
	group := r.at(blockSize+int64((number-1)/r.perGroup)*groupSize, groupSize)
	inode := r.at(blockAt(group[groupInodeTable:])+int64((number-1)%r.perGroup)*inodeSize, inodeSize)
	size := int64(le.Uint32(inode[inodeLength:])) | int64(le.Uint32(inode[inodeLengthHigh:]))<<32
	extra := le.Uint32(inode[inodeMtimeExtra:])
	h := &tar.Header{
		Format: tar.FormatPAX, Typeflag: fileTypes[le.Uint16(inode)&unix.S_IFMT], Name: path, Mode: int64(le.Uint16(inode) & 0o7777),
		Uid:     int(le.Uint16(inode[inodeUID:])) | int(le.Uint16(inode[inodeUIDHigh:]))<<16,
		Gid:     int(le.Uint16(inode[inodeGID:])) | int(le.Uint16(inode[inodeGIDHigh:]))<<16,
		ModTime: time.Unix(int64(int32(le.Uint32(inode[inodeMtime:])))+int64(extra&3)<<32, int64(extra>>2)),
	}
	first, seen := r.names[number]
	switch {
	case r.err != nil:
		return r.err
	case h.Typeflag == 0, size < 0, seen && h.Typeflag == tar.TypeDir, h.Typeflag == tar.TypeSymlink && size > blockSize, len(path) > 2*blockSize:
		return errForeign
	case seen:
		return r.tw.WriteHeader(&tar.Header{Typeflag: tar.TypeLink, Name: path, Linkname: first})
	case h.Typeflag == tar.TypeDir:
		r.names[number] = ""
	case le.Uint16(inode[inodeLinks:]) > 1:
		r.names[number] = path
	}
	switch h.Typeflag {
	case tar.TypeReg:
		h.Size = size
	case tar.TypeSymlink:
		if h.Linkname = string(inode[inodeBlocks:][:min(size, 60)]); size >= 60 {
			h.Linkname = string(r.at(r.start(inode), int(size)))
		}
	case tar.TypeChar, tar.TypeBlock:
		device := le.Uint32(inode[inodeBlocks+4:])
		h.Devmajor, h.Devminor = int64(device>>8&0xfff), int64(device&0xff|device>>12&0xfff00)
	}
	if h.PAXRecords = r.xattrs(inode); h.Size > 0 {
		if holes := r.holes(inode, size); holes != nil {
			holes.Mark(h)
		}
	}
	if r.err != nil {
		return r.err
	}
	// Write adds a lost+found to every disk.
	if path != "./lost+found" {
		if err := r.tw.WriteHeader(h); err != nil {
			return err
		}
	}
	if h.Typeflag == tar.TypeDir {
		return r.children(path, r.start(inode), size)
	}
	if h.Size <= 0 {
		return nil
	}
	n, err := io.CopyBuffer(r.tw, io.NewSectionReader(r.disk, r.start(inode), h.Size), r.buf)
	if err == nil && n < h.Size {
		return errForeign
	}
	return err
}

// children reads a directory as a list, in which a hash tree's own blocks look empty.
func (r *reader) children(dir string, offset, size int64) error {
	if r.budget -= size; r.budget < 0 {
		return errForeign
	}
	for end := offset + size; offset < end; offset += blockSize {
		for rest := r.at(offset, blockSize); len(rest) >= 8 && r.err == nil; {
			number, length, nameEnd := le.Uint32(rest), int(le.Uint16(rest[4:])), 8+int(rest[6])
			if length < nameEnd || length > len(rest) {
				return errForeign
			}
			if name := string(rest[8:nameEnd]); number != 0 && name != "." && name != ".." {
				if err := r.emit(dir+"/"+name, number); err != nil {
					return err
				}
			}
			rest = rest[length:]
		}
	}
	return r.err
}

var xattrSpaces = map[byte]string{1: "user.", 2: "system.posix_acl_access", 3: "system.posix_acl_default", 4: "trusted.", 6: "security."}

func (r *reader) xattrs(inode []byte) map[string]string {
	records := map[string]string{}
	// The offsets of values count from the start of area.
	add := func(area []byte, at int) {
		for at+xattrEntrySize <= len(area) && le.Uint32(area[at:]) != 0 {
			entry := area[at:]
			nameEnd, offset, size := xattrEntrySize+int(entry[0]), int(le.Uint16(entry[2:])), int(le.Uint32(entry[8:]))
			if nameEnd > len(entry) || offset+size > len(area) {
				r.err = errForeign
				return
			}
			value := area[offset:][:size]
			if entry[1] == 2 || entry[1] == 3 {
				value = userACL(value)
			}
			records["SCHILY.xattr."+xattrSpaces[entry[1]]+string(entry[xattrEntrySize:nameEnd])] = string(value)
			at += align4(nameEnd)
		}
	}
	if le.Uint32(inode[inodeXattrs:]) == xattrMagic {
		add(inode[inodeXattrs+4:], 0)
	}
	if at := blockAt(inode[inodeXattrBlock:]); at != 0 {
		add(r.at(at, blockSize), 32)
	}
	return records
}

// userACL is the inverse of diskACL.
func userACL(acl []byte) []byte {
	out := le.AppendUint32(nil, 2)
	for acl = acl[min(4, len(acl)):]; len(acl) >= 4; {
		if tag := le.Uint16(acl); (tag == 0x02 || tag == 0x08) && len(acl) >= 8 {
			out, acl = append(out, acl[:8]...), acl[8:]
		} else {
			out, acl = append(append(out, acl[:4]...), 0xff, 0xff, 0xff, 0xff), acl[4:]
		}
	}
	return out
}
