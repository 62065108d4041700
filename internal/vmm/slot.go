package vmm

import (
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/network"
)

// A Slot is the place for one VM.
type Slot struct {
	Index   int
	Dir     string             // the node's own; a jail is a folder below it
	UID     int                // also the group id
	Cgroup  cgroup.Group       // empty without cgroup v2
	Net     *network.Namespace // nil without the privilege to make one
	Process *Process           // nil until Spawn

	slots     *Slots
	allowance int64 // its cgroup's memory, once Limit has set that
	saving    atomic.Bool
	diskError atomic.Uint32

	mu      sync.Mutex
	closers []io.Closer

	release    sync.Once
	releaseErr error
}

// Own has the slot close c when the node lets go of it.
func (s *Slot) Own(c io.Closer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.closers = append(s.closers, c)
}

// Stage links the files that spec names into root, where the VMM will look.
func (s *Slot) Stage(root string, spec Spec) error {
	if err := os.Symlink(spec.Dir, filepath.Join(s.Dir, machineLink)); err != nil {
		return err
	}
	if err := Link(root, spec.Dir, append(slices.Clone(SharedFiles), DiskFile)...); err != nil || spec.Snapshot == "" {
		return err
	}
	return Link(root, spec.Snapshot, MemoryFile, StateFile)
}

const machineLink = "machine"

// MachineDir returns the Spec.Dir of the slot's VM, which is how a new node
// learns whose VM it has found. It is empty for a slot that holds none.
func (s *Slot) MachineDir() string {
	dir, _ := os.Readlink(filepath.Join(s.Dir, machineLink))
	return dir
}

// Link makes hard links in dst to the named files of src.
func Link(dst, src string, names ...string) error {
	for _, name := range names {
		if err := os.Link(filepath.Join(src, name), filepath.Join(dst, name)); err != nil {
			return err
		}
	}
	return nil
}

// Abandon lets go of the slot and leaves its VM running, for a later node.
func (s *Slot) Abandon() {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range s.closers {
		_ = c.Close()
	}
	s.closers = nil
	if s.Process != nil {
		s.Process.Forget()
	}
	if s.Net != nil {
		s.Net.Close()
	}
}

// Release kills the slot's VMM and removes all that the slot holds. After a
// failure the slot stays taken, so that nothing inherits its remains. Later calls
// do nothing.
func (s *Slot) Release() error {
	s.release.Do(func() { s.releaseErr = s.destroy() })
	return s.releaseErr
}

func (s *Slot) destroy() error {
	if s.Process != nil {
		s.Process.Kill()
	}
	s.Abandon()
	if s.Cgroup != "" {
		if err := s.removeCgroup(); err != nil {
			return err
		}
	}
	if err := os.RemoveAll(s.Dir); err != nil {
		return err
	}
	s.slots.mu.Lock()
	defer s.slots.mu.Unlock()
	delete(s.slots.taken, s.Index)
	return nil
}

// removeCgroup allows for KVM's kernel threads, which leave a moment after the
// VMM, and for anything that a subverted VMM has started.
func (s *Slot) removeCgroup() error {
	err := s.Cgroup.Remove()
	for delay := time.Millisecond; err != nil && delay < 10*time.Second; delay *= 2 {
		_ = s.Cgroup.Set("cgroup.kill", 1)
		time.Sleep(delay)
		err = s.Cgroup.Remove()
	}
	return err
}

// DialSocket connects to a Unix socket in a folder that a VMM can write to. It
// follows no link there, and the path may be longer than a socket address.
func DialSocket(ctx context.Context, path string) (*net.UnixConn, error) {
	fd, err := unix.Open(path, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	conn, err := new(net.Dialer).DialContext(ctx, "unix", fmt.Sprintf("/proc/self/fd/%d", fd))
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	return conn.(*net.UnixConn), nil
}
