package hardware

import (
	"errors"
	"strings"
	"testing"
	"testing/fstest"
	"time"
	"unsafe"
)

func TestWhatIsWrongIsSaid(t *testing.T) {
	files := fstest.MapFS{}
	for line := range strings.Lines(`sys/block/md0/md/level=raid1
sys/block/md0/md/raid_disks=2
sys/block/md0/md/sync_completed=25 / 100
sys/block/md0/md/dev-sda1/state=in_sync
sys/block/md0/md/dev-sda1/block/dev=8:1
sys/block/md0/md/dev-sdb1/state=faulty,write_error
sys/block/md0/md/dev-sdb1/block/dev=8:17
sys/block/md0/md/dev-sdc1/state=spare
sys/block/md0/md/dev-sdc1/block/dev=8:33
sys/block/sdb/dev=8:16
sys/block/sdb/sdb1/dev=8:17
run/udev/data/b8:16=E:ID_SERIAL=Maker_S123
sys/block/md1/md/raid_disks=2
sys/block/md1/md/dev-sdd1/state=in_sync
sys/block/md1/md/dev-sdd1/block/dev=8:49
sys/block/md1/md/dev-sde1/state=in_sync
sys/block/md2/md/raid_disks=1
sys/block/md2/md/sync_completed=1 / 2
sys/block/md2/md/dev-sdf1/state=in_sync
sys/block/md2/md/dev-sdf1/block/dev=8:81
sys/class/nvme/nvme0/serial=N0
sys/class/nvme/nvme1/serial=N1
sys/class/nvme/nvme2/serial=N2
sys/class/nvme/nvme3/serial=N3
sys/devices/system/edac/mc/mc0/ce_count=3
sys/devices/system/edac/mc/mc1/ce_count=4
sys/devices/system/edac/mc/mc1/ue_count=1
`) {
		name, content, _ := strings.Cut(line, "=")
		files[name] = &fstest.MapFile{Data: []byte(content)}
	}
	for i, log := range []string{"Kernel panic - not syncing: the first", "\xffKernel panic - not syncing: the last\nmore", "Oops, which was no panic"} {
		files[panicsDir+"/"+"bac"[i:][:1]+"/001/dmesg.txt"] = &fstest.MapFile{Data: []byte(log), ModTime: time.Unix(int64(i), 0)}
	}
	h := host{files, func(controller string) ([]byte, error) {
		log := make([]byte, 512)
		switch controller {
		case "nvme0":
			log[5], log[160] = 89, 2
		case "nvme1":
			log[5] = 90
		case "nvme2":
			log[0] = 1<<0 | 1<<3
		default:
			return nil, errors.New("it does not answer")
		}
		return log, nil
	}}.read()

	want := []string{
		"md0 has 1 of 2 members working; failed: sdb1 (Maker_S123); 25% rebuilt", "md1 has 1 of 2 members working; failed: sde1",
		"N1) has had 90%", "N2) says that its spare blocks are running out, and it has become read-only", "7 corrected and 1 uncorrected",
	}
	got := Warnings(h)
	if len(got) != len(want) {
		t.Fatalf("the warnings are %q", got)
	}
	for i := range want {
		if !strings.Contains(got[i], want[i]) {
			t.Errorf("got %q, want %q in it", got[i], want[i])
		}
	}
	if len(h.Drives) != 3 || h.Drives[0].MediaErrors != 2 || h.LastPanic.Reason != "the last" {
		t.Errorf("got %+v, with %+v", h, h.LastPanic)
	}
	if bare := (host{files: fstest.MapFS{}}).read(); Warnings(bare) != nil || bare.MemoryErrors != nil || bare.LastPanic != nil {
		t.Errorf("a host that tells nothing gives %+v", bare)
	}
}

func TestTheCommandIsTheKernels(t *testing.T) {
	var c adminCommand
	if got := [...]uintptr{unsafe.Sizeof(c), unsafe.Offsetof(c.address), unsafe.Offsetof(c.word10)}; got != [...]uintptr{72, 24, 40} {
		t.Errorf("its size and offsets are %v", got)
	}
}
