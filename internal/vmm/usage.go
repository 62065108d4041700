package vmm

import (
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// Usage is what a VMM takes of its host. It is zero for one that has ended.
type Usage struct {
	// Private is how many bytes of memory the host would get back if it ended.
	Private int64
	// Resident adds the pages of files that it has mapped, such as its snapshot's memory.
	Resident int64
	// Faulted counts the bytes of all pages that it has faulted in, also those given back since.
	Faulted int64
	// Written counts the bytes that it has written to files, also over what was there.
	Written int64
	// CPU is the time that it has run for.
	CPU time.Duration
}

// SaveSize is the most that a Save puts on the disk.
type SaveSize struct {
	// Written always takes new room. Cloned takes none as a rule, where there is reflink.
	Written, Cloned int64
}

// StateSize is ample for a machine's devices and CPUs.
const StateSize = 1 << 20

// A measure is a VMM's usage at some time.
type measure struct {
	Usage
	at time.Time
}

// Reading /proc for each of thousands of idle VMMs would take a good part of a CPU. In under
// idleCPU a VMM can take no more than a few MiB, so until it has used that, the last measure stands.
const idleCPU, measureLasts = time.Millisecond, 10 * time.Second

func (h *pidHandle) Usage() Usage {
	var clock unix.Timespec
	if unix.ClockGettime(int32(^h.pid<<3|2), &clock) != nil { // as clock_getcpuclockid(3) has it
		return Usage{}
	}
	cpu := time.Duration(clock.Nano())
	if last := h.measured.Load(); last != nil && cpu-last.CPU < idleCPU && time.Since(last.at) < measureLasts {
		return last.Usage
	}
	u := h.readUsage()
	u.CPU = cpu
	h.measured.Store(&measure{u, time.Now()})
	return u
}

func (h *pidHandle) readUsage() Usage {
	// The numbers are the fields' places, by proc(5). Those of stat count from after the name.
	statm, stat, io := h.numbers("statm"), h.numbers("stat"), h.numbers("io")
	if len(statm) < 3 || len(stat) < 10 {
		return Usage{}
	}
	page := int64(os.Getpagesize())
	u := Usage{Private: (statm[1] - statm[2]) * page, Resident: statm[1] * page, Faulted: (stat[7] + stat[9]) * page}
	if len(io) > 11 { // the kernel may be built without it
		u.Written = io[11]
	}
	return u
}

// numbers reads the words of one of the process's files. Any that is no number is zero.
func (h *pidHandle) numbers(file string) (numbers []int64) {
	content, _ := os.ReadFile(fmt.Sprintf("/proc/%d/%s", h.pid, file))
	text := string(content)
	for word := range strings.FieldsSeq(text[strings.LastIndexByte(text, ')')+1:]) {
		n, _ := strconv.ParseInt(word, 10, 64)
		numbers = append(numbers, n)
	}
	return numbers
}
