package files

import (
	"archive/tar"
	"fmt"
	"io"
	"io/fs"
	"math"
	"strconv"
	"strings"

	mode "github.com/tonistiigi/dchapes-mode"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/rootfs"
)

// A Mode gives a file's new permission bits.
type Mode func(old uint16, isDir bool) uint16

// specialBits pairs Go's bits with Unix's.
var specialBits = map[fs.FileMode]uint16{fs.ModeSetuid: unix.S_ISUID, fs.ModeSetgid: unix.S_ISGID, fs.ModeSticky: unix.S_ISVTX}

// ParseMode reads the value of --chmod. An empty one gives nil.
func ParseMode(text string) (Mode, error) {
	if text == "" {
		return nil, nil
	}
	if bits, err := strconv.ParseUint(text, 8, 12); err == nil {
		return func(uint16, bool) uint16 { return uint16(bits) }, nil
	}
	set, err := mode.ParseWithUmask(text, 0)
	if err != nil || text[0] >= '0' && text[0] <= '9' {
		return nil, fmt.Errorf("--chmod=%s is neither octal, as in 755, nor symbolic, as in u+x,go-w", text)
	}
	return func(old uint16, isDir bool) uint16 {
		m := fs.FileMode(old & 0o777)
		for flag, bit := range specialBits {
			if old&bit != 0 {
				m |= flag
			}
		}
		if isDir {
			m |= fs.ModeDir
		}
		m = set.Apply(m)
		bits := uint16(m.Perm())
		for flag, bit := range specialBits {
			if m&flag != 0 {
				bits |= bit
			}
		}
		return bits
	}, nil
}

// An Owner is a user and a group.
type Owner struct{ UID, GID uint32 }

// LookupOwner reads USER[:GROUP] with a tree's own accounts. With no group, a number is
// both ids, and a name brings its primary group. An empty text gives nil.
func LookupOwner(tree *rootfs.Tree, text string) (*Owner, error) {
	if text == "" {
		return nil, nil
	}
	user, group, _ := strings.Cut(text, ":")
	uid, gid, err := lookup(tree, "/etc/passwd", user)
	if err == nil && group != "" {
		gid, _, err = lookup(tree, "/etc/group", group)
	}
	return &Owner{uid, gid}, err
}

// lookup returns the third and fourth fields of a name's line.
func lookup(tree *rootfs.Tree, table, name string) (id, next uint32, err error) {
	number := func(text string) (uint32, bool) {
		n, err := strconv.ParseUint(strings.TrimSpace(text), 10, 32)
		return uint32(n), err == nil && n != math.MaxUint32
	}
	if id, ok := number(name); ok {
		return id, id, nil
	}
	var content []byte
	if _, f, _ := (view{root: tree.Root()}).resolve(table); f != nil && f.Type == tar.TypeReg {
		if content, err = io.ReadAll(io.LimitReader(tree.Open(f), 16<<20)); err != nil {
			return 0, 0, err
		}
	}
	for line := range strings.Lines(string(content)) {
		if fields := strings.SplitN(line+":::", ":", 5); fields[0] == name {
			if id, ok := number(fields[2]); ok {
				next, _ = number(fields[3])
				return id, next, nil
			}
		}
	}
	if name == "root" || name == "" {
		return 0, 0, nil
	}
	return 0, 0, fmt.Errorf("the stage's %s has no %.100q; add it first, or give a number", table, name)
}
