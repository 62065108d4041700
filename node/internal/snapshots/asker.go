package snapshots

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"log/slog"
	"net/http"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
)

const (
	// peersAsked bounds the peers that one fill tries.
	peersAsked = 3
	// A peer is silent once it has sent no peerPiece, for any of a fill's reads, within peerPatience.
	peerPatience = 2 * time.Second
	peerPiece    = 64 << 10
	// peerReadLimit ends a read that trickles. It allows for the fill's other reads, and a busy host.
	peerReadLimit = 30 * time.Second
	// relistAfter spaces the looks for more peers, of which gossip may tell late.
	relistAfter = time.Second
)

// An asker gets one snapshot's blocks from peers. It asks none again that has failed it.
type asker struct {
	*Peers
	want Want
	log  *slog.Logger

	mu     sync.Mutex
	chosen []*peer
	listed time.Time
}

type peer struct {
	id     string
	heard  atomic.Pointer[time.Time]
	failed atomic.Bool
	lacks  sync.Map // the names of files
}

func (ps *Peers) of(want Want, log *slog.Logger) chunkstore.Peer {
	if ps == nil {
		return nil
	}
	return (&asker{Peers: ps, want: want, log: log}).ask
}

func (a *asker) peers() []*peer {
	a.mu.Lock()
	defer a.mu.Unlock()
	if len(a.chosen) < peersAsked && time.Since(a.listed) >= relistAfter {
		a.listed = time.Now()
		for _, id := range a.Having(a.want.Build, a.want.Node) {
			if len(a.chosen) < peersAsked && !slices.ContainsFunc(a.chosen, func(p *peer) bool { return p.id == id }) {
				p := &peer{id: id}
				p.heard.Store(&time.Time{})
				a.chosen = append(a.chosen, p)
			}
		}
	}
	return a.chosen
}

func (a *asker) ask(ctx context.Context, name string, ranges []sparse.Range) []byte {
	want := a.want
	request := blocksRequest{IDs: []string{want.ID}, File: name, Ranges: ranges}
	if want.Bake != "" && slices.Contains(vmm.SharedFiles, name) {
		request.IDs = append(request.IDs, want.Bake)
	}
	for _, p := range a.peers() {
		_, lacks := p.lacks.Load(name)
		if lacks || p.failed.Load() || len(request.IDs) == 1 && want.ID != want.Bake && p.id != want.Node {
			continue
		}
		request.Keep = p.id == want.Node
		switch data, err := p.read(ctx, a.Net, request); {
		case data != nil || ctx.Err() != nil:
			return data
		case err == nil:
			p.lacks.Store(name, nil)
		case !p.failed.Swap(true):
			a.log.Info("a fetch goes on without a peer", "snapshot", want.ID, "peer", p.id, "error", err)
		}
	}
	return nil
}

// read returns nothing if the peer lacks the file.
func (p *peer) read(ctx context.Context, net *rpc.Net, r blocksRequest) ([]byte, error) {
	ctx, stop := context.WithTimeout(ctx, peerReadLimit)
	defer stop()
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	go func() {
		p.awaitSilence(ctx)
		cancel(rpc.ErrSilent)
	}()
	body, _ := json.Marshal(r) // nothing in it can fail
	request, err := http.NewRequestWithContext(ctx, http.MethodPost, "https://"+p.id+blocksPath, bytes.NewReader(body))
	if err != nil {
		return nil, err
	}
	response, err := net.RoundTrip(request)
	if err != nil {
		return nil, err
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return nil, nil
	}
	data := make([]byte, sparse.Total(r.Ranges))
	for piece := range slices.Chunk(data, peerPiece) {
		if _, err := io.ReadFull(response.Body, piece); err != nil {
			return nil, err
		}
		now := time.Now()
		p.heard.Store(&now)
	}
	return data, nil
}

// awaitSilence does not time one read, since on a busy host that waits behind the fill's others.
func (p *peer) awaitSilence(ctx context.Context) {
	for wait := peerPatience; wait > 0 && retry.Sleep(ctx, wait) == nil; {
		wait = peerPatience - time.Since(*p.heard.Load())
	}
}
