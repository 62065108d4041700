package envd

import (
	"encoding/binary"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
)

var eventTypes = []struct {
	mask uint32
	kind filesystem.EventType
}{
	{unix.IN_CREATE | unix.IN_MOVED_TO, filesystem.EventType_EVENT_TYPE_CREATE},
	{unix.IN_MODIFY, filesystem.EventType_EVENT_TYPE_WRITE},
	{unix.IN_DELETE | unix.IN_DELETE_SELF, filesystem.EventType_EVENT_TYPE_REMOVE},
	{unix.IN_MOVED_FROM | unix.IN_MOVE_SELF, filesystem.EventType_EVENT_TYPE_RENAME},
	{unix.IN_ATTRIB, filesystem.EventType_EVENT_TYPE_CHMOD},
}

var errOverflow = errors.New("changes came faster than they were read, and some were lost; list the directory and watch it anew")

// A change is an event, named relative to the watched folder.
type change struct {
	name string
	kind filesystem.EventType
}

// An inotify follows one folder or tree. Only close may be called concurrently.
type inotify struct {
	file      *os.File
	top       string
	recursive bool
	folders   map[int32]string // relative names, by watch descriptor
	buffer    []byte
}

func newInotify(top string, recursive bool) (*inotify, error) {
	fd, err := unix.InotifyInit1(unix.IN_CLOEXEC | unix.IN_NONBLOCK)
	if err != nil {
		return nil, fmt.Errorf("start a watch: %w", err)
	}
	n := &inotify{os.NewFile(uintptr(fd), "inotify"), top, recursive, map[int32]string{}, make([]byte, 4096)}
	if err := n.add(".", func(change) {}); err != nil {
		n.close()
		return nil, err
	}
	return n, nil
}

func (n *inotify) close() { n.file.Close() }

func (n *inotify) control(do func(fd int)) error {
	raw, err := n.file.SyscallConn()
	if err != nil {
		return err
	}
	return raw.Control(func(fd uintptr) { do(int(fd)) })
}

// add watches a folder, and if recursive all below it. What is in there already
// goes to found: in a new folder, it came before the watch could see it.
func (n *inotify) add(name string, found func(change)) (err error) {
	mask := uint32(unix.IN_ONLYDIR | unix.IN_EXCL_UNLINK)
	for _, t := range eventTypes {
		mask |= t.mask
	}
	if name != "." {
		mask |= unix.IN_DONT_FOLLOW
	}
	path, descriptor := filepath.Join(n.top, name), 0
	if closed := n.control(func(fd int) { descriptor, err = unix.InotifyAddWatch(fd, path, mask) }); closed != nil {
		return closed
	}
	switch {
	case name != "." && (errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR)):
		return nil // it has gone again
	case errors.Is(err, unix.ENOSPC):
		return refuse("%s has more folders than fs.inotify.max_user_watches allows; watch less", n.top)
	case err != nil:
		return &os.PathError{Op: "watch", Path: path, Err: err}
	}
	n.folders[int32(descriptor)] = name
	if !n.recursive {
		return nil
	}
	children, _ := os.ReadDir(path)
	for _, child := range children {
		below := filepath.Join(name, child.Name())
		found(change{below, filesystem.EventType_EVENT_TYPE_CREATE})
		if child.IsDir() {
			if err := n.add(below, found); err != nil {
				return err
			}
		}
	}
	return nil
}

// remove stops watching a tree that has moved. If it is still within the top
// folder, its arrival adds it again under its new name.
func (n *inotify) remove(name string) {
	for descriptor, folder := range n.folders {
		if folder == name || strings.HasPrefix(folder, name+"/") {
			_ = n.control(func(fd int) { _, _ = unix.InotifyRmWatch(fd, uint32(descriptor)) })
			delete(n.folders, descriptor)
		}
	}
}

// read waits for the kernel's next batch, and passes each change in it on.
func (n *inotify) read(emit func(change)) error {
	size, err := n.file.Read(n.buffer)
	for rest := n.buffer[:size]; err == nil && len(rest) >= unix.SizeofInotifyEvent; {
		native := binary.NativeEndian
		end := unix.SizeofInotifyEvent + int(native.Uint32(rest[12:]))
		err = n.handle(int32(native.Uint32(rest)), native.Uint32(rest[4:]), unix.ByteSliceToString(rest[unix.SizeofInotifyEvent:end]), emit)
		rest = rest[end:]
	}
	return err
}

func (n *inotify) handle(descriptor int32, mask uint32, child string, emit func(change)) error {
	folder, known := n.folders[descriptor]
	switch {
	case mask&unix.IN_Q_OVERFLOW != 0:
		return errOverflow
	case mask&unix.IN_IGNORED != 0:
		delete(n.folders, descriptor)
		return nil
	case !known, child == "" && folder != ".": // its parent has reported that
		return nil
	}
	name := filepath.Join(folder, child)
	for _, t := range eventTypes {
		if mask&t.mask != 0 {
			emit(change{name, t.kind})
		}
	}
	switch {
	case !n.recursive || mask&unix.IN_ISDIR == 0:
	case mask&unix.IN_CREATE != 0:
		return n.add(name, emit)
	case mask&unix.IN_MOVED_TO != 0:
		return n.add(name, func(change) {})
	case mask&unix.IN_MOVED_FROM != 0:
		n.remove(name)
	}
	return nil
}
