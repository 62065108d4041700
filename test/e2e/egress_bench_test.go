package e2e

import (
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// BenchmarkEgress reports a guest's throughput under a domain rule as a multiple of its
// throughput to a server on its own tap: the median of pairs of transfers, which take
// turns to go first. The server times them, from its accept to the guest's close.
func BenchmarkEgress(b *testing.B) {
	const mebibytes = 64
	w := newWorld(b)
	w.resolve("a.test", "203.0.113.10")
	n := w.startNode(b, "[limits]\nnetwork_bytes_per_second = \"1000GiB\"\n")
	guest := n.create(b, allowing("a.test"))
	slot := namespace{must(os.Open(fmt.Sprintf("/proc/%d/ns/net", n.vmPIDs()[0])))(b)}
	defer slot.file.Close()
	hosts := []string{protocol.WorkloadLink.HostIP, "a.test"}
	listeners := []net.Listener{slot.listen(b, hosts[0]+":9000"), w.listen(b, "203.0.113.10:9000")}

	for _, direction := range []struct {
		name, dd string
		sends    int // the server
	}{
		{"download", "of=/dev/null bs=1M", mebibytes},
		{"upload", fmt.Sprint("if=/dev/zero bs=1M count=", mebibytes), 0},
	} {
		transfer := func(b *testing.B, route int) float64 {
			took := make(chan time.Duration, 1)
			go func() {
				defer close(took)
				conn, err := listeners[route].Accept()
				if err != nil {
					return
				}
				defer conn.Close()
				start, block, sent := time.Now(), make([]byte, 1<<20), 0
				for range direction.sends {
					n, _ := conn.Write(block)
					sent += n
				}
				_ = conn.(*net.TCPConn).CloseWrite()
				if received, _ := io.Copy(io.Discard, conn); sent+int(received) == mebibytes<<20 {
					took <- time.Since(start)
				}
			}()
			guest.in(b).sh(fmt.Sprintf("nc %s 9000 -e dd %s status=none", hosts[route], direction.dd))
			spent, whole := <-took
			if !whole {
				b.Fatalf("the transfer with %s was cut short", hosts[route])
			}
			return mebibytes / spent.Seconds()
		}
		b.Run(direction.name, func(b *testing.B) {
			transfer(b, 1) // touches the guest's pages
			var ratios, speeds []float64
			for b.Loop() {
				var speed [2]float64
				for turn := range 2 {
					route := (turn + len(ratios)) % 2
					speed[route] = transfer(b, route)
				}
				ratios, speeds = append(ratios, speed[1]/speed[0]), append(speeds, speed[1])
			}
			slices.Sort(ratios)
			slices.Sort(speeds)
			b.ReportMetric(ratios[len(ratios)/2], "x-tap")
			b.ReportMetric(speeds[len(speeds)/2], "MiB/s")
		})
	}
}
