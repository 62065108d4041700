package e2e

import (
	"fmt"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

// A busy machine only makes things slower, so a limit is shown by a least time. That
// one is lifted is shown by work that would take minutes under it.

func timed(f func()) time.Duration {
	start := time.Now()
	f()
	return time.Since(start)
}

func wantAtLeast(t testing.TB, what string, least time.Duration, f func()) {
	t.Helper()
	took := timed(f)
	t.Logf("%s took %v", what, took)
	if took < least {
		t.Errorf("that is less than %v", least)
	}
}

// readDisk reads past the guest's cache, from the image or from the private disk.
func (b box) readDisk(image bool, times int, blocks string) {
	b.t.Helper()
	readOnly := map[bool]string{true: "1", false: "0"}[image]
	b.sh(fmt.Sprintf(`disk=/dev/$(for d in $(ls /proc/fs/ext4); do grep -q %s /sys/block/$d/ro && echo $d; done)
		for i in $(seq %d); do dd iflag=direct of=/dev/null if=$disk %s || exit; done`, readOnly, times, blocks))
}

// wantFewDiskOps expects 20 a second, after Firecracker's burst of up to 40.
func (b box) wantFewDiskOps() {
	b.t.Helper()
	wantAtLeast(b.t, "reading 80 blocks of the image", 1900*time.Millisecond, func() { b.readDisk(true, 1, "bs=4k count=80") })
}

func (b box) limit(limits api.Limits) {
	b.t.Helper()
	b.update(api.UpdateRequest{Access: api.Access{Limits: &limits}})
}

func TestInboundLimits(t *testing.T) {
	n := shared(t)
	for limits, code := range map[api.Limits]api.Code{
		{Connections: 1025}: api.CodeForbidden, {NetworkBytesPerSecond: 1 << 40}: api.CodeForbidden,
		{DiskBytesPerSecond: 1 << 40}: api.CodeForbidden, {DiskOpsPerSecond: 20_001}: api.CodeForbidden,
		{NetworkBytesPerSecond: 100}: api.CodeInvalidRequest, {DiskBytesPerSecond: 100}: api.CodeInvalidRequest,
		{DiskOpsPerSecond: 1}: api.CodeInvalidRequest, {Connections: -1}: api.CodeInvalidRequest,
	} {
		wantError(t, failure(n.CreateSandbox(t.Context(), api.CreateRequest{Template: busybox, Access: api.Access{Limits: &limits}})), code, "limits.")
	}
	s := n.create(t, api.CreateRequest{Access: api.Access{Limits: &api.Limits{Connections: 2}}}).serveInGuest()
	tunnel := s.dial(echoesBytes)
	s.webSocket()
	wantError(t, failure(s.visit(onLoopback, namePath)), api.CodeRateLimited, "(2)")
	wantError(t, failure(n.Dial(t.Context(), s.ID, echoesBytes)), api.CodeRateLimited)

	s.limit(api.Limits{NetworkBytesPerSecond: 64 << 10})
	equal(t, "the limits", *s.get().Limits, api.Limits{Connections: 2, NetworkBytesPerSecond: 64 << 10})
	wantAtLeast(t, "echoing 160 KiB", 1900*time.Millisecond, func() { wantEcho(t, tunnel, 160<<10) })
	eventually(t, func() error { return failure(s.visit(onLoopback, namePath)) })
}

func TestDiskLimits(t *testing.T) {
	testenv.Slow(t)
	n := shared(t)
	slow, fast := api.Limits{DiskBytesPerSecond: 1 << 20}, api.Limits{DiskBytesPerSecond: 512 << 20}
	wantSlow := func(b box) {
		t.Helper()
		wantAtLeast(t, "reading 4 MiB", 1700*time.Millisecond, func() { b.readDisk(false, 1, "bs=128k count=32") })
	}
	wantFast := func(b box) {
		t.Helper()
		took := timed(func() { b.readDisk(false, 16, "bs=1M count=8") })
		if t.Logf("reading 128 MiB took %v", took); took > 120*time.Second {
			t.Error("the limit was not lifted")
		}
	}
	b := n.create(t, api.CreateRequest{Access: api.Access{Limits: &slow}})
	wantSlow(b)
	from := &api.CheckpointRef{Sandbox: b.ID, Checkpoint: b.checkpoint(api.CheckpointRequest{}).ID}
	wantSlow(n.create(t, api.CreateRequest{Checkpoint: from}))
	wantFast(n.create(t, api.CreateRequest{Checkpoint: from, Access: api.Access{Limits: &fast}}))

	b.limit(fast)
	wantFast(b)
	b.pause(api.PauseRequest{})
	b.limit(api.Limits{DiskOpsPerSecond: 20})
	b.resume()
	b.wantFewDiskOps()
}
