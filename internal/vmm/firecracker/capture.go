package firecracker

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

// diffBase, in the slot and outside the jail, is a hard link to the memory as it
// was when the dirty bitmap was last cleared: the last capture, else the file
// that the VM was loaded from. A capture writes the dirty pages onto a clone of
// it. The link exists only while that is true, so after a failed capture, or a
// crash of the node in mid-capture, the next one is a full capture.
const diffBase = "diff-base"

// maxExtents is where a diff base is rewritten instead of cloned. Each scattered
// diff fragments the file, and a clone's cost follows the number of extents.
const maxExtents = 16384

// The files in the jail that Firecracker captures into.
const (
	capturedMemory = "captured-memory"
	capturedState  = "captured-state"
)

func (m *machine) firstDiffBase(spec vmm.Spec) error {
	base := filepath.Join(m.slot.Dir, diffBase)
	if spec.Snapshot != "" {
		return os.Link(filepath.Join(spec.Snapshot, vmm.MemoryFile), base)
	}
	if err := os.WriteFile(base, nil, 0o644); err != nil {
		return err
	}
	return os.Truncate(base, spec.BootMemory()+spec.Hardware.Region)
}

func (m *machine) Save(ctx context.Context, dir string) (pages vmm.Pages, err error) {
	if err := m.Pause(ctx); err != nil {
		return pages, err
	}
	// The VMM writes a sleep onto its last, whose other pages so stay in the cache.
	base, published := filepath.Join(m.slot.Dir, diffBase), filepath.Join(dir, vmm.MemoryFile)
	inPlace := sameFile(base, published)
	var memory *os.File
	if inPlace {
		memory, err = m.lendToJail(capturedMemory, published)
	} else {
		memory, err = m.createInJail(capturedMemory)
	}
	if err != nil {
		return pages, err
	}
	defer m.discard(capturedMemory, memory)
	state, err := m.createInJail(capturedState)
	if err != nil {
		return pages, err
	}
	defer m.discard(capturedState, state)

	// The capture itself touches every page that is dirty, so this comes first. It finds none
	// after a boot.
	var measuring sync.WaitGroup
	measuring.Go(func() { pages, _ = m.slot.Process.Pages(filepath.Join(m.jail, vmm.MemoryFile)) })
	kind, fresh := "Diff", sparse.Allocated(base) == 0
	if !inPlace {
		if err = cloneBase(memory, base); errors.Is(err, fs.ErrNotExist) {
			kind, err = "Full", nil
		}
	}
	if measuring.Wait(); err != nil {
		return pages, err
	}
	if err := os.RemoveAll(base); err != nil {
		return pages, err
	}
	if err := m.api.snapshot(ctx, kind, capturedMemory, capturedState); err != nil {
		return pages, err
	}
	if fresh {
		// All of the file has just been written, and so is cheap to read.
		if pages.Freed, pages.Touched, err = sparse.Survey(memory); err != nil {
			return pages, err
		}
	}
	err = errors.Join(punch(memory, pages.Freed), publish(filepath.Join(dir, vmm.StateFile), state))
	if !inPlace {
		_ = unix.Unlink(published) // if there is one
		err = errors.Join(err, publish(published, memory))
	}
	if err != nil {
		return pages, err
	}
	return pages, os.Link(published, base)
}

func sameFile(a, b string) bool {
	one, err := os.Stat(a)
	other, otherErr := os.Stat(b)
	return err == nil && otherErr == nil && os.SameFile(one, other)
}

// minHole is the least that is worth cutting a file for.
const minHole = 64 << 10

// punch makes holes of what a guest has freed, which Firecracker writes as zeros or leaves as it was.
func punch(memory *os.File, freed []sparse.Range) (err error) {
	for _, r := range freed {
		if err == nil && r.End-r.Start >= minHole {
			err = sparse.Punch(memory, r.Start, r.End-r.Start)
		}
	}
	return err
}

// publish gives a file that the VMM has written a name outside the jail, and so keeps its pages in
// the cache. If the VMM could still write to it, the name is that of a clone.
func publish(path string, f *os.File) error {
	if err := errors.Join(f.Chown(os.Geteuid(), os.Getegid()), f.Chmod(0o644)); err != nil {
		return err
	}
	// The kernel grants this lease only while nobody else has the file open or mapped.
	if _, err := unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_WRLCK); err != nil {
		return clone.To(path, f)
	}
	if _, err := unix.FcntlInt(f.Fd(), unix.F_SETLEASE, unix.F_UNLCK); err != nil {
		return os.NewSyscallError("fcntl", err)
	}
	return os.NewSyscallError("linkat", unix.Linkat(unix.AT_FDCWD, fmt.Sprint("/proc/self/fd/", f.Fd()), unix.AT_FDCWD, path, unix.AT_SYMLINK_FOLLOW))
}

// SaveSize goes by faults, since a page that the guest has given back stays dirty.
func (m *machine) SaveSize(memory int64, usage vmm.Usage) vmm.SaveSize {
	base := filepath.Join(m.slot.Dir, diffBase)
	if _, err := os.Stat(base); err != nil {
		return vmm.SaveSize{Written: memory + vmm.StateSize}
	}
	return vmm.SaveSize{Written: min(max(usage.Private, usage.Faulted), memory) + vmm.StateSize, Cloned: sparse.Allocated(base)}
}

func cloneBase(dst *os.File, path string) error {
	base, err := os.Open(path)
	if err != nil {
		return err
	}
	defer base.Close()
	if clone.Extents(base) > maxExtents {
		return clone.Rewrite(dst, base)
	}
	return clone.File(dst, base)
}

// createInJail makes an empty file for the VMM to write. The node goes on using
// the descriptor, because the VMM could point the name elsewhere.
func (m *machine) createInJail(name string) (*os.File, error) {
	path := filepath.Join(m.jail, name)
	if err := os.RemoveAll(path); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(path, os.O_RDWR|os.O_CREATE|os.O_EXCL, 0o600)
	if err != nil {
		return nil, err
	}
	if err := f.Chown(m.slot.UID, m.slot.UID); err != nil {
		m.discard(name, f)
		return nil, err
	}
	return f, nil
}

// lendToJail is createInJail for a file that exists.
func (m *machine) lendToJail(name, source string) (*os.File, error) {
	path := filepath.Join(m.jail, name)
	if err := errors.Join(os.RemoveAll(path), os.Link(source, path), os.Chown(source, m.slot.UID, m.slot.UID)); err != nil {
		return nil, err
	}
	return os.OpenFile(source, os.O_RDWR, 0)
}

// discard takes a file out of the jail, and from its user.
func (m *machine) discard(name string, f *os.File) {
	_ = f.Chown(os.Geteuid(), os.Getegid())
	_ = os.Remove(filepath.Join(m.jail, name))
	_ = f.Close()
}
