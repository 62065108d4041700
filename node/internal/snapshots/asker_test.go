package snapshots

import (
	"io"
	"log/slog"
	"net/http"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
)

// A pacedPeer answers one read at a time, and takes a while over each piece.
type pacedPeer struct {
	pace time.Duration
	turn chan struct{}
}

const piecesRead = 8

func (p pacedPeer) RoundTrip(r *http.Request) (*http.Response, error) {
	body, w := io.Pipe()
	go func() {
		defer w.Close()
		p.turn <- struct{}{}
		defer func() { <-p.turn }()
		for range piecesRead {
			select {
			case <-r.Context().Done():
				return
			case <-time.After(p.pace):
				_, _ = w.Write(make([]byte, peerPiece))
			}
		}
	}()
	return &http.Response{StatusCode: http.StatusOK, Body: body}, nil
}

func TestOnlyASilentOrTricklingPeerIsPassedOver(t *testing.T) {
	const reads = 16
	for name, test := range map[string]struct {
		pace, knownAfter time.Duration
		served           [2]int32      // in each of two rounds
		longest          time.Duration // that both may take
	}{
		"quick":          {time.Millisecond, 0, [2]int32{reads, reads}, time.Second},
		"busy":           {peerPatience / 10, 0, [2]int32{reads, reads}, 2 * peerReadLimit},
		"announced late": {time.Millisecond, relistAfter, [2]int32{0, reads}, time.Second},
		"trickling":      {peerPatience * 2 / 3, 0, [2]int32{2, 0}, peerReadLimit},
		"silent":         {time.Hour, 0, [2]int32{0, 0}, peerPatience},
	} {
		synctest.Test(t, func(t *testing.T) {
			began := time.Now()
			peers := &Peers{Net: &rpc.Net{Transport: pacedPeer{test.pace, make(chan struct{}, 1)}}, Having: func(string, string) []string {
				if time.Since(began) < test.knownAfter {
					return nil
				}
				return []string{"peer"}
			}}
			ask := peers.of(Want{ID: "bake", Bake: "bake"}, slog.New(slog.DiscardHandler))
			var waited time.Duration
			for round, want := range test.served {
				var served atomic.Int32
				var group sync.WaitGroup
				start := time.Now()
				for range reads {
					group.Go(func() {
						if ask(t.Context(), vmm.MemoryFile, []sparse.Range{{End: piecesRead * peerPiece}}) != nil {
							served.Add(1)
						}
					})
				}
				if group.Wait(); served.Load() != want {
					t.Errorf("%s: the peer served %d reads of round %d, want %d", name, served.Load(), round, want)
				}
				waited += time.Since(start)
				time.Sleep(relistAfter)
			}
			if waited > test.longest {
				t.Errorf("%s: reads waited %v, want %v at most", name, waited, test.longest)
			}
		})
	}
}
