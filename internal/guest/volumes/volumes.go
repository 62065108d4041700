// Package volumes mounts a guest's volumes, brings them to rest for a capture, and serves one to
// other guests.
package volumes

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/guest/sysinit"
)

// A Set is safe for concurrent use. The zero value has no volumes, and can mount none.
type Set struct {
	System *sysinit.System

	mu      sync.Mutex
	written []*mount // those that are not read-only
	shares  bool     // it has a shared one
}

type mount struct {
	// root stays open, so that it is reached whatever the workload mounts over it.
	root           *os.File
	shared, frozen bool
}

// Mount mounts a volume. One that nobody has owned yet becomes the user's.
func (s *Set) Mount(ctx context.Context, v *guestv1.Volume, uid, gid int) error {
	err := os.MkdirAll(v.Path, 0o755)
	if err == nil && v.Shared {
		err = s.mountShared(v)
	} else if err == nil {
		err = mountBay(ctx, v)
	}
	if err != nil {
		return fmt.Errorf("mount a volume at %s: %w", v.Path, err)
	}
	s.mu.Lock()
	s.shares = s.shares || v.Shared
	s.mu.Unlock()
	if v.ReadOnly {
		return nil
	}
	root, err := os.Open(v.Path)
	if err != nil {
		return err
	}
	s.mu.Lock()
	s.written = append(s.written, &mount{root: root, shared: v.Shared})
	s.mu.Unlock()
	return claim(root, uid, gid)
}

func flags(v *guestv1.Volume) uintptr {
	if v.ReadOnly {
		return unix.MS_NOATIME | unix.MS_RDONLY
	}
	return unix.MS_NOATIME
}

func mountBay(ctx context.Context, v *guestv1.Volume) error {
	device, err := sysinit.AwaitBay(ctx, int(v.Index))
	if err != nil {
		return err
	}
	if err := unix.Mount(device, v.Path, "ext4", flags(v), "noinit_itable"); err != nil || v.ReadOnly {
		return err
	}
	// Only a new volume has this folder, and `git clone` and `initdb` want an empty one.
	if unix.Rmdir(filepath.Join(v.Path, "lost+found")) == nil {
		return os.Chmod(v.Path, 0o777)
	}
	return nil
}

// claim is for Git, which distrusts a repository of somebody else's.
func claim(root *os.File, uid, gid int) error {
	var st unix.Stat_t
	if err := unix.Fstat(int(root.Fd()), &st); err != nil || uid == 0 || st.Uid != 0 || st.Mode&0o7777 != 0o777 {
		return err
	}
	return root.Chown(uid, gid)
}

// Sync writes out what is cached of the volumes. shared adds those, whose servers may keep it waiting.
func (s *Set) Sync(shared bool) (err error) {
	s.mu.Lock()
	written := slices.Clone(s.written)
	s.mu.Unlock()
	for _, m := range written {
		if m.shared && shared {
			_ = unix.Syncfs(int(m.root.Fd())) // a file that another guest has deleted is its writer's concern
		} else if !m.shared {
			err = errors.Join(err, os.NewSyscallError("sync a volume", unix.Syncfs(int(m.root.Fd()))))
		}
	}
	return err
}

// Freeze empties the journals of the volumes that are disks, and makes their writers wait for Thaw.
// A copy can then be mounted read-only.
func (s *Set) Freeze() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.written {
		if m.shared || m.frozen {
			continue
		}
		err := sysinit.Freeze(int(m.root.Fd()))
		if m.frozen = err == nil; err != nil && !errors.Is(err, unix.EBUSY) { // root in the workload has frozen it
			return fmt.Errorf("freeze a volume: %w", err)
		}
	}
	return nil
}

// Restored has the shared volumes connect anew.
func (s *Set) Restored() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.shares {
		s.System.ResetShares()
	}
}

// Thaw undoes Freeze.
func (s *Set) Thaw() (err error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, m := range s.written {
		if m.frozen {
			failure := sysinit.Thaw(int(m.root.Fd()))
			m.frozen, err = failure != nil, errors.Join(err, failure)
		}
	}
	return err
}
