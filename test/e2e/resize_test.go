package e2e

import (
	"fmt"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

// wantSize checks the record, and what the guest has. Its kernel keeps some of the memory and the disk.
func (b box) wantSize(want api.Size) {
	b.t.Helper()
	size := b.get().Size
	equal(b.t, "the size", size, want.Over(size))
	var has api.Size
	must(fmt.Sscan(b.sh(`nproc; awk '/^MemTotal/ { print $2 }' /proc/meminfo; df -kP / | awk 'NR == 2 { print $2 }'`), &has.CPUs, &has.MemoryBytes, &has.DiskBytes))(b.t)
	near := func(kib, want int64) bool { return kib<<10 <= want && kib<<10 > want-want/10-64<<20 }
	if has.CPUs != size.CPUs || !near(has.MemoryBytes, size.MemoryBytes) || !near(has.DiskBytes, size.DiskBytes) {
		b.t.Errorf("the guest has %d CPUs, %d KiB of memory and %d KiB of disk, not %+v", has.CPUs, has.MemoryBytes, has.DiskBytes, size)
	}
}

func (b box) tryResize(size api.Size) error {
	return failure(b.node.UpdateSandbox(b.t.Context(), b.ID, api.UpdateRequest{Size: size}))
}

// hold is a script whose one process has so many MiB in its memory.
func hold(mib int) string {
	return "dd if=/dev/zero of=/dev/null count=1 bs=" + strconv.Itoa(mib) + "M"
}

// bakeSmall makes a template of 256 MiB.
func (n *testNode) bakeSmall(t testing.TB, name string, most api.Maximum) {
	must(n.bake(t, api.BuildRequest{Name: name, Size: api.Size{CPUs: 1, MemoryBytes: 256 << 20, DiskBytes: 256 << 20}, Maximum: most}, vmmtest.Busybox(t)))(t)
}

func TestASandboxGrowsWithItsProcesses(t *testing.T) {
	n := shared(t)
	n.bakeSmall(t, "growing", api.Maximum{})
	b := n.create(t, api.CreateRequest{Template: "growing"})
	// The process that was there before is the one that uses the memory.
	b.sh("mkfifo /run/go /run/held; (read -r _ </run/go; exec " + hold(600) + " 2>/run/held) >/dev/null 2>&1 &")
	if result := must(b.exec(api.ExecRequest{Shell: hold(600)}))(t); result.Code == 0 {
		t.Fatal("600 MiB fit in 256")
	}
	b.startKeeper("grown")

	n.cli(t, "update", b.ID, "--memory", "1G", "--cpus", "2", "--disk", "3G")
	grown := api.Size{CPUs: 2, MemoryBytes: 1 << 30, DiskBytes: 3 << 30}
	b.wantSize(grown)
	b.expect("echo >/run/go; grep out /run/held", "1+0 records out")
	b.sh("fallocate -l 2G /large && taskset 2 true && rm /large")
	b.cycle()
	b.wantSize(grown)

	shrunk := api.Size{CPUs: 1, MemoryBytes: 512 << 20}
	check(t, b.tryResize(shrunk))
	b.wantSize(shrunk)
	b.expect(askKeeper, "grown")
}

func TestResizing(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	n.bakeSmall(t, busybox, api.Maximum{MaxCPUs: 2, MaxMemoryBytes: 1 << 30})
	for name, test := range map[string]func(*testing.T, *testNode){
		"one snapshot": anySizeStartsFromOneSnapshot, "past the maximum": aBootTakesAnySize, "refusals": aRefusedSizeChangesNothing,
	} {
		t.Run(name, func(t *testing.T) { test(t, n) })
	}
	t.Run("quota and usage", func(t *testing.T) { quotaAndUsageFollowTheSize(t, n) })
}

func anySizeStartsFromOneSnapshot(t *testing.T, n *testNode) {
	ctx, size := t.Context(), api.Size{CPUs: 2, MemoryBytes: 384 << 20, DiskBytes: 1 << 30}
	b := n.create(t, api.CreateRequest{Size: size, NoWait: true}) // which refuses to bake
	equal(t, "the start", b.StartedFrom, "snapshot")
	equal(t, "the maximum", b.Maximum, api.Maximum{MaxCPUs: 2, MaxMemoryBytes: 1 << 30})
	b.wantSize(size)
	b.startKeeper("first")
	before := b.checkpoint(api.CheckpointRequest{})

	size = api.Size{CPUs: 1, MemoryBytes: 512 << 20, DiskBytes: 500 << 30}
	child := n.own(t, must(n.Fork(ctx, b.ID, api.ForkRequest{Size: size}))(t)[0])
	child.wantSize(size)
	child.expect(askKeeper, "first")

	b.pause(api.PauseRequest{})
	wantError(t, b.tryResize(api.Size{MemoryBytes: 256 << 20}), api.CodeInvalidRequest, "once it runs")
	check(t, b.tryResize(api.Size{MemoryBytes: 640 << 20}))
	must(n.Resume(ctx, b.ID, api.ResumeRequest{Size: api.Size{DiskBytes: 3 << 30}}))(t)
	size = api.Size{CPUs: 2, MemoryBytes: 640 << 20, DiskBytes: 3 << 30}
	b.wantSize(size)
	b.expect(tellKeeper("second"), "second")

	n.cli(t, "rollback", b.ID, before.ID)
	b.wantSize(size)
	b.expect(askKeeper, "first")

	n.stop(syscall.SIGKILL)
	n.start(t)
	check(t, b.tryResize(api.Size{MemoryBytes: 1 << 30}))
	b.sh(hold(800))
}

func aBootTakesAnySize(t *testing.T, n *testNode) {
	b, size := n.create(t, api.CreateRequest{}), api.Size{CPUs: 3, MemoryBytes: 1280 << 20, DiskBytes: 1 << 30}
	b.sh("echo unsynced >/kept")
	saved := b.checkpoint(api.CheckpointRequest{})
	wantError(t, b.tryResize(size), api.CodeNeedsBoot, "up to 2 CPUs", "--boot")
	wantError(t, b.tryResize(api.Size{MemoryBytes: 2 << 30}), api.CodeNeedsBoot, "256MiB to 1GiB")
	n.cli(t, "update", b.ID, "--boot", "--cpus", "3", "--memory", "1280M", "--disk", "1G")
	b.wantSize(size)
	b.expect("cat /kept", "unsynced")
	b.cycle()
	b.wantSize(size)

	request := api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: b.ID, Checkpoint: saved.ID}, Size: size}
	wantError(t, failure(n.CreateSandbox(t.Context(), request)), api.CodeNeedsBoot)
	request.Boot = true
	again := n.create(t, request)
	again.wantSize(size)
	again.expect("cat /kept", "unsynced")
}

func aRefusedSizeChangesNothing(t *testing.T, n *testNode) {
	b := n.create(t, api.CreateRequest{Size: api.Size{MemoryBytes: 768 << 20}})
	b.sh("mkdir /full; mount -t tmpfs -o size=1G none /full; dd if=/dev/zero of=/full/file bs=1M count=450")
	wantError(t, b.tryResize(api.Size{MemoryBytes: 256 << 20}), api.CodeNeedsBoot, "its processes use")
	wantError(t, b.tryResize(api.Size{DiskBytes: 128 << 20}), api.CodeInvalidRequest, "cannot shrink")
	wantError(t, b.tryResize(api.Size{DiskBytes: 5 << 40}), api.CodeInvalidRequest, "4TiB")
	b.wantSize(b.Size)
	b.expect("stat -c %s /full/file", strconv.Itoa(450<<20))
}

func quotaAndUsageFollowTheSize(t *testing.T, n *testNode) {
	n.publishBusybox(t)
	c := n.customer(t, "growing", api.Quota{Holdings: api.Holdings{MemoryBytes: 512 << 20}})
	b := c.create(t, api.CreateRequest{})
	wantError(t, b.tryResize(api.Size{MemoryBytes: 1 << 30}), api.CodeQuotaExceeded, "memory")
	check(t, b.tryResize(api.Size{MemoryBytes: 512 << 20}))
	equal(t, "the memory in use", c.used(t).MemoryBytes, 512<<20)
	wantError(t, failure(c.CreateSandbox(t.Context(), api.CreateRequest{Template: busybox})), api.CodeQuotaExceeded)
	equal(t, "the resizes in its history", strings.Count(fmt.Sprint(must(c.History(t.Context(), b.ID))(t)), "resized"), 1)
}
