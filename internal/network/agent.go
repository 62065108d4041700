package network

import (
	"context"
	"errors"
	"net"
	"strconv"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// firstPatience is how long the first attempt to reach an agent lasts. A tap drops all that it is
// sent for a moment after a VMM has opened it, and TCP would try again only after a second.
const firstPatience = 2 * time.Millisecond

// DialAgent connects to the guest agent. Each attempt lasts four times as long as the one before.
func (ns *Namespace) DialAgent(ctx context.Context) (net.Conn, error) {
	for patience := firstPatience; ; patience *= 4 {
		if conn, err := ns.dialAgent(ctx, patience); !errors.Is(err, errUnanswered) {
			return conn, err
		}
	}
}

var errUnanswered = errors.New("the guest has not answered")

// dialAgent makes only the socket inside the namespace, so the wait for a silent guest takes no thread.
func (ns *Namespace) dialAgent(ctx context.Context, patience time.Duration) (conn net.Conn, err error) {
	attempt, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	var timer *time.Timer
	err = ns.visit(func(leave func()) (err error) {
		dialer := net.Dialer{
			KeepAlive: -1, // the link cannot fail, and probes would wake an idle guest
			// This runs on the dialling goroutine, between socket and connect.
			Control: func(_, _ string, raw syscall.RawConn) error {
				leave()
				timer = time.AfterFunc(patience, func() { giveUp(errUnanswered) })
				// A socket made outside the namespace has no such device, and so can
				// never reach the guest's address on the host's own network.
				var bindErr error
				err := raw.Control(func(fd uintptr) { bindErr = unix.BindToDevice(int(fd), ControlTap) })
				return errors.Join(err, bindErr)
			},
		}
		conn, err = dialer.DialContext(attempt, "tcp4", net.JoinHostPort(protocol.ControlLink.GuestIP, strconv.Itoa(protocol.Port)))
		return err
	})
	if timer != nil {
		timer.Stop()
	}
	if err != nil && errors.Is(context.Cause(attempt), errUnanswered) {
		return nil, errUnanswered
	}
	return conn, err
}
