package doctor

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/clone"
)

const (
	// minimumSpace is about what the default template and one sandbox take.
	minimumSpace = 2 << 30
	lowSpace     = 10 << 30
)

// nearestExisting returns dir, or else the ancestor that it would be made in.
func nearestExisting(dir string) string {
	dir, _ = filepath.Abs(dir)
	for {
		if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || dir == filepath.Dir(dir) {
			return dir
		}
		dir = filepath.Dir(dir)
	}
}

func checkReflink(dataDir string) Finding {
	dir := nearestExisting(dataDir)
	err := clone.Probe(dir)
	if denied, ok := errors.AsType[*fs.PathError](err); ok {
		return fail(fmt.Sprintf("cannot write in %s: %v", dir, denied.Err), "the node cannot keep its state", "choose a writable folder with --data-dir")
	}
	if err != nil {
		return warn(fmt.Sprintf("%s cannot clone files: %v", dir, err),
			"disks and memory files are copied, which takes more time and space", "put the data folder on XFS or Btrfs")
	}
	return ok(dir + " can clone files")
}

func checkSpace(dataDir string) Finding {
	dir := nearestExisting(dataDir)
	var stat unix.Statfs_t
	if err := unix.Statfs(dir, &stat); err != nil {
		return warn(fmt.Sprintf("cannot measure %s: %v", dir, err), "the free space is unknown", "choose another folder with --data-dir")
	}
	return gradeSpace(dir, stat.Bavail*uint64(stat.Bsize))
}

func gradeSpace(dir string, free uint64) Finding {
	const remedy = "free some space, or choose a larger disk with --data-dir"
	found := fmt.Sprintf("%.1f GiB free in %s", float64(free)/(1<<30), dir)
	switch {
	case free < minimumSpace:
		return fail(found, "there is no room for a template and its sandboxes", remedy)
	case free < lowSpace:
		return warn(found, "there is room for few templates and sandboxes", remedy)
	}
	return ok(found)
}

func checkIOWeights(sys fs.FS, disks []cgroup.Disk) Finding {
	const cost = "a tenant that keeps the disk busy slows the others, up to each sandbox's own limit"
	if !slices.Contains(strings.Fields(setting(sys, "sys/fs/cgroup/cgroup.controllers")), "io") {
		return warn("there is no io controller of cgroup v2", cost, "boot with cgroup v2, and a kernel that has CONFIG_BLK_CGROUP_IOCOST")
	}
	if len(disks) == 0 {
		return warn("the data folder's file system names no disk", cost, "put the data folder on XFS")
	}
	var names, commands []string
	for _, d := range disks {
		if !d.Weighs {
			names, commands = append(names, d.Name), append(commands, fmt.Sprintf("echo %s > %s", d.CostSetting(), cgroup.CostFile))
		}
	}
	if names != nil {
		return warn("neither iocost nor BFQ is on for "+strings.Join(names, ", "), cost, "at each boot: "+strings.Join(commands, "; "))
	}
	return ok("the data folder's disks have iocost or BFQ")
}
