package egress

import (
	"bytes"
	"io"
	"math/rand/v2"
	"net"
	"testing"
	"time"

	"golang.org/x/time/rate"
)

func connectedPair(t *testing.T) (near, far *net.TCPConn) {
	listener, err := net.ListenTCP("tcp4", &net.TCPAddr{IP: net.IPv4(127, 0, 0, 1)})
	check(t, err)
	defer listener.Close()
	near, err = net.DialTCP("tcp4", nil, listener.Addr().(*net.TCPAddr))
	check(t, err)
	far, err = listener.AcceptTCP()
	check(t, err)
	t.Cleanup(func() { _, _ = near.Close(), far.Close() })
	return near, far
}

// Each message must arrive whole before the next is sent, so bytes that were held for
// good would stop the test.
func TestBatchingHoldsNothingBack(t *testing.T) {
	for name, sizes := range map[string][]int{
		"a transfer that ends within a chunk": {bulk + chunk + 1},
		"single bytes after transfers":        {bulk + 3*chunk, 1, 1, 2*bulk + 5, 1, chunk - 1},
	} {
		t.Run(name, func(t *testing.T) {
			sender, from := connectedPair(t)
			to, receiver := connectedPair(t)
			check(t, receiver.SetReadDeadline(time.Now().Add(time.Minute)))
			go func() {
				if splice(to, from, rate.NewLimiter(rate.Inf, chunk), func(int) error { return nil }) == nil {
					_ = to.CloseWrite()
				}
			}()
			random := rand.NewChaCha8([32]byte{})
			for i, size := range sizes {
				sent, got := make([]byte, size), make([]byte, size)
				_, _ = random.Read(sent)
				go func() {
					if _, _ = sender.Write(sent); i == len(sizes)-1 {
						_ = sender.CloseWrite()
					}
				}()
				if _, err := io.ReadFull(receiver, got); err != nil || !bytes.Equal(got, sent) {
					t.Fatalf("message %d did not arrive as it was sent: %v", i, err)
				}
			}
			if rest, err := io.ReadAll(receiver); err != nil || len(rest) > 0 {
				t.Errorf("the end came as %d bytes and %v", len(rest), err)
			}
		})
	}
}
