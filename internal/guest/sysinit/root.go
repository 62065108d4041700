package sysinit

import (
	"context"
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

const (
	noDevices = unix.MS_NOSUID | unix.MS_NODEV
	inert     = noDevices | unix.MS_NOEXEC
)

type mount struct {
	source, target, kind string
	flags                uintptr
	options              string
}

var kernelMounts = []mount{
	{"proc", "/proc", "proc", inert, ""},
	{"sysfs", "/sys", "sysfs", inert, ""},
	{"devtmpfs", "/dev", "devtmpfs", unix.MS_NOSUID, "mode=755,size=1m"},
}

func mountAll(mounts []mount) error {
	for _, m := range mounts {
		if err := forceRealDir(m.target, 0o755); err != nil {
			return err
		}
		if err := unix.Mount(m.source, m.target, m.kind, m.flags, m.options); err != nil {
			return fmt.Errorf("mount %s (%s) at %s: %w", m.source, m.kind, m.target, err)
		}
	}
	return nil
}

// enterRoot joins the disks and makes them the root. It returns the top folder
// of the private disk, which no path leads to any more.
func enterRoot() (int, error) {
	var image, private string
	err := await(context.Background(), devicePatience, func() (err error) {
		image, private, err = findDisks()
		return err
	})
	if err != nil {
		return 0, err
	}
	// Mounting replays the journal of a disk that lost power. noinit_itable
	// keeps the kernel from filling the sparse file with zeros.
	if err := mountAll([]mount{{image, "/image", "ext4", unix.MS_RDONLY, ""}}); err != nil {
		return 0, fmt.Errorf("the image is unusable: %w", err)
	}
	if err := growUnmounted(private); err != nil {
		return 0, fmt.Errorf("the private disk cannot grow: %w", err)
	}
	if err := mountAll([]mount{{private, "/private", "ext4", unix.MS_NOATIME, "noinit_itable"}}); err != nil {
		return 0, fmt.Errorf("the private disk is unusable: %w", err)
	}
	disk, err := unix.Open("/private", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if err != nil {
		return 0, fmt.Errorf("open the private disk: %w", err)
	}
	// An overlay that cannot write as it is mounted becomes read-only, and then
	// nobody could clean up a full disk.
	if unix.Unlinkat(disk, ballast, 0) == nil {
		_ = unix.Syncfs(disk) // blocks are free only once the journal says so
	}
	if err := errors.Join(makeUpper("/private/upper", "/image"), os.MkdirAll("/private/work", 0o700)); err != nil {
		return 0, err
	}
	// Without these options, renaming an image's folder fails and hard links split.
	const options = "lowerdir=/image,upperdir=/private/upper,workdir=/private/work,redirect_dir=on,index=on,metacopy=off"
	if err := mountAll([]mount{{"overlay", "/merged", "overlay", unix.MS_NOATIME, options}}); errors.Is(err, unix.ESTALE) {
		return 0, fmt.Errorf("the private disk belongs to another image: %w", err)
	} else if err != nil {
		return 0, err
	}
	// After a mere chroot, runc could not pivot and user namespaces are refused.
	if err := os.Chdir("/merged"); err != nil {
		return 0, err
	}
	if err := unix.Mount(".", "/", "", unix.MS_MOVE, ""); err != nil {
		return 0, fmt.Errorf("move the root: %w", err)
	}
	if err := unix.Chroot("."); err != nil {
		return 0, fmt.Errorf("enter the root: %w", err)
	}
	return disk, os.Chdir("/")
}

// ballast is a file on the private disk that holds space for the next boot.
const (
	ballast     = "ballast"
	ballastSize = 256 << 10
)

func reserveSpace(disk int) {
	if fd, err := unix.Openat(disk, ballast, unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o600); err == nil {
		_ = unix.Fallocate(fd, 0, 0, ballastSize) // a full disk gives what it can
		unix.Close(fd)
	}
}

// makeUpper creates the overlay's upper folder, which lends / its mode and owner.
func makeUpper(upper, lower string) error {
	if err := os.Mkdir(upper, 0o755); errors.Is(err, os.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	var st unix.Stat_t
	if err := unix.Stat(lower, &st); err != nil {
		return err
	}
	return errors.Join(unix.Chown(upper, int(st.Uid), int(st.Gid)), unix.Chmod(upper, st.Mode&0o7777|0o555))
}
