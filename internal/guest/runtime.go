package guest

import (
	"fmt"
	"os"
	"runtime"
	"runtime/debug"
	"runtime/metrics"
	"strings"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
)

// heapSlack covers the runtime's own memory and some megabytes of garbage.
const heapSlack = 14 << 20

// tuneRuntime makes the agent silent when idle. Left alone, Go collects every
// two minutes, which wakes the guest and dirties pages that it shares with its
// template. With only a memory limit it collects when it has allocated.
func tuneRuntime() {
	runtime.GOMAXPROCS(min(runtime.NumCPU(), 2)) // also stops its polling of cgroups
	debug.SetGCPercent(-1)
	paceCollector(struct{}{})
}

// paceCollector sets the limit from what is live, now and after every collection.
func paceCollector(struct{}) {
	samples := []metrics.Sample{{Name: "/gc/heap/live:bytes"}, {Name: "/memory/classes/heap/stacks:bytes"}}
	metrics.Read(samples)
	live := samples[0].Value.Uint64() + samples[1].Value.Uint64()
	debug.SetMemoryLimit(int64(heapSlack + live*3/2))
	runtime.AddCleanup(new(*byte), paceCollector, struct{}{})
}

// warmUp does once, before a template is captured, what each of its sandboxes
// would otherwise do during its first command.
func (a *agent) warmUp() {
	// The protobuf runtime builds a type's tables when it first meets it.
	for _, message := range []proto.Message{
		&guestv1.StartRequest{Command: &guestv1.Command{Env: map[string]string{"": ""}}},
		&guestv1.Event{Event: &guestv1.Event_Process{Process: &guestv1.Process{}}},
		&guestv1.Event{Event: &guestv1.Event_Output{Output: &guestv1.Output{}}},
		&guestv1.Event{Event: &guestv1.Event_Exit{Exit: &guestv1.Exit{}}},
	} {
		if wire, err := proto.Marshal(message); err == nil {
			_ = proto.Unmarshal(wire, message)
		}
	}
	_, _ = a.accounts.Lookup("")
	mapOwnCode()
	runtime.GC()
}

// mapOwnCode fills in the page tables for the agent's file, which is in memory
// anyway, so that code run for the first time takes no page fault.
func mapOwnCode() {
	maps, _ := os.ReadFile("/proc/self/maps")
	for line := range strings.Lines(string(maps)) {
		var start, end uintptr
		if _, err := fmt.Sscanf(line, "%x-%x", &start, &end); err == nil && strings.Contains(line, "/") {
			_, _, _ = unix.Syscall(unix.SYS_MADVISE, start, end-start, unix.MADV_POPULATE_READ)
		}
	}
}
