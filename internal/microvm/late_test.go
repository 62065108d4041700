package microvm

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A waitingDriver's VMM answers after a while. Like the real ones, it then leaves a file to the slot.
type waitingDriver struct {
	slowDriver
	wait time.Duration
	file io.Closer
}

func (waitingDriver) Platform() vmm.Platform { return vmm.Platform{} }

func (d waitingDriver) Adopt(_ context.Context, slot *vmm.Slot) (vmm.Machine, error) {
	time.Sleep(d.wait)
	slot.Own(d.file)
	return idleVMM{}, nil
}

type idleVMM struct {
	vmm.Handle
	vmm.Machine
}

func (idleVMM) PID() int                   { return 0 }
func (idleVMM) Forget()                    {}
func (idleVMM) Threads() []vmm.Thread      { return nil }
func (idleVMM) Ping(context.Context) error { return nil }

// fetchingSlot has a folder for its cgroup, so that the race detector sees the use of limits on any host.
func fetchingSlot(t *testing.T) *vmm.Slot {
	slots, err := vmm.OpenSlots(vmm.SlotsConfig{Dir: t.TempDir(), Find: func(*vmm.Slot) {}})
	if err != nil {
		t.Fatal(err)
	}
	slot, err := slots.Take()
	if err != nil {
		t.Fatal(err)
	}
	slot.Cgroup = cgroup.Group(slot.Dir)
	slot.Attach(idleVMM{})
	for _, name := range []string{"memory.max", "cpu.max", "cpu.weight", "pids.max", "fetching"} {
		if err := os.WriteFile(filepath.Join(slot.Dir, name), nil, 0o600); err != nil {
			t.Fatal(err)
		}
	}
	return slot
}

func TestALateAdoptionChangesNoLimitAndLeavesNothingOpen(t *testing.T) {
	shape := vmm.Shape{CPUs: 1, Memory: 128 << 20}
	for name, wait := range map[string]time.Duration{"at once": 0, "while it is held": time.Minute, "once it was let go": time.Hour} {
		t.Run("a VMM that answers "+name, func(t *testing.T) {
			synctest.Test(t, func(t *testing.T) {
				var closed atomic.Int32
				h, slot := NewHost(1), fetchingSlot(t)
				h.Driver = waitingDriver{wait: wait, file: vmm.CloserFunc(func() { closed.Add(1) })}
				vm, err := h.Adopt(t.Context(), slot, vmm.Platform{}, shape, Identity{})
				if err != nil {
					t.Fatal(err)
				}
				for range 2 {
					synctest.Wait()
					limit, _ := os.ReadFile(filepath.Join(slot.Dir, "memory.max"))
					if want := fmt.Sprint(vmm.Allowance(shape.Memory, 0)); string(limit) != want {
						t.Errorf("memory.max is %s, want %s", limit, want)
					}
					time.Sleep(2 * time.Minute)
				}
				vm.Slot.Abandon()
				time.Sleep(time.Hour)
				if closed.Load() != 1 {
					t.Errorf("what the adoption opened was closed %d times", closed.Load())
				}
			})
		})
	}
}
