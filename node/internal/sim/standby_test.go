package sim

import (
	"slices"
	"strings"
	"sync/atomic"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/standintest"
)

func TestAPausedVMStandsByOnlyWhileThatCostsNobody(t *testing.T) {
	for name, c := range map[string]struct {
		meanwhile func(w *world, h *host, id string)
		kept      bool
	}{
		"nothing":     {func(*world, *host, string) { time.Sleep(9 * time.Second) }, true},
		"ten seconds": {func(*world, *host, string) { time.Sleep(10*time.Second + time.Millisecond) }, false},
		"a create beside it": {func(w *world, h *host, _ string) {
			w.must(h.api().DeleteSandbox(w.ctx(), w.create(h, api.CreateRequest{})))
		}, true},
		"creates that need its room": {func(w *world, h *host, _ string) {
			for _, id := range []string{w.create(h, api.CreateRequest{}), w.create(h, api.CreateRequest{})} {
				w.must(h.api().DeleteSandbox(w.ctx(), id))
			}
		}, false},
		"a shortage of memory": {func(_ *world, h *host, _ string) {
			h.memory.set(1<<30, 0)
			time.Sleep(time.Second)
			h.memory.set(memoryTotal, 0)
		}, false},
		"a shortage of disk": {func(_ *world, h *host, _ string) {
			h.disk.leaveFree(1 << 20)
			time.Sleep(time.Second)
			h.disk.resize(0)
		}, false},
		"a crash": {func(w *world, h *host, _ string) {
			h.crash()
			h.start()
			w.awaitReady()
		}, false},
		"an emptied cache": {func(w *world, h *host, id string) { w.must(h.api().DropCache(w.ctx(), id)) }, false},
	} {
		t.Run(name, func(t *testing.T) {
			simulate(t, lone, 1, func(w *world) {
				newRun(w).restartWith(func(c *node.Config) { c.Admission.CPUOvercommit = 2.0 / 64 })
				h := w.hosts[0]
				id := w.create(h, api.CreateRequest{})
				w.shell(h, id, "echo memory >/dev/shm/f; echo disk >/f")
				vm := h.vms.VMs()[0]
				w.pause(h, id)
				if !slices.Contains(h.vms.VMs(), vm) || vm.Working() {
					w.failf("the paused VM has gone, or works")
				}
				if c.meanwhile(w, h, id); slices.Contains(h.vms.VMs(), vm) != c.kept {
					w.failf("that the VM is kept is not %v", c.kept)
				}
				_, err := h.api().Resume(w.ctx(), id, api.ResumeRequest{})
				w.must(err)
				time.Sleep(time.Minute)
				if got, vms := w.shell(h, id, "cat /dev/shm/f /f"), h.vms.VMs(); got != "memory\ndisk" || len(vms) != 1 || vms[0] == vm != c.kept {
					w.failf("the sandbox has %q, and the host the VMs %v", got, vms)
				}
			})
		})
	}
}

func TestAStandbyEndsWithItsPause(t *testing.T) {
	simulate(t, pair, 1, func(w *world) {
		a, b := w.hosts[0], w.hosts[1]
		for name, end := range map[string]func(id string) error{
			"a delete": func(id string) error { return a.api().DeleteSandbox(w.ctx(), id) },
			"a boot": func(id string) error {
				_, err := a.api().Resume(w.ctx(), id, api.ResumeRequest{Boot: true})
				return err
			},
			"a resume elsewhere": func(id string) error {
				_, err := b.itself().Resume(w.ctx(), id, api.ResumeRequest{})
				return err
			},
		} {
			id := w.create(a, api.CreateRequest{})
			vm := a.vmOf(id)
			w.pause(a, id)
			w.must(end(id))
			if time.Sleep(time.Second); slices.Contains(a.vms.VMs(), vm) {
				w.failf("after %s the paused VM is still there", name)
			}
		}
	})
}

func (h *host) vmOf(id string) *standintest.VM {
	vms := h.vms.VMs()
	return vms[slices.IndexFunc(vms, func(vm *standintest.VM) bool { return vm.Hostname() == id })]
}

// The store takes a second over each write of an ownership record, and may then refuse it.
func TestAResumeLoadsWhileOwnershipIsTakenAndRunsOnlyAfter(t *testing.T) {
	for _, at := range []int{0, 1} {
		for _, outcome := range []storetest.Outcome{storetest.Answered, storetest.Refused} {
			simulate(t, pair, 1, func(w *world) {
				id, h := w.create(w.hosts[0], api.CreateRequest{}), w.hosts[at]
				w.pause(w.hosts[0], id)
				time.Sleep(time.Minute)
				var writes atomic.Int32
				h.onStore(func(call storetest.Call, fate *storetest.Fate) {
					if call.Bytes == 0 || call.Method == "GetRange" || !strings.HasSuffix(call.Key, id) {
						return
					}
					fate.Out, fate.Outcome = time.Second, outcome
					first := writes.Add(1) == 1
					time.AfterFunc(fate.Out-time.Millisecond, func() {
						if vms := h.vms.VMs(); first && (len(vms) != 1 || vms[0].HasRun()) {
							w.failf("at the end of the first write the host has the VMs %v, of which one should be loaded and none have run", vms)
						}
					})
				})
				resumed, err := h.itself().Resume(w.within(time.Hour), id, api.ResumeRequest{})
				h.onStore(nil)
				if time.Sleep(time.Second); writes.Load() == 0 {
					w.failf("the store was not written to")
				} else if outcome == storetest.Answered && (err != nil || resumed.Node != h.id || len(h.vms.VMs()) != 1) {
					w.failf("the resume gave %+v, %v", resumed, err)
				} else if outcome == storetest.Refused && (err == nil || len(h.vms.VMs()) > 0) {
					w.failf("a resume that the store refused gave %v, and left %v", err, h.vms.VMs())
				}
			})
		}
	}
}

// Each flush takes longer here than all else together, and a commit makes two.
func TestFlushesInARow(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		const flush = 50 * time.Millisecond
		h := w.hosts[0]
		id := w.create(h, api.CreateRequest{})
		time.Sleep(1100 * time.Millisecond) // past the node's own first commits
		h.disk.latency.Store(int64(flush))
		h.onCommit(func() error {
			time.Sleep(2 * flush)
			return nil
		})
		count := func(what string, most int, call func() error) {
			start := time.Now()
			if w.must(call()); int(time.Since(start)/flush) > most {
				w.failf("%s has waited for %d flushes in a row, and may for %d", what, time.Since(start)/flush, most)
			}
		}
		count("a fork", 3, func() error { _, err := h.api().Fork(w.ctx(), id, api.ForkRequest{Count: 2}); return err })
		count("a pause", 3, func() error { _, err := h.api().Pause(w.ctx(), id, api.PauseRequest{}); return err })
		count("a resume", 2, func() error { _, err := h.api().Resume(w.ctx(), id, api.ResumeRequest{}); return err })
		count("a create", 3, func() error { _, err := h.api().CreateSandbox(w.ctx(), api.CreateRequest{}); return err })
		h.onCommit(nil)
		h.disk.latency.Store(0)
	})
}
