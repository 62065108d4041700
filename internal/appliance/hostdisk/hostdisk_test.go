package hostdisk

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/diskfs/go-diskfs/partition/gpt"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func newDisk(t *testing.T, sector int64) (Disk, *os.File) {
	d := Disk{Path: filepath.Join(t.TempDir(), "disk"), Size: 16 << 30, Sector: sector}
	f, err := os.Create(d.Path)
	must(t, err)
	t.Cleanup(func() { _ = f.Close() })
	must(t, f.Truncate(d.Size))
	return d, f
}

func newSystem(t *testing.T) System {
	s := System{Root: filepath.Join(t.TempDir(), "root"), ESP: map[string][]byte{
		"EFI/BOOT/BOOTX64.EFI":         bytes.Repeat([]byte("loader"), 10_000),
		"EFI/kiln/a.efi":               []byte("kernel"),
		"kiln/host.toml":               []byte("config"),
		"loader/entries/kiln-1-a.conf": []byte("entry"),
	}}
	must(t, os.WriteFile(s.Root, []byte("the root"), 0o600))
	return s
}

func put(t *testing.T, f *os.File, offset int64, text string) {
	_, err := f.WriteAt([]byte(text), offset)
	must(t, err)
}

func has(f *os.File, offset int64, text string) bool {
	got := make([]byte, len(text))
	_, _ = f.ReadAt(got, offset)
	return string(got) == text
}

func tool(t *testing.T, name string, args ...string) string {
	t.Helper()
	if _, err := exec.LookPath(name); err != nil {
		t.Skip(name + " is not installed")
	}
	out, err := exec.Command(name, args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s: %v\n%s", name, err, out)
	}
	return string(out)
}

func TestOtherToolsReadWhatIsInstalled(t *testing.T) {
	for _, sector := range []int64{512, 4096} {
		t.Run(fmt.Sprint(sector), func(t *testing.T) {
			d, f := newDisk(t, sector)
			s := newSystem(t)
			must(t, s.Install(d, false))
			table, err := gpt.Read(f, int(sector), int(sector))
			must(t, err)
			if !has(f, int64(table.Partitions[1].Start)*sector, "the root") {
				t.Error("slot a lacks the root")
			}
			if out := tool(t, "partx", "--noheadings", "--raw", "-o", "NAME,SIZE", "--sector-size", fmt.Sprint(sector), d.Path); sector == 512 && out != "esp 512M\nkiln-a 2G\nkiln-b 2G\n" {
				t.Errorf("partx sees %q", out)
			}
			esp, out := newDisk(t, sector)
			_, err = io.Copy(out, io.NewSectionReader(f, espStart, 8*mib))
			must(t, errors.Join(err, out.Truncate(espSize)))
			tool(t, "fsck.vfat", "-n", esp.Path)
			for name, want := range s.ESP {
				if got := tool(t, "mtype", "-i", esp.Path, "::"+name); got != string(want) {
					t.Errorf("%s holds %.20q", name, got)
				}
			}
		})
	}
}

func TestDisksWithDataAreLeftAlone(t *testing.T) {
	for name, offset := range map[string]int64{"MBR": 510, "ext4": 1080, "Btrfs": 65600, "RAID 1.0": 16<<30 - 8192} {
		t.Run(name, func(t *testing.T) {
			d, f := newDisk(t, 512)
			put(t, f, offset, "magic")
			if err := newSystem(t).Install(d, false); !errors.Is(err, ErrHoldsData) {
				t.Errorf("Install: %v", err)
			}
			if err := checkUsable(d); err == nil || !strings.Contains(err.Error(), "holds data") {
				t.Errorf("checkUsable: %v", err)
			}
			if !has(f, offset, "magic") || has(f, slotStart, "the root") {
				t.Error("the disk was written")
			}
		})
	}
}

func TestANewImageKeepsTheDataAndAWipeDoesNot(t *testing.T) {
	const driveStart = 16<<30 - 64*mib
	for name, c := range map[string]struct {
		marks       map[int64]string
		kind        gpt.Type
		configDrive bool
	}{
		"XFS":           {map[int64]string{0: "XFSB", 108: dataLabel}, dataType, false},
		"LUKS":          {map[int64]string{0: "LUKS\xba\xbe", 24: dataLabel}, dataType, true},
		"half a mirror": {map[int64]string{4096: "\xfc\x4e\x2b\xa9", 4128: arrayName}, memberType, true},
	} {
		t.Run(name, func(t *testing.T) {
			d, f := newDisk(t, 512)
			s := newSystem(t)
			for offset, mark := range c.marks {
				put(t, f, dataStart+offset, mark)
			}
			must(t, s.write(f, ImageSize, 512))
			before, err := gpt.Read(f, 512, 512)
			must(t, err)
			if c.configDrive {
				must(t, writeTable(f, d.Size, 512, before.GUID, append(before.Partitions, partition(4, "config-2", gpt.LinuxFilesystem, driveStart, 63*mib, 512))))
			}
			if kept, err := relistData(f, d.Size, 512); !kept || err != nil {
				t.Fatalf("kept = %v, %v", kept, err)
			}
			after, err := gpt.Read(f, 512, 512)
			must(t, errors.Join(err, after.Verify(f, uint64(d.Size))))
			data, end := after.Partitions[len(after.Partitions)-1], after.LastDataSector()
			if c.configDrive {
				end = driveStart/512 - 1
			}
			if data.Start*512 != dataStart || data.End != end || data.Type != c.kind || after.Partitions[0].GUID != before.Partitions[0].GUID {
				t.Errorf("the table is now %+v, with %+v", after, data)
			}
			if _, err := relistData(f, d.Size, 512); err == nil {
				t.Error("the data partition was listed twice")
			}

			must(t, s.Install(d, true))
			if kept, err := relistData(f, d.Size, 512); kept || err != nil {
				t.Fatalf("after a wipe, kept = %v, %v", kept, err)
			}
		})
	}
}

// rack has a word for what some disks hold, as in "second=data". That is a system, data, or a
// member of the array that the word names.
func rack(holdings ...string) []Disk {
	disks := []Disk{
		{Path: "/dev/system", Size: 8 << 40},
		{Path: "/dev/sata", Size: 4 << 40, Transport: "sata", Model: "ST4000 NM  "},
		{Path: "/dev/second", Size: 2 << 40, Transport: "nvme", Serial: "S2"},
		{Path: "/dev/first", Size: 2 << 40, Transport: "nvme", Serial: "S1"},
	}
	for _, holding := range append([]string{"system=system"}, holdings...) {
		name, what, _ := strings.Cut(holding, "=")
		d := &disks[slices.Index(paths(disks), "/dev/"+name)]
		switch slot := (Disk{PartType: string(slotType)}); what {
		case "system":
			d.Partitions = []Disk{{}, slot, slot}
		case "data", "":
			d.Partitions = append(d.Partitions, Disk{PartType: strings.ToLower(string(dataType))})
		default:
			d.Partitions = append(d.Partitions, Disk{Path: d.Path + "1", PartType: string(memberType), FileSystem: "linux_raid_member", UUID: what})
		}
	}
	return disks
}

func wantPlace(t *testing.T, data Data, disks []Disk, want string) {
	t.Helper()
	p, err := data.place(disks, "/dev/system")
	got := strings.Join(paths(append(p.disks, p.members...)), " ")
	if (err != nil || got != want) && (err == nil || want[0] == '/' || !strings.Contains(err.Error(), want)) {
		t.Errorf("%+v gives %q, %v; want %s", data, got, err, want)
	}
}

func TestWhichDisksAreJoined(t *testing.T) {
	nvme, twin := Data{Disk: "transport=nvme", RAID: Mirror}, Data{Mirror: "transport=sata"}
	for _, c := range []struct {
		data  Data
		disks []Disk
		want  string
	}{
		{nvme, rack(), "/dev/first /dev/second"},
		{Data{Disk: "largest", RAID: Stripe, Count: 2}, rack(), "/dev/sata /dev/first"},
		{Data{Disk: "size>=1T", RAID: Stripe, Mirror: "transport=sata"}, rack(), "/dev/first /dev/second"},
		{Data{Disk: "size>=1T", RAID: Stripe, Count: 2}, rack(), "narrow it to 2"},
		{Data{Disk: "size>=1T", RAID: Stripe, Count: 4}, rack(), "it takes 4"},
		{Data{Disk: "serial=S1", RAID: Mirror}, rack(), "it takes 2"},
		{twin, rack(), "/dev/system /dev/sata"},
		{twin, rack("sata=data"), "[system] mirror: no disk matches"},

		// What exists is never passed over, whatever the config has come to say.
		{nvme, rack("first=data"), "/dev/first"},
		{nvme, rack("first=ours"), "/dev/first1"},
		{nvme, rack("first=ours", "sata=ours"), "/dev/sata1 /dev/first1"},
		{nvme, rack("first=ours", "second=theirs"), "several disks hold"},
		{nvme, rack("first=ours", "second=data"), "several disks hold"},
		{Data{Disk: "largest"}, rack("first=ours", "second=ours"), "/dev/second1 /dev/first1"},
		{Data{Unknown: true}, rack("first=ours", "second=ours"), "/dev/second1 /dev/first1"},
		{Data{}, rack("system=ours", "sata=system", "sata=ours"), "/dev/system1 /dev/sata1"},
		{twin, rack("sata=system", "sata=ours"), "/dev/sata1"},
		{twin, rack("sata=system", "sata=data"), "/dev/sata"},
		{twin, rack("system=ours", "sata=system", "sata=theirs"), "/dev/system1"},
		{twin, rack("system=data", "sata=system", "sata=theirs"), "/dev/system"},
	} {
		wantPlace(t, c.data, c.disks, c.want)
	}
}

func TestWhereTheDataGoes(t *testing.T) {
	for _, c := range []struct {
		rule  string
		disks []Disk
		want  string
	}{
		{"", rack(), "/dev/system"},
		{"largest", rack(), "/dev/sata"},
		{"largest", rack("second"), "/dev/second"},
		{"largest", rack("system"), "/dev/system"},
		{"largest", rack("first", "second"), "several disks hold"},
		{"smallest", rack(), "/dev/first"},
		{" size >= 3T ", rack(), "/dev/sata"},
		{"size<=2T,serial=?2", rack(), "/dev/second"},
		{"model=st4000 nm", rack("first"), "/dev/sata"},
		{"/dev/second", rack(), "/dev/second"},
		{"/dev/system", rack(), "no disk matches"},
		{"transport=nvme", rack(), "matches several"},
		{"biggest", rack(), "not a term"},
		{"largest,", rack(), "not a term"},
		{"model=", rack(), "not a term"},
		{"model=[", rack(), "not a pattern"},
		{"size>=big", rack(), "not a size"},
		{"largest, smallest", rack(), "only once"},
	} {
		wantPlace(t, Data{Disk: c.rule}, c.disks, c.want)
	}
}
