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

// DialAgent connects to the guest agent.
func (ns *Namespace) DialAgent(ctx context.Context) (net.Conn, error) {
	return ns.dial(ctx, anywhere, protocol.Port)
}

// DialPastHold is DialAgent for a connection that no Hold keeps.
func (ns *Namespace) DialPastHold(ctx context.Context) (net.Conn, error) {
	return ns.dial(ctx, func() net.Addr { return &net.TCPAddr{Port: firstPassing + int(ns.passed.Add(1)%passingPorts)} }, protocol.Port)
}

func anywhere() net.Addr { return nil }

// DialShare connects to the server of the volume that the guest shares, which knows a client that may
// only read by its address.
func (ns *Namespace) DialShare(ctx context.Context, readOnly bool) (net.Conn, error) {
	if readOnly {
		return ns.dial(ctx, func() net.Addr { return &net.TCPAddr{IP: net.ParseIP(protocol.ReaderIP)} }, protocol.SharePort)
	}
	return ns.dial(ctx, anywhere, protocol.SharePort)
}

// ListenForShare takes the guest's connections to the nth of its shared volumes.
func (ns *Namespace) ListenForShare(n int) (listener net.Listener, err error) {
	config := net.ListenConfig{KeepAlive: -1, Control: func(_, _ string, raw syscall.RawConn) error { return bindToControl(raw) }}
	config.SetMultipathTCP(false)
	err = ns.Do(func() (err error) {
		listener, err = config.Listen(context.Background(), "tcp4", net.JoinHostPort(protocol.ControlLink.HostIP, strconv.Itoa(protocol.SharePort+n)))
		return err
	})
	return listener, err
}

// bindToControl fails for a socket that was made outside a namespace, which so can never reach the
// guest's address on the host's own network.
func bindToControl(raw syscall.RawConn) error {
	var bindErr error
	err := raw.Control(func(fd uintptr) { bindErr = unix.BindToDevice(int(fd), ControlTap) })
	return errors.Join(err, bindErr)
}

// dial makes each attempt last four times as long as the one before.
func (ns *Namespace) dial(ctx context.Context, from func() net.Addr, port int) (net.Conn, error) {
	for patience := firstPatience; ; patience *= 4 {
		if conn, err := ns.dialOnce(ctx, from(), port, patience); !errors.Is(err, errUnanswered) {
			return conn, err
		}
	}
}

var errUnanswered = errors.New("the guest has not answered")

// dialOnce makes only the socket inside the namespace, so the wait for a silent guest takes no thread.
func (ns *Namespace) dialOnce(ctx context.Context, from net.Addr, port int, patience time.Duration) (conn net.Conn, err error) {
	attempt, giveUp := context.WithCancelCause(ctx)
	defer giveUp(nil)
	var timer *time.Timer
	err = ns.visit(func(leave func()) (err error) {
		dialer := net.Dialer{
			LocalAddr: from,
			KeepAlive: -1, // the link cannot fail, and probes would wake an idle guest
			// This runs on the dialling goroutine, between socket and connect.
			Control: func(_, _ string, raw syscall.RawConn) error {
				leave()
				timer = time.AfterFunc(patience, func() { giveUp(errUnanswered) })
				return bindToControl(raw)
			},
		}
		conn, err = dialer.DialContext(attempt, "tcp4", net.JoinHostPort(protocol.ControlLink.GuestIP, strconv.Itoa(port)))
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
