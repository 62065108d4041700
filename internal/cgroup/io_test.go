package cgroup

import (
	"io/fs"
	"slices"
	"testing"
	"testing/fstest"
)

func TestTheDisksUnderADevice(t *testing.T) {
	sys := fstest.MapFS{}
	for name, content := range map[string]string{
		"fs/cgroup/io.cost.qos":           "18:0 enable=1 ctrl=auto\n8:0 enable=0 ctrl=auto\n8:32 enable=1 ctrl=auto\n",
		"devices/pci/sda/dev":             "8:0\n",
		"devices/pci/sda/queue/scheduler": "[none] bfq\n",
		"devices/pci/sda/sda1/partition":  "1\n",
		"devices/pci/sdb/dev":             "8:16\n",
		"devices/pci/sdb/queue/scheduler": "none [bfq]\n",
		"devices/pci/sdc/dev":             "8:32\n",
	} {
		sys["sys/"+name] = &fstest.MapFile{Data: []byte(content)}
	}
	for name, target := range map[string]string{
		"dev/block/8:1":                   "../../devices/pci/sda/sda1",
		"dev/block/9:0":                   "../../devices/virtual/md0",
		"devices/virtual/md0/slaves/sda1": "../../../pci/sda/sda1",
		"devices/virtual/md0/slaves/sdb":  "../../../pci/sdb",
		"devices/virtual/md0/slaves/sdc":  "../../../pci/sdc",
	} {
		sys["sys/"+name] = &fstest.MapFile{Data: []byte(target), Mode: fs.ModeSymlink}
	}
	for number, want := range map[string][]Disk{
		"8:1":  {{"sda", "8:0", false}},
		"9:0":  {{"sda", "8:0", false}, {"sdb", "8:16", true}, {"sdc", "8:32", true}},
		"0:40": nil,
	} {
		if got := disksUnder(sys, "sys/dev/block/"+number); !slices.Equal(got, want) {
			t.Errorf("%s is on %v, want %v", number, got, want)
		}
	}
}
