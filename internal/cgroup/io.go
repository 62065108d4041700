package cgroup

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"
)

// FullIOWeight is the greatest weight that both iocost and BFQ take.
const FullIOWeight = 1000

// SetIOWeight gives the group its share of a busy disk. The kernel has a file for each of the two
// ways to weigh that it was built with, which may be none.
func (g Group) SetIOWeight(weight int) {
	_, _ = g.Set("io.weight", weight), g.Set("io.bfq.weight", weight)
}

// IOStat changes whenever the group's members read or write a disk.
func (g Group) IOStat() string { return g.read("io.stat") }

// A Disk is a block device with a queue of requests, which is where weights apply.
type Disk struct {
	Name   string // nvme0n1
	Number string // 259:0
	// Weighs says that it has iocost or BFQ. With neither, weights do nothing.
	Weighs bool
}

// CostFile turns iocost on for a disk, when given its CostSetting.
const CostFile = mountPoint + "/io.cost.qos"

// CostSetting leaves the kernel to choose a model of the disk, and to scale it to what it sees.
func (d Disk) CostSetting() string { return d.Number + " enable=1" }

// DisksOf finds the disks that a folder is on. There are none if its file system names no
// device, as Btrfs and those in memory do not.
func DisksOf(dir string) []Disk {
	var stat unix.Stat_t
	if unix.Stat(dir, &stat) != nil {
		return nil
	}
	return disksUnder(os.DirFS("/"), fmt.Sprintf("sys/dev/block/%d:%d", unix.Major(stat.Dev), unix.Minor(stat.Dev)))
}

// disksUnder follows a link of sysfs to a device, and from a partition or an array to its disks.
func disksUnder(sys fs.FS, link string) (disks []Disk) {
	target, err := fs.ReadLink(sys, link)
	if err != nil {
		return nil
	}
	device := path.Join(path.Dir(link), target)
	read := func(name string) string {
		content, _ := fs.ReadFile(sys, name)
		return strings.TrimSpace(string(content))
	}
	if read(device+"/partition") != "" {
		device = path.Dir(device)
	}
	if members, _ := fs.Glob(sys, device+"/slaves/*"); members != nil {
		for _, member := range members {
			disks = append(disks, disksUnder(sys, member)...)
		}
		return slices.Compact(disks)
	}
	d := Disk{Name: path.Base(device), Number: read(device + "/dev")}
	d.Weighs = strings.Contains(read(device+"/queue/scheduler"), "[bfq]") || strings.Contains("\n"+read(CostFile[1:]), "\n"+d.CostSetting())
	return []Disk{d}
}

// WeighIO turns iocost on for the disks of a folder on which weights do nothing. That holds for
// the whole host until it restarts.
func WeighIO(dir string) error {
	for _, d := range DisksOf(dir) {
		if d.Weighs {
			continue
		}
		if err := Group(mountPoint).Set(path.Base(CostFile), d.CostSetting()); err != nil {
			return fmt.Errorf("turn on iocost for %s: %w", d.Name, err)
		}
	}
	return nil
}
