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

func TestOnlyASilentPeerIsPassedOver(t *testing.T) {
	const reads = 16
	for name, test := range map[string]struct {
		pace, knownAfter time.Duration
		served           [2]int32 // in each of two rounds
	}{
		"quick":          {time.Millisecond, 0, [2]int32{reads, reads}},
		"busy":           {peerPatience / 2, 0, [2]int32{reads, reads}},
		"announced late": {time.Millisecond, relistAfter, [2]int32{0, reads}},
		"silent":         {time.Hour, 0, [2]int32{0, 0}},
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
				} else if want == 0 {
					waited += time.Since(start)
				}
				time.Sleep(relistAfter)
			}
			if waited > peerPatience {
				t.Errorf("%s: reads waited %v in vain", name, waited)
			}
		})
	}
}
