package e2e

import (
	"fmt"
	"os"
	"strings"
	"sync"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

// The stock kernel leaves the least, so whatever its modules or the agent come to take is missed here first.
func TestTheSmallestSandboxHasRoomToWork(t *testing.T) {
	n := newNode(t, "")
	n.onStockKernel(t)
	n.start(t)
	n.bakeBusybox(t)
	b := n.create(t, api.CreateRequest{})
	b.expect("dd if=/dev/zero bs=28M count=1 | wc -c", fmt.Sprint(28<<20))
}

func TestTheAgentSurvivesExhaustion(t *testing.T) {
	testenv.Slow(t)
	n := shared(t)

	t.Run("memory", func(t *testing.T) {
		name, workers := busybox, 6
		if soaking() {
			name, workers = "roomy", 64
			must(n.bake(t, api.BuildRequest{Name: name, Size: api.Size{MemoryBytes: 512 << 20}}, vmmtest.Busybox(t)))(t)
		}
		b := n.create(t, api.CreateRequest{Template: name})
		// Each worker fills its buffer and then blocks, holding it.
		hogs := b.start(api.ExecRequest{Shell: fmt.Sprintf(
			"for i in $(seq %d); do (dd if=/dev/zero bs=50M count=1; echo ended >&2) | sleep 6000 & done; wait", workers)})
		for event, err := range n.Output(t.Context(), b.ID, hogs.ID, 0, true) {
			if check(t, err); strings.Contains(string(event.Data), "ended") {
				break
			}
		}
		b.expect("echo ok", "ok")
		b.sh("grep '^oom_kill [1-9]' /proc/vmstat")
	})

	t.Run("processes", func(t *testing.T) {
		b := n.create(t, api.CreateRequest{})
		bomb := b.start(api.ExecRequest{Shell: "f() { while :; do (f) & sleep 6000 & done; }; f; exec sleep 6000"})
		for event, err := range n.Output(t.Context(), b.ID, bomb.ID, 0, true) {
			if check(t, err); event.Type == api.EventStderr || event.Exit != nil {
				break
			}
		}
		check(t, n.Signal(t.Context(), b.ID, bomb.ID, api.SignalRequest{Signal: "KILL", Group: true}))
		eventually(t, func() error { return failure(b.exec(api.ExecRequest{Shell: "true"})) })
		b.expect("echo ok", "ok")
	})

	t.Run("disk", func(t *testing.T) {
		b := n.create(t, api.CreateRequest{})
		b.sh("for size in 64M 4M 256K 16K 4K; do while fallocate -l $size /fill$((i += 1)); do :; done; done; true")
		wantError(t, n.WriteFile(t.Context(), b.ID, "/more", strings.NewReader(strings.Repeat("x", 1<<20))), api.CodeSandboxExhausted)
		b.cycle()
		b.expect("rm /fill*; echo ok >/more; cat /more", "ok")
	})
}

func TestTwentyAtOnce(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	boxes, errs := make([]*api.Sandbox, 20), make([]error, 20)
	var all sync.WaitGroup
	for i := range boxes {
		all.Go(func() {
			boxes[i], errs[i] = n.CreateSandbox(t.Context(), api.CreateRequest{Template: busybox, Env: map[string]string{"N": fmt.Sprint(i)}})
			for round := 0; round < 3 && errs[i] == nil; round++ {
				var result *api.ExecResult
				result, errs[i] = n.Exec(t.Context(), boxes[i].ID, api.ExecRequest{Shell: "echo $N >>/seen; echo $HOSTNAME $(cat /seen)"})
				if want := boxes[i].ID + strings.Repeat(fmt.Sprint(" ", i), round+1) + "\n"; errs[i] == nil && result.Stdout != want {
					errs[i] = fmt.Errorf("got %q, want %q", result.Stdout, want)
				}
			}
		})
	}
	all.Wait()
	for _, err := range errs {
		check(t, err)
	}
	// The check that ends the test must be one that can see what it looks for.
	equal(t, "the VMMs found", len(n.vmPIDs()), 20)
	if held := n.descriptors(); held["pidfd"] < 20 || held["/slots/"] < 20 || held["socket:"] < 20 {
		t.Errorf("twenty VMs show as the descriptors %v", held)
	}
}

// capWithCgroupV1 starts the node, and so its VMs, in a memory cgroup below the test's.
func capWithCgroupV1(t testing.TB, n *testNode, limit int64) cgroup.Group {
	_, rest, _ := strings.Cut(string(must(os.ReadFile("/proc/self/cgroup"))(t)), ":memory:")
	own, _, _ := strings.Cut(rest, "\n")
	group := cgroup.Group("/sys/fs/cgroup/memory" + own).Child(fmt.Sprint("kiln-test-", os.Getpid()))
	if err := group.Make(); err != nil {
		t.Skipf("capping a node needs root and a writable memory cgroup: %v", err)
	}
	t.Cleanup(func() {
		if !t.Failed() {
			n.wantNothingLeft(t)
		}
		n.destroy()
		eventually(t, group.Remove)
	})
	check(t, group.Set("memory.limit_in_bytes", limit))
	n.wrapper = []string{"sh", "-c", `echo $$ >"$0"/cgroup.procs && exec "$@"`, string(group)}
	return group
}

func TestPressureIsRefusedByName(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	b := n.create(t, api.CreateRequest{})
	free := cgroup.HostMemory()
	for code, setting := range map[api.Code]string{
		api.CodeMemoryPressure: fmt.Sprintf("memory_reserve = '%d'\ndisk_reserve = '1MiB'", free.Total-1<<20),
		api.CodeDiskPressure:   "disk_reserve = '1PiB'",
	} {
		// With cgroup v2, such a memory reserve would leave a running VM nothing.
		b.pause(api.PauseRequest{})
		n.restartWith(t, smallSandboxes+"[admission]\n"+setting)
		wantError(t, failure(n.CreateSandbox(t.Context(), api.CreateRequest{Template: busybox})), code, "reserve")
		wantError(t, failure(n.Resume(t.Context(), b.ID, api.ResumeRequest{})), code)
		status := must(n.Node(t.Context()))(t)
		equal(t, "the refusals", status.Refused[code], 2)
		equal(t, "what is admissible", min(status.Capacity.Memory.Admissible, status.Capacity.Disk.Admissible), 0)
	}
}
