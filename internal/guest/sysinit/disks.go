package sysinit

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// listDisks returns the devices in the protocol's order, in which the first is read-only and the
// last is not.
func listDisks() ([]string, error) {
	devices, _ := filepath.Glob("/dev/vd?")
	if len(devices) != 2 && len(devices) != 2+protocol.Bays {
		return nil, fmt.Errorf("found %d virtio disks, but need a read-only and a writable one; the kernel must have virtio_mmio and virtio_blk", len(devices))
	}
	if blockAttribute(devices[0], "ro") == 0 {
		slices.Reverse(devices)
	}
	return devices, nil
}

func blockAttribute(device, name string) int64 {
	text, _ := os.ReadFile(filepath.Join("/sys/block", filepath.Base(device), name))
	n, _ := strconv.ParseInt(strings.TrimSpace(string(text)), 10, 64)
	return n
}

func findDisks() (image, private string, err error) {
	devices, err := listDisks()
	if err != nil {
		return "", "", err
	}
	return devices[0], devices[1], nil
}

// awaitSize allows for the interrupt by which the kernel hears of a disk's new size.
func awaitSize(ctx context.Context, device string, least int64) error {
	return await(ctx, changePatience, func() error {
		if size := blockAttribute(device, "size") * 512; size < least {
			return fmt.Errorf("%s has %d bytes, not %d", device, size, least)
		}
		return nil
	})
}

// AwaitBay returns the device of a bay that has been loaded.
func AwaitBay(ctx context.Context, index int) (string, error) {
	devices, err := listDisks()
	if err != nil {
		return "", err
	}
	if index >= len(devices)-2 {
		return "", fmt.Errorf("the guest has no bay %d", index)
	}
	return devices[2+index], awaitSize(ctx, devices[2+index], 1)
}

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

// Enter makes a volume the agent's root for good, and the place of its scratch files.
func (s *System) Enter(dir string) error {
	volume, err := unix.Open(dir, unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(volume)
	return errors.Join(unix.Dup3(volume, s.disk, unix.O_CLOEXEC), unix.Chdir(dir), unix.Chroot(dir))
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
