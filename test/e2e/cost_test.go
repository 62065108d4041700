package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"
)

// cost is what something took of the node's process.
type cost struct {
	grewMiB int
	cpu     time.Duration
}

func (n *testNode) costOf(t testing.TB, act func()) cost {
	pid := n.process.Process.Pid
	check(t, os.WriteFile(fmt.Sprintf("/proc/%d/clear_refs", pid), []byte("5"), 0)) // resets the peak
	memory, cpu := numberOf(t, pid, "VmRSS"), cpuTime(fmt.Sprint("/proc/", pid))
	act()
	return cost{(numberOf(t, pid, "VmHWM") - memory) >> 10, cpuTime(fmt.Sprint("/proc/", pid)) - cpu}
}

// cpuTime reads a process's or a thread's folder in /proc. One that has ended had none.
func cpuTime(dir string) time.Duration {
	content, _ := os.ReadFile(dir + "/stat")
	const userField, tick = 11, 10 * time.Millisecond
	var user, system int64
	if fields := strings.Fields(string(content[strings.LastIndex(string(content), ")")+1:])); len(fields) > userField {
		_, _ = fmt.Sscan(strings.Join(fields[userField:], " "), &user, &system)
	}
	return time.Duration(user+system) * tick
}

// statusOf reads a field of /proc/PID/status.
func statusOf(t testing.TB, pid any, field string) string {
	t.Helper()
	_, rest, found := strings.Cut(string(must(os.ReadFile(fmt.Sprint("/proc/", pid, "/status")))(t)), "\n"+field+":")
	if !found {
		t.Fatalf("the process %v has no %s", pid, field)
	}
	value, _, _ := strings.Cut(rest, "\n")
	return strings.TrimSpace(value)
}

// numberOf reads the first number of such a field.
func numberOf(t testing.TB, pid any, field string) (number int) {
	t.Helper()
	must(fmt.Sscan(statusOf(t, pid, field), &number))(t)
	return number
}
