package firecracker

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strings"
	"sync"
	"time"

	"github.com/kilnvm/kiln/internal/vmm"
)

// A timerSweeper moves the kernel thread that injects a guest's PIT interrupts into the VM's
// cgroup, so that a guest which asks for many pays for them. A move holds up every fork on the
// host, and less so beside others, so it moves all that are new once a second.
//
// There is no such thread on arm64, and none is visible from a container.
type timerSweeper struct {
	proc string

	mu      sync.Mutex
	pending map[string]*vmm.Slot // by the thread's name
}

var timers = &timerSweeper{proc: "/proc"}

func (t *timerSweeper) confine(slot *vmm.Slot) {
	if slot.Cgroup == "" {
		return
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.pending == nil {
		t.pending = map[string]*vmm.Slot{}
		time.AfterFunc(time.Second, func() { t.sweep() })
	}
	t.pending[fmt.Sprintf("kvm-pit/%d\n", slot.Process.PID())] = slot
}

// sweep returns how many threads it has looked at.
func (t *timerSweeper) sweep() (looked int) {
	t.mu.Lock()
	pending := t.pending
	t.pending = nil
	t.mu.Unlock()
	maps.DeleteFunc(pending, func(_ string, slot *vmm.Slot) bool { return !slot.Process.Alive() })
	// Every kernel thread is a child of pid 2, and the newest come last.
	threads, _ := os.ReadFile(t.proc + "/2/task/2/children")
	for _, pid := range slices.Backward(strings.Fields(string(threads))) {
		if len(pending) == 0 {
			break
		}
		name, _ := os.ReadFile(t.proc + "/" + pid + "/comm")
		if slot := pending[string(name)]; slot != nil && slot.Process.Alive() {
			_ = slot.Cgroup.Set("cgroup.procs", pid)
		}
		delete(pending, string(name))
		looked++
	}
	return looked
}
