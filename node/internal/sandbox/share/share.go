// Package share carries the connections of guests to the servers of their shared volumes. It reads
// nothing of what passes.
package share

import (
	"context"
	"log/slog"
	"net"
	"time"

	"golang.org/x/time/rate"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A Dial connects to a volume's server, on whichever node, and starts one if there is none.
type Dial func(ctx context.Context, tenant string, m state.Mount) (net.Conn, error)

// A Relay is safe for concurrent use.
type Relay struct {
	log   *slog.Logger
	ready chan struct{}
	dial  Dial
}

// New returns a relay whose connections wait for Start.
func New(log *slog.Logger) *Relay { return &Relay{log: log, ready: make(chan struct{})} }

// Start must be called once.
func (r *Relay) Start(dial Dial) {
	r.dial = dial
	close(r.ready)
}

// Dial is that of Start.
func (r *Relay) Dial(ctx context.Context, tenant string, m state.Mount) (net.Conn, error) {
	select {
	case <-r.ready:
		return r.dial(ctx, tenant, m)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// Connect lets a guest reach its shared volumes, until its slot is disconnected.
func (r *Relay) Connect(g access.Guest, slot *vmm.Slot) error {
	for _, m := range g.Record.Mounts {
		if !m.Shared {
			continue
		}
		if slot.Net == nil {
			return api.Errorf(api.CodeInvalidRequest, "the shared volume %s: %v; run the node as root", m.Volume, microvm.ErrNoNamespace)
		}
		listener, err := slot.Net.ListenForShare(m.Index)
		if err != nil {
			return err
		}
		life, end := context.WithCancel(context.Background())
		slot.Connect(vmm.CloserFunc(end))
		slot.Connect(listener)
		go r.serve(life, listener, g, m)
	}
	return nil
}

// serve keeps one connection for a mount, since that is all that a kernel needs. Each costs the store a
// read, so a guest gets few.
func (r *Relay) serve(life context.Context, listener net.Listener, g access.Guest, m state.Mount) {
	pace, dropLast := rate.NewLimiter(1, 5), func() {}
	for pace.Wait(life) == nil {
		conn, err := listener.Accept()
		if err != nil {
			continue // life ends before the listener does
		}
		dropLast()
		ctx, drop := context.WithCancel(life)
		dropLast = drop
		context.AfterFunc(ctx, func() { duplex.Reset(conn) })
		go func() {
			defer drop()
			if server := r.await(ctx, g, m); server != nil {
				duplex.Join(ctx, fenced{conn, g.Fence}, server)
			}
		}()
	}
}

// await outlasts any failure, as the guest's mount does. It returns nil once ctx has ended.
func (r *Relay) await(ctx context.Context, g access.Guest, m state.Mount) net.Conn {
	for backoff, warned := (retry.Backoff{Next: 250 * time.Millisecond, Max: 3 * time.Second}), false; ctx.Err() == nil; _ = backoff.Wait(ctx) {
		server, err := r.Dial(ctx, g.Record.Tenant, m)
		if err == nil {
			return server
		}
		if !warned && ctx.Err() == nil {
			r.log.Warn("a sandbox waits for its shared volume", "sandbox", g.Record.ID, "volume", m.Volume, "error", err)
			warned = true
		}
	}
	return nil
}

// A fenced connection passes on nothing from a guest whose fence is shut.
type fenced struct {
	net.Conn
	fence func() error
}

func (c fenced) Read(p []byte) (int, error) {
	n, err := c.Conn.Read(p)
	if c.fence != nil {
		if shut := c.fence(); shut != nil {
			return 0, shut
		}
	}
	return n, err
}

func (c fenced) NetConn() net.Conn { return c.Conn }
