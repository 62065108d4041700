package e2e

import (
	"bytes"
	"crypto/md5"
	"crypto/rand"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

// filling writes copies of a random megabyte for ever, or $most files of four, and notes any write that fails.
const filling = `head -c 1048576 /dev/urandom >/piece; md5sum </piece >/sum; mkdir /fill
while [ ! -e /dev/shm/stop ]; do
	[ $((n)) = "$most" ] && sleep 1 || cat /piece /piece /piece /piece >/fill/$((n += 1)) || touch /dev/shm/failed
done; touch /dev/shm/stopped`

// stopFilling waits for the last of those writes.
const stopFilling = "touch /dev/shm/stop; until [ -e /dev/shm/stopped ]; do sleep 1; done"

// fillDisk has a sandbox write until it is held. Ballast spares it most of the way.
func (h *smallHost) fillDisk(t testing.TB, noisy customer) (hog box, ballast string) {
	_, disk := smallHostSize()
	hog = noisy.create(t, api.CreateRequest{Size: api.Size{DiskBytes: 2 * disk}})
	ballast = filepath.Join(filepath.Dir(h.dataDir), "ballast")
	fill(t, ballast, disk*7/20)
	t.Cleanup(func() { _ = syscall.Unlink(ballast) })
	hog.start(api.ExecRequest{Shell: filling})
	hog.awaitPressure(api.PressureHeld, api.PressureDisk)
	return hog, ballast
}

// awaitPressure waits for no pressure at all if it is given none.
func (b box) awaitPressure(action api.PressureAction, cause api.PressureCause) {
	b.t.Helper()
	eventually(b.t, func() error {
		got := api.Pressure{}
		if p := b.get().Pressure; p != nil {
			got = *p
		}
		if got.Action != action || got.Cause != cause {
			return fmt.Errorf("the pressure is %+v, not %q for %q", got, action, cause)
		}
		return nil
	})
}

func (b box) wantEvents(types ...string) {
	b.t.Helper()
	events := must(b.node.History(b.t.Context(), b.ID))(b.t).Events
	rest := events
	for _, kind := range types {
		at := slices.IndexFunc(rest, func(e api.Event) bool { return e.Type == kind })
		if at < 0 {
			b.t.Fatalf("the events lack %v, in that order: %+v", types, events)
		}
		rest = rest[at+1:]
	}
}

// wantFilled reads all that was written back from the disk.
func (b box) wantFilled() {
	b.t.Helper()
	b.sh(`sync; echo 3 >/proc/sys/vm/drop_caches; test ! -e /dev/shm/failed && ! dmesg | grep 'I/O error' &&
		md5sum </piece | cmp - /sum && cat /piece /piece /piece /piece | md5sum - /fill/* | cut -c1-32 | uniq | wc -l | grep -x 1`)
}

func TestAGuestThatFillsTheDiskLosesNothing(t *testing.T) {
	testenv.Guests(t)
	testenv.Slow(t)
	h := newSmallHost(t)
	hog, ballast := h.fillDisk(t, h.customer(t, "noisy", api.Quota{}))
	hog.wantEvents(api.EventSlowed, api.EventHeld)
	disk := must(h.Node(t.Context()))(t).Capacity.Disk
	if free := disk.Total - disk.Used; free < disk.Total/5 {
		t.Errorf("it is held with %d MiB free, which is under twice the reserve", free>>20)
	}
	h.stop(syscall.SIGKILL)
	h.start(t)
	wantError(t, failure(hog.exec(api.ExecRequest{Shell: ":"})), api.CodeSandboxHeld, "kiln resume "+hog.ID)

	hog.pause(api.PauseRequest{})
	check(t, syscall.Unlink(ballast))
	eventually(t, func() error { return failure(hog.node.Resume(t.Context(), hog.ID, api.ResumeRequest{})) })
	hog.sh(stopFilling)
	hog.wantFilled()
}

func TestAHeldGuestCanDeleteFiles(t *testing.T) {
	n := shared(t)
	noisy := n.customer(t, "filler", api.Quota{Holdings: api.Holdings{DiskBytes: 48 << 20}})
	noisy.bakeBusybox(t)
	hog := noisy.create(t, api.CreateRequest{})
	// With no bound, a guest on a busy host can use most of its grace before the node has seen it pass so small a quota.
	hog.start(api.ExecRequest{Shell: "most=21; " + filling + "; rm -r /fill; touch /dev/shm/removed"})
	hog.awaitPressure(api.PressureHeld, api.PressureDiskQuota)
	wantError(t, failure(noisy.CreateSandbox(t.Context(), api.CreateRequest{Template: busybox})), api.CodeQuotaExceeded, "quota of disk")
	hog.resume()
	hog.sh("touch /dev/shm/stop; until [ -e /dev/shm/removed ]; do sleep 1; done; test ! -e /dev/shm/failed")
	hog.awaitPressure("", "")
	hog.wantEvents(api.EventHeld, api.EventSlowed, api.EventReleased)
	hog.sh("echo 3 >/proc/sys/vm/drop_caches; md5sum </piece | cmp - /sum")
}

// takeMemory charges the host for a file in memory, which leaves so much free until it is removed.
func (h *smallHost) takeMemory(t testing.TB, leave int64) (ballast string) {
	memory, group := must(h.Node(t.Context()))(t).Capacity.Memory, h.capped.Child("ballast")
	ballast = "/dev/shm/kiln-ballast-" + rand.Text()
	t.Cleanup(func() { _ = os.Remove(ballast) })
	check(t, group.Make())
	const script = `echo $$ >"$0"/cgroup.procs && exec fallocate -l "$1" "$2"`
	if output, err := exec.Command("sh", "-c", script, string(group), fmt.Sprint(memory.Total-memory.Used-leave), ballast).CombinedOutput(); err != nil {
		t.Fatalf("take memory: %v\n%s", err, output)
	}
	eventually(t, group.Remove)
	return ballast
}

// touchMemory has a guest begin to fill so much of its memory. wantAll waits until nothing restrains
// the guest, and reads that back.
func (b box) touchMemory(size int64) (wantAll func()) {
	piece := make([]byte, 64<<10)
	rand.Read(piece)
	pieces := int(size) / len(piece)
	check(b.t, b.node.WriteFile(b.t.Context(), b.ID, "/piece", bytes.NewReader(piece)))
	b.start(api.ExecRequest{Shell: fmt.Sprintf(`mount -o remount,size=100%% /dev/shm
		awk 'BEGIN { while (n++ < %d) print "/piece" }' | xargs cat >/dev/shm/fill; touch /filled`, pieces)})
	return func() {
		b.awaitPressure("", "") // with no call to wake it
		b.start(api.ExecRequest{Shell: "until [ -e /filled ]; do sleep 1; done; md5sum </dev/shm/fill >/sum"})
		b.expect("until [ -s /sum ]; do sleep 1; done; cut -c1-32 /sum", fmt.Sprintf("%x", md5.Sum(bytes.Repeat(piece, pieces))))
	}
}

// fillMemory has two sandboxes touch more memory than the host has, until one is paused.
// Ballast spares them most of the way.
func (h *smallHost) fillMemory(t testing.TB, noisy customer) (ballast string, wantAll []func()) {
	total, _ := smallHostSize()
	reserve, each := total/4, total/6
	request := api.CreateRequest{Size: api.Size{MemoryBytes: total * 3 / 8}}
	if must(h.Node(t.Context()))(t).Platform.VMM == "qemu" { // whose added memory is a file, which the host can write out
		request.Template = "hog"
		must(noisy.bake(t, api.BuildRequest{Name: request.Template, Size: request.Size}, vmmtest.Busybox(t)))(t)
	}
	hogs := []box{noisy.create(t, request), noisy.create(t, request)}
	ballast = h.takeMemory(t, reserve*3/4+each*3/2)
	for _, hog := range hogs {
		wantAll = append(wantAll, hog.touchMemory(each))
	}
	eventually(t, func() error {
		if !slices.ContainsFunc(hogs, func(b box) bool { return b.get().State == api.StatePaused }) {
			return errors.New("neither sandbox is paused")
		}
		return nil
	})
	return ballast, wantAll
}

func TestGuestsThatFillTheMemoryLoseNothing(t *testing.T) {
	testenv.Guests(t)
	testenv.Slow(t)
	h := newSmallHost(t)
	ballast, wantAll := h.fillMemory(t, h.customer(t, "noisy", api.Quota{}))
	check(t, os.Remove(ballast))
	for _, want := range wantAll {
		want()
	}
}

func TestAQuietGuestSleepsInThePlaceOfAPause(t *testing.T) {
	testenv.Guests(t)
	testenv.Slow(t)
	h := newSmallHost(t)
	total, _ := smallHostSize()
	quiet := h.customer(t, "quiet", api.Quota{}).create(t, api.CreateRequest{Template: noisyTemplate})
	wantAll := quiet.touchMemory(48 << 20)
	quiet.sh("until [ -e /filled ]; do sleep 1; done")
	time.Sleep(10 * time.Second)
	equal(t, "that it sleeps on a host with room", quiet.get().Asleep, false)
	ballast := h.takeMemory(t, total/4*11/16) // of the reserve
	quiet.awaitAsleep()
	check(t, os.Remove(ballast))
	wantAll()
}

// Added memory takes the host's disk at once on QEMU, and on Firecracker at a pause.
func TestAGuestWhoseMemoryFillsTheDiskLosesNothing(t *testing.T) {
	testenv.Guests(t)
	testenv.Slow(t)
	h := newSmallHost(t)
	memory, _ := smallHostSize()
	hog := h.customer(t, "noisy", api.Quota{}).create(t, api.CreateRequest{Size: api.Size{MemoryBytes: memory * 5 / 8}})
	disk, ballast := must(h.Node(t.Context()))(t).Capacity.Disk, filepath.Join(filepath.Dir(h.dataDir), "ballast")
	fill(t, ballast, disk.Total/10+memory/4)
	wantAll := hog.touchMemory(memory * 3 / 8)
	hog.awaitPressure(api.PressureHeld, api.PressureDisk)
	if disk = must(h.Node(t.Context()))(t).Capacity.Disk; disk.Total-disk.Used < disk.Total/10 {
		t.Errorf("it is held with %d MiB free, which is under the reserve", (disk.Total-disk.Used)>>20)
	}
	check(t, os.Remove(ballast))
	wantAll()
}
