package snapshots

import (
	"encoding/json"
	"io"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"time"

	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/node/internal/fleet/rpc"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// Peers are the other nodes of a fleet, which are asked for blocks before the store.
type Peers struct {
	Net *rpc.Net
	// Having lists those that are up and may have a build, and the node named last, if it is up.
	Having func(build, last string) []string
}

const blocksPath = rpc.Prefix + "blocks"

// A blocksRequest is answered with the bytes of its ranges, from the first of the snapshots that
// the peer has whole.
type blocksRequest struct {
	IDs    []string       `json:"ids"`
	File   string         `json:"file"`
	Ranges []sparse.Range `json:"ranges"`
	// Keep asks the peer to keep the first for a while, though it is about to lose its sandbox.
	Keep bool `json:"keep,omitempty"`
}

// serveBlocks checks nothing of what it reads, since the asker does.
func (c *Cache) serveBlocks(w http.ResponseWriter, r *http.Request) {
	var request blocksRequest
	err := json.NewDecoder(http.MaxBytesReader(w, r.Body, 1<<20)).Decode(&request)
	absurd := func(r sparse.Range) bool { return r.Start < 0 || r.End < r.Start || r.Len() > chunkstore.MaxPeerRead }
	if err != nil || slices.ContainsFunc(request.Ranges, absurd) || sparse.Total(request.Ranges) > chunkstore.MaxPeerRead || request.File != filepath.Base(request.File) {
		http.Error(w, "that is no request for blocks", http.StatusBadRequest)
		return
	}
	for i, id := range request.IDs {
		if !ids.Valid(id) || !c.IsWhole(id) {
			continue
		}
		if request.Keep && i == 0 {
			c.lend(id)
		}
		if f, err := os.Open(filepath.Join(c.Path(id), request.File)); err == nil {
			defer f.Close()
			_, _ = io.Copy(w, (&sparse.Map{Data: request.Ranges}).Gather(f))
			return
		}
	}
	http.NotFound(w, r)
}

// lendFor outlasts the longest that a fill waits before it asks for the rest.
const lendFor = lingerFor + 5*time.Second

// lend holds a snapshot until no peer has read it for lendFor.
func (c *Cache) lend(id string) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if h := c.held[id]; h == nil || h.lent == nil {
		h, release := c.hold(id)
		h.lent = time.AfterFunc(lendFor, func() {
			c.mu.Lock()
			h.lent = nil
			c.mu.Unlock()
			if c.life.Err() == nil { // or else the next node sweeps it
				release()
			}
		})
	} else if h.lent.Stop() {
		h.lent.Reset(lendFor)
	}
}
