package ext4

import (
	"archive/tar"
	"bytes"
	"cmp"
	"errors"
	"maps"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/rootfs/internal/fault"
	"github.com/kilnvm/kiln/rootfs/internal/flatten"
)

// Room for extended attributes, without headers and end markers.
const (
	xattrInodeRoom = 96
	xattrBlockRoom = blockSize - 36
	xattrEntrySize = 16
)

func align4(n int) int { return (n + 3) &^ 3 }

// xattrs returns the PAX records for those of n's attributes that belong in
// the file system.
func (e *emitter) xattrs(path string, n *flatten.Inode) (map[string]string, error) {
	if len(n.Xattrs) == 0 {
		return nil, nil
	}
	records := map[string]string{}
	inodeRoom, blockRoom := xattrInodeRoom, xattrBlockRoom
	for _, name := range slices.Sorted(maps.Keys(n.Xattrs)) {
		value := n.Xattrs[name]
		space, suffix, _ := strings.Cut(name, ".")
		switch {
		case name == "system.posix_acl_access" && n.Type != tar.TypeSymlink,
			name == "system.posix_acl_default" && n.Type == tar.TypeDir:
			acl, ok := diskACL([]byte(value))
			if !ok {
				return nil, fault.Invalid("%.200q has a malformed %s", path, name)
			}
			value, suffix = string(acl), ""
		case suffix != "" && len(name) <= 255 && storable(space, suffix, n.Type):
		default:
			e.omit("the attribute %.200q of %.200q", name, path)
			continue
		}
		// This is how tar2ext4 will place them.
		switch size := xattrEntrySize + align4(len(suffix)) + align4(len(value)); {
		case size <= inodeRoom:
			inodeRoom -= size
		case size <= blockRoom:
			blockRoom -= size
		default:
			return nil, fault.TooLarge("the extended attributes of %.200q exceed ext4's limit of 4 KiB for one file", path)
		}
		records["SCHILY.xattr."+name] = value
	}
	return records, nil
}

func storable(space, suffix string, typ byte) bool {
	switch space {
	case "security":
		return true
	case "trusted":
		return !strings.HasPrefix(suffix, "overlay.")
	case "user":
		return typ == tar.TypeReg || typ == tar.TypeDir
	}
	return false
}

// diskACL converts an access control list from the form that getxattr returns
// to ext4's, in which only named users and groups carry an id.
func diskACL(acl []byte) ([]byte, bool) {
	if len(acl)%8 != 4 || le.Uint32(acl) != 2 {
		return nil, false
	}
	out := le.AppendUint32(nil, 1)
	for entry := range slices.Chunk(acl[4:], 8) {
		switch le.Uint16(entry) {
		case 0x02, 0x08: // user, group
			out = append(out, entry...)
		case 0x01, 0x04, 0x10, 0x20: // owner, owning group, mask, other
			out = append(out, entry[:4]...)
		default:
			return nil, false
		}
	}
	return out, true
}

// sortXattrs puts a block's entries in the order in which Linux searches them.
// tar2ext4's order is inconsistent, so attributes would be listed but not found.
func sortXattrs(block []byte) error {
	var entries [][]byte
	for rest := block[32:]; le.Uint32(rest) != 0; {
		size := xattrEntrySize + align4(int(rest[0]))
		if size+4 > len(rest) {
			return errors.New("an attribute block has no end")
		}
		entries, rest = append(entries, rest[:size]), rest[size:]
	}
	slices.SortFunc(entries, func(a, b []byte) int {
		// By name space, then length of name, then name.
		return cmp.Or(cmp.Compare(a[1], b[1]), cmp.Compare(a[0], b[0]), bytes.Compare(a[xattrEntrySize:], b[xattrEntrySize:]))
	})
	copy(block[32:], bytes.Join(entries, nil))
	return nil
}
