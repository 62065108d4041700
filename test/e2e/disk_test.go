package e2e

import (
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/rootfs"
	"github.com/kilnvm/kiln/test/testenv"
)

// smallDisk mounts an empty ext4 of 1 GiB until the test ends. remount takes it off and
// puts it back.
func smallDisk(t *testing.T) (dir string, remount func()) {
	image, dir := filepath.Join(t.TempDir(), "disk"), t.TempDir()
	check(t, rootfs.Blank(t.Context(), image, 1<<30))
	mount := func() ([]byte, error) { return exec.Command("mount", "-o", "loop", image, dir).CombinedOutput() }
	if output, err := mount(); err != nil {
		if os.Getenv("KILN_TEST_LAB") != "" {
			t.Fatalf("mount: %v\n%s", err, output)
		}
		t.Skipf("a small disk needs root and a loop device: %s", output)
	}
	t.Cleanup(func() { check(t, unix.Unmount(dir, unix.MNT_DETACH)) })
	return dir, func() {
		eventually(t, func() error { return unix.Unmount(dir, 0) })
		must(mount())(t)
	}
}

// fill makes a file, in place of any before it, that leaves so much of its disk free.
func fill(t testing.TB, path string, free int64) {
	_ = os.Remove(path)
	f := must(os.Create(path))(t)
	defer f.Close()
	check(t, unix.Syncfs(int(f.Fd())))
	var fs unix.Statfs_t
	check(t, unix.Fstatfs(int(f.Fd()), &fs))
	if err := unix.Fallocate(int(f.Fd()), 0, 0, int64(fs.Bavail)*fs.Bsize-free); !errors.Is(err, unix.ENOSPC) {
		check(t, err)
	}
}

func TestAFullDisk(t *testing.T) {
	testenv.Guests(t)
	testenv.Slow(t)
	config := fmt.Sprintf("store = 'file://%s'\n", t.TempDir()) + smallSandboxes + "[admission]\ncpu_overcommit = 100\n"
	dir, _ := smallDisk(t)
	// With next to no reserve, small writes really fail instead of being refused.
	n := newNode(t, config+"disk_reserve = '1'\n")
	n.dataDir = filepath.Join(dir, "data")
	n.start(t)
	n.bakeBusybox(t)
	filler := filepath.Join(dir, "filler")
	leave := func(free int64) { fill(t, filler, free) }

	b, doomed := n.create(t, api.CreateRequest{}), n.create(t, api.CreateRequest{})
	b.startKeeper("before")
	b.sh(tellKeeper("kept") + "; sync")
	leave(1 << 20)
	wantError(t, failure(n.Pause(t.Context(), b.ID, api.PauseRequest{})), api.CodeDiskPressure)
	wantError(t, failure(n.Fork(t.Context(), b.ID, api.ForkRequest{})), api.CodeDiskPressure)
	leave(0)
	wantError(t, failure(n.CreateSandbox(t.Context(), api.CreateRequest{Template: busybox})), api.CodeDiskPressure)
	n.stop(syscall.SIGKILL)
	n.start(t)
	doomed.delete()
	check(t, os.Remove(filler))
	n.wantNoStrays(t)
	b.pause(stored)

	// When the disk runs low, the local copy of what is stored makes way.
	n.restartWith(t, config+"disk_reserve = '200MiB'\n")
	snapshot := n.onlySnapshot(t)
	leave(300 << 20)
	eventually(t, func() error {
		if _, err := os.Stat(snapshot); err == nil {
			return errors.New("the local copy is not evicted")
		}
		return nil
	})
	check(t, os.Remove(filler))
	b.resume()
	b.expect(askKeeper, "kept")
}

// cutPower makes a file system drop all that it has not yet written, its journal too.
func cutPower(t *testing.T, dir string) {
	const shutdown, noLogFlush = 0x8004587d, 2 // EXT4_IOC_SHUTDOWN and its flag
	root := must(os.Open(dir))(t)
	defer root.Close()
	check(t, unix.IoctlSetPointerInt(int(root.Fd()), shutdown, noLogFlush))
}

func TestAPowerCut(t *testing.T) {
	testenv.Guests(t)
	testenv.Slow(t)
	dir, remount := smallDisk(t)
	n := newNode(t, "")
	n.dataDir = filepath.Join(dir, "data")
	n.start(t)
	n.bakeBusybox(t)
	paused, running := n.create(t, api.CreateRequest{}), n.create(t, api.CreateRequest{})
	running.cycle()
	running.sh("echo synced >/file; sync")
	paused.startKeeper("kept")
	paused.sh("echo unsynced >/file")
	paused.pause(api.PauseRequest{})

	control := filepath.Join(dir, "never flushed")
	check(t, os.WriteFile(control, []byte("lost"), 0o600))
	cutPower(t, dir)
	n.destroy()
	remount()
	if content, _ := os.ReadFile(control); len(content) > 0 {
		t.Log("the cut spared a file that was never flushed, so this run proves less")
	}

	n.start(t)
	paused.resume()
	paused.expect(askKeeper+"; echo 3 >/proc/sys/vm/drop_caches; cat /file", "kept\nunsynced")
	must(n.Resume(t.Context(), running.ID, api.ResumeRequest{Boot: true}))(t)
	running.expect("cat /file", "synced")
	running.delete() // the disk is too small for three
	n.create(t, api.CreateRequest{}).expect("echo the template is whole", "the template is whole")
}
