package rootfs_test

import (
	"encoding/hex"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/rootfs"
	"github.com/kilnvm/kiln/test/testenv"
	ti "github.com/kilnvm/kiln/test/testimage"
)

func must(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func build(t testing.TB, image string, opts rootfs.Options) (string, *rootfs.Image) {
	t.Helper()
	out := filepath.Join(t.TempDir(), "disk")
	im, err := rootfs.Build(t.Context(), image, out, opts)
	must(t, err)
	return out, im
}

func run(t testing.TB, program string, args ...string) string {
	t.Helper()
	out, err := exec.Command(testenv.Program(t, program), args...).CombinedOutput()
	if err != nil {
		t.Fatalf("%s %q: %v\n%.3000s", program, args, err, out)
	}
	return string(out)
}

func awkwardImage(t testing.TB) string {
	acl, err := hex.DecodeString("02000000" + "01000600ffffffff" + "02000400d2040000" + "04000400ffffffff" + "10000400ffffffff" + "20000000ffffffff")
	must(t, err)
	pad := strings.Repeat("v", 200)
	layer := ti.Layer{
		ti.Dir("./").Mode(0o750),
		ti.File("suid", "x").Mode(0o4755).Owner(100_000, 70_000).Capability(unix.CAP_NET_BIND_SERVICE),
		ti.Hardlink("again", "suid"), ti.FIFO("fifo"), ti.BlockDevice("block", 259, 70_000), ti.CharDevice("whiteout", 0, 0),
		ti.Symlink("long", strings.Repeat("t", 4095)), ti.Symlink("short", "x").Xattr("trusted.a", pad),
		ti.Dir("sticky").Mode(0o1777).Xattr("trusted.overlay.opaque", "y").Xattr("com.apple.x", "y"),
		ti.File("attrs", "").Xattr("user.zz", pad).Xattr("user.aaa", pad).Xattr("trusted.b", pad).Xattr("security.long", pad).Xattr("user.empty", ""),
		ti.File("acl", "").Xattr("system.posix_acl_access", string(acl)),
		ti.File("past", "").Time(time.Unix(-5, 0)), ti.File("future", "").Time(time.Unix(2_300_000_000, 7)),
		ti.File("lost+found", ""), ti.File("zeros", strings.Repeat("\x00", 3<<20)),
	}
	for i := range 40_000 { // more than one block group holds
		layer = append(layer, ti.File(fmt.Sprintf("many/é%d%s", i, pad[:i%200]), ""))
	}
	for _, n := range []int{1023, 1024, 1025, 2000} { // around the size at which an index starts
		for i := range n {
			layer = append(layer, ti.File(fmt.Sprintf("%d/%08d", n, i), ""))
		}
	}
	return ti.New(layer).Layout(t)
}

func TestDiskKeepsMetadata(t *testing.T) {
	testenv.Slow(t)
	disk, _ := build(t, awkwardImage(t), rootfs.Options{})
	if out := run(t, "e2fsck", "-fn", disk); strings.Contains(out, "? no") {
		t.Errorf("e2fsck would change the disk:\n%.3000s", out)
	}

	if !strings.Contains(run(t, "debugfs", "-R", "htree /many", disk), "Indirect levels: 1") {
		t.Error("the large directory has no index")
	}

	wantSameWhenWrittenAgain(t, disk)

	// Only Linux can say whether Linux reads the disk as we meant it.
	dir := t.TempDir()
	if out, err := exec.Command("mount", "-o", "loop,ro", disk, dir).CombinedOutput(); err != nil {
		t.Skipf("e2fsck passed, but the rest needs a loop mount: %v: %s", err, out)
	}
	defer run(t, "umount", dir)
	t.Chdir(dir)
	defer os.Chdir("/") //nolint:errcheck // only so that umount can work
	for command, want := range map[string]string{
		"stat -c %a . sticky":               "750 1777",
		"stat -c %a,%u,%g,%h again":         "4755,100000,70000,2",
		"stat -c %F,%t,%T block fifo":       "block special file,103,11170 fifo,0,0",
		"stat -c %.9Y past future":          "-5.000000000 2300000000.000000007",
		"stat -c %s long zeros":             "4095 3145728",
		"getcap suid":                       "suid cap_net_bind_service=ep",
		"find . -maxdepth 1 -name whiteout": "",
	} {
		argv := strings.Fields(command)
		if got := strings.Join(strings.Fields(run(t, argv[0], argv[1:]...)), " "); got != want {
			t.Errorf("%s = %q, want %q", command, got, want)
		}
	}
	for attr, want := range map[string]int{
		"attrs user.zz": 200, "attrs user.aaa": 200, "attrs trusted.b": 200, "attrs security.long": 200, "attrs user.empty": 0,
		"short trusted.a": 200, "acl system.posix_acl_access": 44, "sticky trusted.overlay.opaque": -1,
	} {
		file, name, _ := strings.Cut(attr, " ")
		if got, err := unix.Lgetxattr(file, name, nil); got != want {
			t.Errorf("%s has %d bytes (%v), want %d", attr, got, err, want)
		}
	}
	for dir, want := range map[string]int{"many": 40_000, "1024": 1024, "1025": 1025} {
		entries, err := os.ReadDir(dir)
		if len(entries) != want {
			t.Errorf("%s lists %d names: %v", dir, len(entries), err)
		}
		for _, e := range entries {
			_, err := e.Info()
			must(t, err)
		}
	}
}

func TestBlank(t *testing.T) {
	testenv.Slow(t)
	for _, size := range []int64{16 << 20, 1e9, 100 << 30} {
		disk := filepath.Join(t.TempDir(), "blank")
		must(t, rootfs.Blank(t.Context(), disk, size))
		run(t, "e2fsck", "-fn", disk)
		dump := strings.Join(strings.Fields(run(t, "dumpe2fs", disk)), " ")
		if !strings.Contains(dump, "has_journal") || !strings.Contains(dump, "Reserved block count: 0 ") {
			t.Errorf("want a journal and no reserved blocks: %.1000s", dump)
		}
		if zeroed, groups := strings.Count(dump, "ITABLE_ZEROED"), strings.Count(dump, ": (Blocks "); zeroed != groups || groups == 0 {
			t.Errorf("%d of %d inode tables are initialised", zeroed, groups)
		}
		var st unix.Stat_t
		must(t, unix.Stat(disk, &st))
		t.Logf("%d MiB: %d KiB allocated", size>>20, st.Blocks/2)
		if st.Size != size&^4095 || st.Blocks*512 > 2<<20 {
			t.Errorf("a disk of %d bytes has %d, and takes %d", size, st.Size, st.Blocks*512)
		}
	}
}
