package sysinit

import (
	"encoding/binary"
	"errors"
	"fmt"
	"net/netip"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// A socket is the start of a struct inet_diag_msg: the family, the state, two
// bytes of timers, and the 48 bytes that identify it.
type socket []byte

const socketSize = 4 + 48

func (s socket) address(at int) netip.Addr {
	if s[0] == unix.AF_INET {
		return netip.AddrFrom4([4]byte(s[at:]))
	}
	return netip.AddrFrom16([16]byte(s[at:])).Unmap()
}

// leadsOutside reports whether the socket is connected through eth0. The peers
// of those on loopback and on a container bridge are in the snapshot too.
func (s socket) leadsOutside() bool {
	local, remote := s.address(8), s.address(24)
	return local == netip.MustParseAddr(protocol.WorkloadLink.GuestIP) &&
		remote != local && !remote.IsLoopback() && !remote.IsUnspecified()
}

// diagRequest builds a struct inet_diag_req_v2 for TCP.
func diagRequest(family byte, id []byte) []byte {
	// The states from established to closing, but for those that no program holds.
	const states = (1<<12 - 2) &^ (1<<unix.BPF_TCP_TIME_WAIT | 1<<unix.BPF_TCP_CLOSE)
	return append(native.AppendUint32([]byte{family, unix.IPPROTO_TCP, 0, 0}, states), id...)
}

func tcpSockets() ([]socket, error) {
	var sockets []socket
	for _, family := range []byte{unix.AF_INET, unix.AF_INET6} {
		replies, err := netlink(unix.NETLINK_SOCK_DIAG, unix.SOCK_DIAG_BY_FAMILY, unix.NLM_F_DUMP, diagRequest(family, make([]byte, 48)))
		if err != nil {
			return nil, fmt.Errorf("list TCP sockets: %w", err)
		}
		for _, reply := range replies {
			if len(reply) >= socketSize {
				sockets = append(sockets, reply[:socketSize])
			}
		}
	}
	return sockets, nil
}

// ResetShares ends the connections to shared volumes, whose far ends a restore has lost. A call that
// waits for an answer would otherwise learn that only by its timeout.
func (s *System) ResetShares() {
	warn(s.OnControlLink(func() error {
		return destroyConnections(func(s socket) bool { return binary.BigEndian.Uint16(s[4:]) != protocol.Port })
	}))
}

func destroyConnections(dead func(socket) bool) error {
	sockets, err := tcpSockets()
	for _, s := range sockets {
		if !dead(s) {
			continue
		}
		_, failed := netlink(unix.NETLINK_SOCK_DIAG, unix.SOCK_DESTROY, 0, diagRequest(s[0], s[4:]))
		if failed != nil && !errors.Is(failed, unix.ENOENT) {
			err = fmt.Errorf("reset a dead connection: %w", failed)
		}
	}
	return err
}
