package node

import (
	"context"
	"errors"
	"net"
	"net/http"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
)

// Shutdown is Close for a host that is about to stop: it first pauses every sandbox.
// The next node on the data folder resumes them.
func (n *Node) Shutdown(ctx context.Context) error {
	n.sandboxes.Maintenance.Hold(api.Errorf(api.CodeHostBusy, "the host is stopping; try again when it is back, or on another node"))
	pauseAll := func() error { return n.sandboxes.Maintenance.PauseAll(ctx, n.config.ShutdownProgress) }
	_ = pauseAll()
	// The second round tries the failures again, and finds what was starting meanwhile.
	return n.close(pauseAll)
}

// firstRequestGrace is how long a stopping node waits for a client that has only
// just connected.
const firstRequestGrace = time.Second

// A trackedListener is the listener of one server. An http.Server that shuts down drops the
// connections whose request it has not yet read, so its listener is closed before that.
type trackedListener struct {
	listener net.Listener
	closed   chan struct{} // once the server accepts no more

	mu    sync.Mutex
	fresh map[net.Conn]bool // those whose first request is not yet answered
}

func (d *trackedListener) track(conn net.Conn, state http.ConnState) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if state == http.StateNew {
		d.fresh[conn] = true
	} else if state != http.StateActive {
		delete(d.fresh, conn)
	}
}

// close leaves later connections in the socket's queue, if systemd holds it.
func (d *trackedListener) close() {
	if err := d.listener.Close(); err != nil && !errors.Is(err, net.ErrClosed) {
		return
	}
	<-d.closed
	for deadline := time.Now().Add(firstRequestGrace); time.Now().Before(deadline); time.Sleep(5 * time.Millisecond) {
		d.mu.Lock()
		waiting := len(d.fresh)
		d.mu.Unlock()
		if waiting == 0 {
			return
		}
	}
}
