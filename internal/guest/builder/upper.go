package builder

import (
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/layer"
)

// completeUpper makes an overlay's upper folder tell the whole change. As it is, the folder
// lacks what a renamed folder holds, and the other names of a changed file that has
// hard links. Touching those in the merged view has the kernel copy them up.
func completeUpper(upper string) error {
	var renamed []string
	err := filepath.WalkDir(upper, func(file string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		name := strings.TrimPrefix(file, upper)
		if strings.HasPrefix(entry.Name(), layer.WhiteoutPrefix) {
			return fmt.Errorf("the step made %s, but no name in an image can start with %q", name, layer.WhiteoutPrefix)
		}
		if entry.IsDir() {
			if _, err := unix.Lgetxattr(file, layer.OverlayXattr+"redirect", nil); err == nil {
				renamed = append(renamed, rootDir+name)
			}
		}
		return nil
	})
	if err != nil {
		return err
	}
	for _, dir := range renamed {
		if err := copyUp(dir, func(*unix.Stat_t) bool { return true }); err != nil {
			return err
		}
	}

	// The index has one more link to each such file. The merged view gives it another
	// inode number, but the same size and time of change.
	type version struct {
		size    int64
		changed unix.Timespec
	}
	linked := map[version]bool{}
	index := filepath.Join(foldersDir, workDir, "index")
	entries, _ := os.ReadDir(index) // an overlay that could not have one has split the links
	for _, entry := range entries {
		var st unix.Stat_t
		if unix.Lstat(filepath.Join(index, entry.Name()), &st) == nil && !entry.IsDir() && !strings.HasPrefix(entry.Name(), "#") {
			linked[version{st.Size, st.Ctim}] = true
		}
	}
	if len(linked) == 0 {
		return nil
	}
	return copyUp(rootDir, func(st *unix.Stat_t) bool { return linked[version{st.Size, st.Ctim}] })
}

// copyUp chooses all before it touches any, since a touch changes what wanted sees.
func copyUp(dir string, wanted func(*unix.Stat_t) bool) error {
	times := map[string]unix.Timespec{}
	err := filepath.WalkDir(dir, func(file string, _ fs.DirEntry, err error) error {
		var st unix.Stat_t
		if err == nil && unix.Lstat(file, &st) == nil && wanted(&st) {
			times[file] = st.Mtim
		}
		return err
	})
	if err != nil {
		return err
	}
	for file, modified := range times {
		if err := layer.Touch(file, modified); err != nil {
			return &fs.PathError{Op: "copy", Path: strings.TrimPrefix(file, rootDir), Err: err}
		}
	}
	return nil
}
