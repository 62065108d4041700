package guest

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/http"
	"net/netip"
	"strconv"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/alarm"
	"github.com/kilnvm/kiln/internal/guest/envd"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
)

// dialPatience is for each address. Only a full backlog or a firewall uses it up.
const dialPatience = 10 * time.Second

// dial serves protocol.DialRoute. The agent's threads are in the workload's network
// namespace, so its loopback is theirs.
func (a *agent) dial(w http.ResponseWriter, r *http.Request) {
	port, err := strconv.ParseUint(r.URL.Query().Get("port"), 10, 16)
	if err != nil || port == 0 || r.Header.Get("Upgrade") != protocol.DialProtocol {
		envd.WriteError(w, http.StatusBadRequest, fmt.Errorf("give a port from 1 to 65535, and upgrade to %s", protocol.DialProtocol))
		return
	}
	workload, err := a.connect(r.Context(), uint16(port))
	if err != nil {
		status := http.StatusServiceUnavailable
		if errors.Is(err, unix.ECONNREFUSED) {
			status = http.StatusBadGateway
		}
		envd.WriteError(w, status, err)
		return
	}
	node, err := duplex.Accept(w, protocol.DialProtocol)
	if err != nil {
		_ = workload.Close()
		return
	}
	// The server reports nothing more of a connection that it has given away.
	defer a.conns.observe(r.Context().Value(connKey{}).(net.Conn), http.StateClosed)
	duplex.Join(r.Context(), node, workload)
}

// connect tries each address, and returns the first one's error if none will do.
func (a *agent) connect(ctx context.Context, port uint16) (_ net.Conn, first error) {
	dialer := net.Dialer{Timeout: dialPatience, KeepAlive: -1} // probes would wake an idle guest
	for _, address := range a.addresses {
		patience := alarm.Set(dialPatience, func() {})
		conn, err := dialer.DialContext(ctx, "tcp", netip.AddrPortFrom(address, port).String())
		if patience.Stop(); err == nil {
			return conn, nil
		}
		first = cmp.Or(first, err)
	}
	return nil, first
}
