package firecracker

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/vmm"
)

// confineTimer moves the kernel thread that injects a guest's PIT interrupts into
// the VM's cgroup, so that a guest which asks for many pays for them. It waits a
// moment first, because a move takes a global lock that a start must not meet.
//
// There is no such thread on arm64, and none is visible from a container.
func confineTimer(slot *vmm.Slot) {
	if slot.Cgroup == "" {
		return
	}
	time.AfterFunc(time.Second, func() {
		name := fmt.Sprintf("kvm-pit/%d\n", slot.Process.PID)
		// Every kernel thread is a child of pid 2, and the newest come last.
		threads, _ := os.ReadFile("/proc/2/task/2/children")
		for _, pid := range slices.Backward(strings.Fields(string(threads))) {
			if !slot.Process.Alive() {
				return
			}
			if comm, _ := os.ReadFile("/proc/" + pid + "/comm"); string(comm) == name {
				_ = slot.Cgroup.Set("cgroup.procs", pid)
				return
			}
		}
	})
}
