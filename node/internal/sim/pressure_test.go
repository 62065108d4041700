package sim

import (
	"fmt"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/node/internal/admission"
)

// A memory is a host's. It is ample, since guests are promised much, and others take most of it
// when a test wants the guests' few bytes to matter.
type memory struct {
	mu     sync.Mutex
	others int64
	stall  float64
}

const memoryTotal, memoryReserve = 64 << 30, 400 << 10

func (m *memory) set(free int64, stall float64) {
	m.mu.Lock()
	defer m.mu.Unlock()
	m.others, m.stall = memoryTotal-free, stall
}

func (h *host) measure() admission.Host {
	total, used := h.disk.usage()
	measured := admission.Host{CPU: admission.Usage{Total: 64}, Memory: admission.Usage{Total: memoryTotal}, Disk: admission.Usage{Total: total, Used: min(used, total)}}
	h.memory.mu.Lock()
	measured.Memory.Used, measured.Stall = h.memory.others, h.memory.stall
	h.memory.mu.Unlock()
	if measured.Memory.Used > 0 {
		for _, vm := range h.vms.VMs() {
			measured.Memory.Used += vm.Memory()
		}
	}
	if measured.Stall > 0 {
		measured.Mapped = measured.Memory.Free()
	}
	return measured
}

const diskReserve = 400 << 10

// smallReserves runs a test in which the tenants noisy and quiet each have a sandbox on the
// first host. At its end, the quiet one must be whole.
func smallReserves(t *testing.T, s shape, test func(w *world, h *host, noisy, quiet guest)) {
	simulate(t, s, 1, func(w *world) {
		newRun(w).restartWith(func(c *node.Config) {
			c.Admission.DiskReserve, c.Admission.MemoryReserve, c.Admission.DiskOvercommit = diskReserve, memoryReserve, 10_000
		})
		h := w.hosts[0]
		noisy, quiet := w.guestOf(h, "noisy"), w.guestOf(h, "quiet")
		const sum = "md5sum /f /dev/shm/f"
		want := quiet.shell("head -c999 /dev/urandom >/f; head -c999 /dev/urandom >/dev/shm/f;" + sum)
		test(w, h, noisy, quiet)
		if got := quiet.shell(sum); got != want {
			w.failf("the quiet guest has %s, and had %s", got, want)
		}
	})
}

// A guest is a sandbox as its tenant sees it.
type guest struct {
	*world
	*api.Client
	id string
}

func (w *world) guestOf(h *host, tenant string) guest {
	w.must(w.builder(tenant).build(w.ctx(), copying(api.DefaultTemplate), tenant).err)
	g := guest{world: w, Client: h.api().AsTenant(tenant)}
	s, err := g.CreateSandbox(w.ctx(), api.CreateRequest{Placement: api.Placement{Node: api.ThisNode}})
	w.must(err)
	g.id = s.ID
	w.alias(s.ID, tenant)
	return g
}

func (g guest) try(script string) error {
	return errorOf(g.Exec(g.ctx(), g.id, api.ExecRequest{Shell: script}))
}

func (g guest) shell(script string) string {
	g.t.Helper()
	result, err := g.Exec(g.ctx(), g.id, api.ExecRequest{Shell: script})
	if g.must(err); result.Code != 0 {
		g.fatalf("%s: %s", script, result.Stdout)
	}
	return result.Stdout
}

// status is the sandbox's state, and any pressure on it.
func (g guest) status() string {
	s, err := g.GetSandbox(g.ctx(), g.id)
	if g.must(err); s.Pressure == nil {
		return string(s.State)
	}
	return fmt.Sprint(s.State, " ", s.Pressure.Action, " ", s.Pressure.Cause)
}

func (g guest) await(want string) {
	g.t.Helper()
	g.eventually(want, time.Minute, func() error {
		if got := g.status(); got != want {
			return fmt.Errorf("it is %s", got)
		}
		return nil
	})
}

// fill writes files into a folder until the sandbox is restrained, and returns a script that
// sums them, with its output.
func (g guest) fill(folder string) (script, sums string) {
	g.t.Helper()
	script = "md5sum"
	for i := 0; g.status() == "running"; i++ {
		if i == 200 {
			g.fatalf("nothing stops the guest")
		}
		file := fmt.Sprint(folder, "/", i)
		script, sums = script+" "+file, sums+g.shell("head -c20000 /dev/urandom >"+file+"; md5sum "+file)
		time.Sleep(1500 * time.Millisecond)
	}
	return script, sums
}

func (g guest) want(script, output string) {
	g.t.Helper()
	if got := g.shell(script); got != output {
		g.failf("the guest has\n%s, and had\n%s", got, output)
	}
}

func (w *world) wantCode(what string, err error, code api.Code) {
	w.t.Helper()
	if api.CodeOf(err) != code {
		w.failf("%s: %v, want %s", what, err, code)
	}
}

// leaveFree resizes a disk to have so much room.
func (d *disk) leaveFree(bytes int64) {
	d.resize(1 << 40)
	_, used := d.usage()
	d.resize(used + bytes)
}

func TestAGuestThatFillsTheDiskIsHeld(t *testing.T) {
	for name, end := range map[string]func(*host, guest){
		"until there is room": func(h *host, noisy guest) {
			h.crash()
			h.start()
			h.awaitStart()
			time.Sleep(time.Minute)
			noisy.await("running held disk")
			h.disk.resize(0)
		},
		"and can be paused": func(h *host, noisy guest) {
			noisy.wantCode("a pause that cannot sync", errorOf(noisy.Pause(noisy.ctx(), noisy.id, api.PauseRequest{DiskOnly: true})), api.CodeSandboxHeld)
			noisy.must(errorOf(noisy.Pause(noisy.ctx(), noisy.id, api.PauseRequest{})))
			noisy.await("paused")
			h.disk.resize(0)
			time.Sleep(time.Second)
			noisy.must(errorOf(noisy.Resume(noisy.ctx(), noisy.id, api.ResumeRequest{})))
		},
		"and can be let go on": func(_ *host, noisy guest) {
			noisy.must(errorOf(noisy.Resume(noisy.ctx(), noisy.id, api.ResumeRequest{})))
			noisy.await("running slowed disk")
			noisy.shell("rm /old")
		},
	} {
		t.Run(name, func(t *testing.T) {
			smallReserves(t, lonePrivate, func(w *world, h *host, noisy, quiet guest) {
				noisy.shell("head -c300000 /dev/urandom >/old")
				h.disk.leaveFree(6 * diskReserve)
				script, sums := noisy.fill("")
				noisy.await("running held disk")
				w.wantCode("a command", noisy.try(":"), api.CodeSandboxHeld)
				w.wantCode("a checkpoint", errorOf(noisy.CreateCheckpoint(w.ctx(), noisy.id, api.CheckpointRequest{})), api.CodeSandboxHeld)
				quiet.shell("head -c20000 /dev/urandom >/new")
				w.must(errorOf(quiet.CreateCheckpoint(w.ctx(), quiet.id, api.CheckpointRequest{})))
				w.must(errorOf(quiet.Fork(w.ctx(), quiet.id, api.ForkRequest{})))
				end(h, noisy)
				noisy.await("running")
				noisy.want(script, sums)
			})
		})
	}
}

func TestCopiesOfStoredSnapshotsGoBeforeAnyGuestIsHeld(t *testing.T) {
	smallReserves(t, lone, func(w *world, h *host, noisy, quiet guest) {
		noisy.shell("head -c2000000 /dev/urandom >/f")
		w.must(errorOf(noisy.Pause(w.ctx(), noisy.id, api.PauseRequest{Wait: api.DurabilityStored})))
		h.disk.leaveFree(3*diskReserve + 50_000)
		for i := range 30 {
			quiet.shell(fmt.Sprint("head -c20000 /dev/urandom >/", i))
			time.Sleep(time.Second)
		}
	})
}

func TestATenantsQuotaOfDiskHoldsAcrossAFleet(t *testing.T) {
	smallReserves(t, pair, func(w *world, h *host, noisy, _ guest) {
		setQuota := func(bytes int64) {
			w.must(errorOf(h.api().UpdateTenant(w.ctx(), "noisy", api.UpdateTenantRequest{Quota: &api.Quota{Holdings: api.Holdings{DiskBytes: bytes}}})))
		}
		setQuota(400_000)
		far, err := noisy.CreateSandbox(w.ctx(), api.CreateRequest{Placement: api.Placement{Node: w.hosts[1].id}})
		w.must(err)
		guest{w, noisy.Client, far.ID}.shell("head -c200000 /dev/urandom >/f")
		time.Sleep(time.Minute)
		script, sums := noisy.fill("")
		noisy.await("running held disk_quota")
		if tenant, err := h.api().GetTenant(w.ctx(), "noisy"); err != nil || tenant.Used.DiskBytes > 440_000 {
			w.failf("the tenant holds %+v (%v)", tenant, err)
		}
		w.wantCode("a create", errorOf(noisy.CreateSandbox(w.ctx(), api.CreateRequest{Placement: api.Placement{Node: h.id}})), api.CodeQuotaExceeded)
		setQuota(0)
		noisy.await("running")
		noisy.want(script, sums)
	})
}

func TestAGuestThatFillsTheMemoryIsPaused(t *testing.T) {
	for name, c := range map[string]struct {
		shape
		end func(*host, guest)
	}{
		"until there is room": {lonePrivate, func(h *host, noisy guest) {
			h.crash()
			h.start()
			h.awaitStart()
			time.Sleep(time.Minute)
			noisy.await("paused paused memory")
			h.memory.set(memoryTotal, 0)
			noisy.await("running")
		}},
		"until a call comes": {lone, func(*host, guest) {}},
		"and goes on elsewhere": {pair, func(h *host, noisy guest) {
			if noisy.await("running"); len(h.world.hosts[1].vms.VMs()) != 1 {
				noisy.failf("it does not run on the node that has room")
			}
		}},
	} {
		t.Run(name, func(t *testing.T) {
			smallReserves(t, c.shape, func(w *world, h *host, noisy, quiet guest) {
				h.memory.set(2*memoryReserve, 0)
				script, sums := noisy.fill("/dev/shm")
				noisy.await("paused paused memory")
				if got := quiet.status(); got != "running" {
					w.failf("the quiet guest is %s", got)
				}
				c.end(h, noisy)
				noisy.want(script, sums)
			})
		})
	}
}

// The hog stops just short of being paused.
func TestOneTenantsMemoryShutsNoOtherOut(t *testing.T) {
	smallReserves(t, lone, func(w *world, h *host, noisy, quiet guest) {
		noisy.shell("head -c450000 /dev/urandom >/dev/shm/f")
		h.memory.set(2*memoryReserve, 0)
		time.Sleep(2 * time.Second)
		refusal := make(chan error)
		go func() { refusal <- errorOf(noisy.CreateSandbox(w.ctx(), api.CreateRequest{WaitForRoomSeconds: 10})) }()
		time.Sleep(time.Second)
		w.must(errorOf(quiet.CreateSandbox(w.ctx(), api.CreateRequest{})))
		w.wantCode("the hog's create", <-refusal, api.CodeMemoryPressure)
	})
}

func TestABuildThatFillsTheMemoryGivesWay(t *testing.T) {
	smallReserves(t, lone, func(w *world, h *host, _, quiet guest) {
		h.memory.set(2*memoryReserve, 0)
		request := copying("hog")
		request.Start, request.Ready = "head -c600000 /dev/urandom >/dev/shm/f", "cat /never"
		if err := w.builder("builder").build(w.ctx(), request, "").err; err == nil || !strings.Contains(err.Error(), "short of memory") {
			w.failf("the build ends with %v", err)
		}
		history, err := quiet.History(w.ctx(), quiet.id)
		if w.must(err); len(history.Events) != 1 {
			w.failf("the quiet sandbox has been through %+v", history.Events)
		}
	})
}

func TestAHostThatThrashesPauses(t *testing.T) {
	smallReserves(t, lone, func(_ *world, h *host, noisy, _ guest) {
		sums := noisy.shell("head -c300000 /dev/urandom >/dev/shm/f; md5sum /dev/shm/f")
		h.memory.set(memoryTotal, 0.5)
		noisy.await("paused paused memory")
		h.memory.set(memoryTotal, 0)
		noisy.await("running")
		noisy.want("md5sum /dev/shm/f", sums)
	})
}

func TestAGuestIsKilledOnlyIfTheDiskHasFailedToo(t *testing.T) {
	smallReserves(t, lonePrivate, func(_ *world, h *host, noisy, _ guest) {
		noisy.shell("head -c600000 /dev/urandom >/dev/shm/f")
		h.disk.leaveFree(diskReserve)
		h.memory.set(600_000+memoryReserve/2, 0)
		time.Sleep(time.Minute)
		noisy.await("running held memory")
		h.memory.set(600_000+memoryReserve/8, 0)
		noisy.await("failed")
		h.disk.resize(0)
		time.Sleep(time.Second)
	})
}
