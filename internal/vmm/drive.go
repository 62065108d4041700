package vmm

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// A Drive is one of a machine's block devices. Device state records its ID and its file's name, so
// those never change.
type Drive struct {
	ID, File string
	ReadOnly bool
}

// MaxDrive is the size of the largest private disk or volume.
const MaxDrive = 4 << 40

// Every machine has these two drives.
var (
	BaseDrive    = Drive{ID: "base", File: BaseFile, ReadOnly: true}
	PrivateDrive = Drive{ID: "disk", File: DiskFile}
)

// Bays are the drives for volumes, numbered as the guest protocol has them. No VMM can add a drive to
// a restored guest, or make one read-only, so both kinds are there from the boot on. A bay is
// *loaded* if its file is in the machine's folder, and else empty.
var Bays = func() (bays []Drive) {
	for i := range protocol.Bays {
		bays = append(bays, Drive{ID: fmt.Sprint("volume", i), File: fmt.Sprintf("volume-%d.ext4", i), ReadOnly: i < protocol.ReadOnlyBays})
	}
	return bays
}()

var allDrives = append([]Drive{BaseDrive, PrivateDrive}, Bays...)

// DriveOf returns the drive that a file of that name belongs in.
func DriveOf(file string) (Drive, bool) {
	i := slices.IndexFunc(allDrives, func(d Drive) bool { return d.File == file })
	if i < 0 {
		return Drive{}, false
	}
	return allDrives[i], true
}

// DrivesIn lists the drives whose files a folder has. One that cannot be looked up is listed too, so
// that a copy fails instead of leaving it out.
func DrivesIn(dir string) []Drive {
	return slices.DeleteFunc(slices.Clone(allDrives), func(d Drive) bool {
		_, err := os.Lstat(filepath.Join(dir, d.File))
		return errors.Is(err, fs.ErrNotExist)
	})
}

// WritableFiles gives the paths in a folder of those drives that a guest can write.
func WritableFiles(dir string, drives []Drive) (paths []string) {
	for _, d := range drives {
		if !d.ReadOnly {
			paths = append(paths, filepath.Join(dir, d.File))
		}
	}
	return paths
}

// IsShared reports that a file never changes, so that all its users hold hard links to one copy.
func IsShared(file string) bool {
	d, _ := DriveOf(file)
	return d.ReadOnly || slices.Contains(SharedFiles, file)
}
