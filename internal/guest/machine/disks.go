package machine

import (
	"errors"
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
