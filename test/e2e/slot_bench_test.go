package e2e

import (
	"crypto/rand"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
)

// BenchmarkSlotOperations counts, for each create and delete, the operations that take a lock of the
// whole host and that `make bench-host` lacks. The kernel's tracer does the counting.
func BenchmarkSlotOperations(b *testing.B) {
	needFirecracker(b, "it counts what cgroups and the jailer need")
	const rounds = 10
	tracing := b.TempDir()
	check(b, unix.Mount("tracefs", tracing, "tracefs", 0, ""))
	defer func() { check(b, unix.Unmount(tracing, unix.MNT_DETACH)) }()
	n, _ := baseNode(b, fewSpares)
	cycle := func() {
		sandbox := n.create(b, api.CreateRequest{Template: api.DefaultTemplate})
		n.awaitSpares(b)
		sandbox.delete()
	}
	for range 3 {
		cycle() // which leaves slots to be used again
	}

	group := "kiln" + rand.Text()[:8]
	order := func(file, line string) {
		f := must(os.OpenFile(filepath.Join(tracing, file), os.O_WRONLY|os.O_APPEND, 0))(b)
		defer f.Close()
		must(fmt.Fprintln(f, line))(b)
	}
	functions := map[string]string{
		"cgroups-made": "cgroup_mkdir", "cgroups-removed": "cgroup_rmdir", "cgroup-moves": "cgroup_attach_task", "cpu-limits": "cpu_max_write",
		"namespaces": "setup_net", "taps-attached": "tun_chr_open", "mount-tables": "__x64_sys_pivot_root",
	}
	for _, function := range functions {
		order("kprobe_events", fmt.Sprintf("p:%s/%s %[2]s", group, function))
		defer order("kprobe_events", fmt.Sprintf("-:%s/%s", group, function))
	}
	instance := filepath.Join("instances", group)
	check(b, os.Mkdir(filepath.Join(tracing, instance), 0o700))
	defer os.Remove(filepath.Join(tracing, instance))
	order(filepath.Join(instance, "events", group, "enable"), "1")
	for range rounds {
		cycle()
	}
	order(filepath.Join(instance, "events", group, "enable"), "0")
	trace := string(must(os.ReadFile(filepath.Join(tracing, instance, "trace")))(b))
	for b.Loop() {
	}
	for unit, function := range functions {
		b.ReportMetric(float64(strings.Count(trace, " "+function+": ("))/rounds, unit)
	}
	b.ReportMetric(0, "ns/op")
}
