package vmm

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/spawn"
)

// Two files in a slot outlast the node, and say how its VMM stands to the pager.
const (
	// pagerLink is a link to the named pipe that is the pager's standard output.
	pagerLink = "pager"
	// fetchingMark is there for as long as the VMM may have to wait for a block.
	fetchingMark = "fetching"
)

// pagerDied is how the end of a VM reads that has lost its pager.
const pagerDied = "the pager that served its memory or disks died, and its VM with it; a boot has all that was synced before"

// TieTo notes that the slot's VMM is to use files of the pager that holds a named pipe open.
func (s *Slot) TieTo(pipe string) error {
	if err := os.Link(pipe, filepath.Join(s.Dir, pagerLink)); !errors.Is(err, fs.ErrExist) && err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(s.Dir, fetchingMark), nil, 0o600)
}

// Fetching reports that the VMM may be waiting for a block, and then answers no call.
func (s *Slot) Fetching() bool {
	_, err := os.Stat(filepath.Join(s.Dir, fetchingMark))
	return err == nil
}

// Fetched ends Fetching. untied adds that the VMM has no file of the pager's left.
func (s *Slot) Fetched(untied bool) error {
	if untied {
		if err := os.RemoveAll(filepath.Join(s.Dir, pagerLink)); err != nil {
			return err
		}
	}
	return os.RemoveAll(filepath.Join(s.Dir, fetchingMark))
}

func (s *Slot) isTied() bool {
	_, err := os.Stat(filepath.Join(s.Dir, pagerLink))
	return err == nil
}

// FollowPager ends the VMM if its pager dies. Left to itself it would go on until its next fault.
func (s *Slot) FollowPager() {
	pipe, err := os.OpenFile(filepath.Join(s.Dir, pagerLink), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return
	}
	s.Own(pipe)
	go func() {
		words, err := io.ReadAll(io.LimitReader(pipe, 200))
		if _, rest := io.Copy(io.Discard, pipe); err != nil || rest != nil || !s.isTied() {
			return // the node has let go of the slot
		}
		reason := pagerDied
		if len(words) > 0 {
			reason += fmt.Sprintf(" (the pager printed %q)", words)
		}
		s.Process.TerminateBecause(reason)
	}()
}

// MountInJail puts mounts over the files of those names in the root folder of a VMM that has a
// mount namespace of its own. They go with the VMM, or when the node removes the file below.
func (p *Process) MountInJail(mounts map[string]*os.File) error {
	if len(mounts) == 0 {
		return nil
	}
	namespace, err := os.Open(fmt.Sprintf("/proc/%d/ns/mnt", p.PID()))
	if err != nil {
		return err
	}
	defer namespace.Close()
	if !p.Alive() { // and so the pid may be another's
		return errors.New("the VMM has ended")
	}
	result := make(chan error, 1)
	spawn.OnOwnThread(func() { result <- mountIn(namespace, mounts) })
	return <-result
}

// mountIn leaves its thread in the namespace.
func mountIn(namespace *os.File, mounts map[string]*os.File) error {
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	if err := unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("setns", err)
	}
	for name, mount := range mounts {
		if err := unix.MoveMount(int(mount.Fd()), "", unix.AT_FDCWD, "/"+name, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
			return &os.PathError{Op: "mount", Path: name, Err: err}
		}
	}
	return nil
}
