package sysinit

import (
	"errors"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"strconv"
	"strings"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// UseClocksource has the kernel keep its time by a clock that is to jump.
func (*System) UseClocksource(name string) error {
	const path = "/sys/devices/system/clocksource/clocksource0/current_clocksource"
	inUse := func() bool {
		current, _ := os.ReadFile(path)
		return strings.TrimSpace(string(current)) == name
	}
	if !inUse() && (os.WriteFile(path, []byte(name), 0) != nil || !inUse()) {
		return fmt.Errorf("its kernel cannot keep time by %s", name)
	}
	// The kernel would take the jump for a CPU that hangs.
	_ = os.WriteFile("/sys/module/rcupdate/parameters/rcu_cpu_stall_suppress", []byte("1"), 0)
	return nil
}

// kernelTimers are the beginnings of the names of the functions by which the kernel keeps house.
var kernelTimers = []string{"tick_", "watchdog_", "sched_", "dl_", "inactive_task_", "hrtick", "sync_timer_", "perf_", "tcp_", "qdisc_", "napi_", "blk_", "kvfree_", "schedule_page_work_"}

// listedTimer matches a timer's two lines in /proc/timer_list: its address and function, its
// latest time on its own clock, and how far off that is.
var listedTimer = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`#\d+: <(\w+)>, (\S+), .*\n # expires at \d+-(\d+) nsecs \[in -?\d+ to (-?\d+) nsecs\]`)
})

// pendingTimers returns when each timer that may be a program's is to fire. One that is set again has
// another key.
func pendingTimers() (map[string]time.Time, error) {
	now := time.Now()
	list, err := os.ReadFile("/proc/timer_list")
	return parseTimers(string(list), now), err
}

func parseTimers(list string, now time.Time) map[string]time.Time {
	timers := map[string]time.Time{}
listed:
	for _, match := range listedTimer().FindAllStringSubmatch(list, -1) {
		for _, prefix := range kernelTimers {
			if strings.HasPrefix(match[2], prefix) {
				continue listed
			}
		}
		// Some programs wait for ever by a timer at the end of time.
		if in, err := strconv.ParseInt(match[4], 10, 64); err == nil && in < int64(10*365*24*time.Hour) {
			timers[match[1]+" "+match[3]] = now.Add(time.Duration(in))
		}
	}
	return timers
}

// CatchUpTimers fires the timers that a jump of the clock has passed, and aims each CPU's next
// interrupt anew. Any timer that is overdue does that for the CPU on which it is set.
func (*System) CatchUpTimers() error {
	runtime.LockOSThread()
	defer runtime.UnlockOSThread()
	var own unix.CPUSet
	if err := unix.SchedGetaffinity(0, &own); err != nil {
		return os.NewSyscallError("sched_getaffinity", err)
	}
	timer, err := unix.TimerfdCreate(unix.CLOCK_MONOTONIC, unix.TFD_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("timerfd_create", err)
	}
	defer unix.Close(timer)
	overdue := func() error {
		return unix.TimerfdSettime(timer, unix.TFD_TIMER_ABSTIME, &unix.ItimerSpec{Value: unix.Timespec{Nsec: 1}}, nil)
	}
	if own.Count() == 1 {
		return overdue()
	}
	// The kernel cuts this down to the CPUs that are online, now and later.
	var all unix.CPUSet
	all.Fill()
	for cpu, left := 0, own.Count(); left > 0; cpu++ {
		if own.IsSet(cpu) {
			var one unix.CPUSet
			one.Set(cpu)
			err, left = errors.Join(err, unix.SchedSetaffinity(0, &one), overdue()), left-1
		}
	}
	return errors.Join(err, unix.SchedSetaffinity(0, &all))
}
