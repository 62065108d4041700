package sysinit

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// MountDisks shows the two disks that the root is made of, each by itself, in folders
// that it creates. It does nothing if they exist.
func MountDisks(imageDir, privateDir string) error {
	if _, err := os.Lstat(privateDir); !errors.Is(err, os.ErrNotExist) {
		return err
	}
	image, private, err := findDisks()
	if err != nil {
		return err
	}
	return mountAll([]mount{
		{image, imageDir, "ext4", unix.MS_RDONLY, ""},
		{private, privateDir, "ext4", unix.MS_NOATIME, ""},
	})
}

// Scratch returns an empty file on the private disk. It has no name, so the workload
// cannot see it, and it is gone once it is closed or the guest has stopped.
func (s *System) Scratch() (*os.File, error) {
	fd, err := unix.Openat(s.disk, ".", unix.O_TMPFILE|unix.O_RDWR|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return nil, fmt.Errorf("make a scratch file: %w", err)
	}
	return os.NewFile(uintptr(fd), "scratch"), nil
}
