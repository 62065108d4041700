package egress

import (
	"io"
	"net"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/network"
)

// BenchmarkRelay is the relay at its worst, with no VM to be the bottleneck: a download
// through it, as a share of one from a server on the link itself.
func BenchmarkRelay(b *testing.B) {
	const size = 256 << 20
	r := newRig(b, Config{}, Guest{Policy: allow("a.test")})
	send := func(conn net.Conn) {
		defer conn.Close()
		for block, sent := make([]byte, 1<<20), 0; sent < size; sent += len(block) {
			_, _ = conn.Write(block)
		}
	}
	var near net.Listener
	check(b, r.slot.Net.Do(func() (err error) {
		near, err = net.Listen("tcp4", network.Resolver.Addr().String()+":0")
		return err
	}))
	defer near.Close()
	go func() {
		for conn, err := near.Accept(); err == nil; conn, err = near.Accept() {
			send(conn)
		}
	}()
	addresses, buffer := []string{near.Addr().String(), r.at("a.test", serve(b, send))}, make([]byte, 1<<20)
	var spent [2]time.Duration
	for b.Loop() {
		for i, address := range addresses {
			start := time.Now()
			conn, err := r.open("tcp", address)
			check(b, err)
			for got := 0; got < size; got += len(buffer) {
				_, err := io.ReadFull(conn, buffer)
				check(b, err)
			}
			spent[i] += time.Since(start)
		}
	}
	b.ReportMetric(float64(b.N)*size/1e6/spent[1].Seconds(), "relayed-MB/s")
	b.ReportMetric(spent[0].Seconds()/spent[1].Seconds(), "x-link")
}
