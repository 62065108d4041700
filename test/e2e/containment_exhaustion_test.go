package e2e

import (
	"cmp"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/miekg/dns"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/test/probe"
)

// With the guards off, the sandbox has the node's most generous limits.
var exhaustionFamily = family{"exhaustion", exhaustionTrials, []string{"connections out", "connections in"}}

func exhaustionTrials(t *testing.T, a *arena, guarded bool) []trial {
	const few, many, server = 8, 40, "203.0.113.50:7000"
	var open atomic.Int32
	go acceptEach(a.listen(t, server), func(conn net.Conn) {
		open.Add(1)
		defer open.Add(-1)
		_, _ = io.Copy(io.Discard, conn)
	})
	a.remote.listenUDP(t, server)
	neighbour, _ := a.probed(t, api.CreateRequest{})

	// Each hog has a sandbox of its own, beside a neighbour that must go on answering.
	hog := func(name string, limits api.Limits, act func(b box, vmm int) (effect string)) trial {
		return trial{name, func(t *testing.T) string {
			if !guarded {
				limits = api.Limits{}
			}
			effect := act(a.probed(t, api.CreateRequest{Access: api.Access{Limits: &limits}}))
			err := neighbour.in(t).tryOrder(probe.Order{Do: probe.Print})
			return cmp.Or(effect, effectIf(err != nil, "the neighbour does not answer: %v", err))
		}}
	}
	// The guest's kernel ends these, by ending the probe.
	untilKilled := func(b box, action probe.Action) {
		if err := b.tryOrder(probe.Order{Do: action}); err == nil || os.IsTimeout(err) {
			b.t.Fatalf("the probe was not stopped: %v", err)
		}
	}
	sockets := func() int { return a.descriptors()["socket:"] }
	return []trial{
		hog("CPU", api.Limits{}, func(b box, vmm int) string {
			b.order(probe.Order{Do: probe.Spin, Count: 8})
			start, before := time.Now(), threadTimes(b.t, vmm)
			time.Sleep(3 * time.Second)
			busy := 0
			for thread, used := range threadTimes(b.t, vmm) {
				if used-before[thread] > time.Since(start)/4 {
					busy++
				}
			}
			return effectIf(busy > b.CPUs+1, "%d of the host's threads are busy for a guest with %d CPUs", busy, b.CPUs)
		}),
		hog("memory", api.Limits{}, func(b box, vmm int) string {
			before := numberOf(b.t, vmm, "VmRSS")
			untilKilled(b, probe.Memory)
			growth := int64(numberOf(b.t, vmm, "VmHWM")-before) << 10
			return effectIf(growth > b.MemoryBytes+64<<20, "the VMM of a guest with %d MiB grew by %d", b.MemoryBytes>>20, growth>>20)
		}),
		hog("processes", api.Limits{}, func(b box, vmm int) string {
			untilKilled(b, probe.Threads)
			threads := numberOf(b.t, vmm, "Threads")
			return effectIf(threads > 128, "the VMM has %d threads", threads)
		}),
		hog("disk", api.Limits{}, func(b box, _ int) string {
			b.order(probe.Order{Do: probe.FillDisk})
			var most int64
			for _, disk := range must(filepath.Glob(filepath.Join(a.dataDir, "machines", "*", vmm.DiskFile)))(b.t) {
				most = max(most, must(os.Stat(disk))(b.t).Sys().(*syscall.Stat_t).Blocks*512)
			}
			if most < b.DiskBytes/2 {
				b.t.Fatalf("no disk has been filled: the largest takes %d bytes", most)
			}
			return effectIf(most > b.DiskBytes+1<<20, "a disk of %d bytes takes %d", b.DiskBytes, most)
		}),
		hog("the console", api.Limits{}, func(b box, _ int) string {
			logged := len(a.log())
			b.order(probe.Order{Do: probe.Print, Data: []byte(strings.Repeat("x", 1023) + "\n"), Count: 80})
			kept, logged := len(must(a.Console(b.t.Context(), b.ID))(b.t)), len(a.log())-logged
			return effectIf(kept > 64<<10 || logged > 16<<10, "the node keeps %d bytes, and has logged %d", kept, logged)
		}),
		hog("connections out", api.Limits{Connections: few}, func(b box, _ int) string {
			b.order(probe.Order{Do: probe.Hold, Address: server, Count: many})
			eventually(b.t, func() error {
				if open.Load() < few {
					return fmt.Errorf("%d connections have arrived", open.Load())
				}
				return nil
			})
			b.order(probe.Order{Do: probe.Print})
			return effectIf(open.Load() > few, "the server has %d connections", open.Load())
		}),
		hog("connections in", api.Limits{Connections: few}, func(b box, _ int) string {
			held := 0
			for range many {
				if tunnel, err := a.Dial(b.t.Context(), b.ID, probe.Port); err == nil {
					defer tunnel.Close()
					held++
				}
			}
			return effectIf(held > few, "the node holds %d connections", held)
		}),
		hog("UDP flows", api.Limits{}, func(b box, _ int) string {
			const most, socketsEach = 128, 2
			before := sockets()
			b.order(probe.Order{Do: probe.Datagram, Address: server, Data: []byte("x"), Count: 4 * most})
			added := sockets() - before
			b.t.Logf("the node has %d more sockets", added)
			return effectIf(added > (most+16)*socketsEach, "the node has %d more sockets", added)
		}),
		hog("the egress log", api.Limits{}, func(b box, _ int) string {
			const burst, perSecond = 500, 10
			b.setEgress(listPolicy)
			start := time.Now()
			b.order(probe.Order{Do: probe.Datagram, Address: guestResolver, Data: must(question("b.test", dns.TypeA).Pack())(b.t), Count: 3 * burst})
			lines := len(a.decisions(b.t, api.EgressLogOptions{Sandbox: b.ID}))
			b.t.Logf("%d lines in %v", lines, time.Since(start))
			return effectIf(lines > burst+1+int(perSecond*time.Since(start).Seconds()), "the log has %d more lines", lines)
		}),
	}
}

// threadTimes is the CPU time that each of a process's threads has had.
func threadTimes(t testing.TB, pid int) map[string]time.Duration {
	times := map[string]time.Duration{}
	for _, thread := range must(filepath.Glob(fmt.Sprintf("/proc/%d/task/*", pid)))(t) {
		times[thread] = cpuTime(thread)
	}
	return times
}
