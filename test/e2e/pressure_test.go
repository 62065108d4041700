package e2e

import (
	"fmt"
	"path/filepath"
	"slices"
	"sync"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

// filling writes copies of a random megabyte for ever, and notes any write that fails.
const filling = `head -c 1048576 /dev/urandom >/piece; md5sum </piece >/sum; mkdir /fill
while [ ! -e /dev/shm/stop ]; do cat /piece /piece /piece /piece >/fill/$((n += 1)) || touch /dev/shm/failed; done; touch /dev/shm/stopped`

// stopFilling waits for the last of those writes.
const stopFilling = "touch /dev/shm/stop; until [ -e /dev/shm/stopped ]; do sleep 1; done"

// fillDisk has a sandbox write until it is held. Ballast spares it most of the way.
func (h *smallHost) fillDisk(t testing.TB, noisy customer) (hog box, ballast string) {
	hog = noisy.create(t, api.CreateRequest{Size: api.Size{DiskBytes: 2 * smallHostDisk}})
	ballast = filepath.Join(filepath.Dir(h.dataDir), "ballast")
	fill(t, ballast, smallHostDisk*3/10+300<<20)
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
	hog.start(api.ExecRequest{Shell: filling + "; rm -r /fill; touch /dev/shm/removed"})
	hog.awaitPressure(api.PressureHeld, api.PressureDiskQuota)
	wantError(t, failure(noisy.CreateSandbox(t.Context(), api.CreateRequest{Template: busybox})), api.CodeQuotaExceeded, "quota of disk")
	hog.resume()
	hog.sh("touch /dev/shm/stop; until [ -e /dev/shm/removed ]; do sleep 1; done; test ! -e /dev/shm/failed")
	hog.awaitPressure("", "")
	hog.wantEvents(api.EventHeld, api.EventSlowed, api.EventReleased)
	hog.sh("echo 3 >/proc/sys/vm/drop_caches; md5sum </piece | cmp - /sum")
}

// fillMemory has sandboxes touch more memory than the host has, until one is paused.
func fillMemory(t testing.TB, boxes []box, megabytes int) {
	var starting sync.WaitGroup
	for _, b := range boxes {
		starting.Go(func() {
			// The start is no call that stays open, and so wakes nobody again.
			b.start(api.ExecRequest{Shell: fmt.Sprintf(`mount -o remount,size=100%% /dev/shm; head -c 1048576 /dev/urandom >/piece; sleep 2
				for i in $(seq %d); do cat /piece >/dev/shm/$i; done; touch /filled`, megabytes)})
		})
	}
	starting.Wait()
	eventually(t, func() error {
		if !slices.ContainsFunc(boxes, func(b box) bool { return b.get().State == api.StatePaused }) {
			return fmt.Errorf("none of %d sandboxes is paused", len(boxes))
		}
		return nil
	})
}

func TestGuestsThatFillTheMemoryLoseNothing(t *testing.T) {
	testenv.Slow(t)
	const limit, megabytes = 800 << 20, 240
	n := newNode(t, fmt.Sprintf("[admission]\nmemory = '%d'\ndisk_reserve = '256MiB'\n", limit))
	if !hasCgroupV2() {
		capWithCgroupV1(t, n, limit)
	}
	n.start(t)
	must(n.bake(t, api.BuildRequest{Name: busybox, Size: api.Size{MemoryBytes: 384 << 20}}, vmmtest.Busybox(t)))(t)
	boxes := []box{n.create(t, api.CreateRequest{}), n.create(t, api.CreateRequest{}), n.create(t, api.CreateRequest{})}
	fillMemory(t, boxes, megabytes)

	// Each delete makes room, so that the rest come back by themselves.
	for len(boxes) > 0 {
		var i int
		eventually(t, func() error {
			i = slices.IndexFunc(boxes, func(b box) bool {
				if s := b.get(); s.State == api.StateFailed {
					t.Fatalf("a guest is lost: %s", s.Failure.Reason)
				} else if s.State != api.StateRunning || s.Pressure != nil {
					return false
				}
				result, err := b.exec(api.ExecRequest{Shell: fmt.Sprintf("test -e /filled && { for i in $(seq 1 7 %d); do cmp /piece /dev/shm/$i || exit 9; done; }", megabytes)})
				if err == nil && result.Code == 9 {
					t.Fatalf("a guest's memory has changed: %s", result.Stdout)
				}
				return err == nil && result.Code == 0
			})
			if i < 0 {
				return fmt.Errorf("none of the last %d has finished", len(boxes))
			}
			return nil
		})
		boxes[i].delete()
		boxes = slices.Delete(boxes, i, i+1)
	}
}
