package probe

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/duplex"
)

func sendFrame(name string, frame []byte) error {
	link, err := net.InterfaceByName(name)
	if err != nil {
		return err
	}
	fd, err := unix.Socket(unix.AF_PACKET, unix.SOCK_RAW, 0)
	if err != nil {
		return fmt.Errorf("open a packet socket: %w", err)
	}
	defer unix.Close(fd)
	return unix.Sendto(fd, frame, 0, &unix.SockaddrLinklayer{Ifindex: link.Index})
}

// withAgentsListener lends use a copy of the socket on which PID 1 takes the node's calls.
func withAgentsListener(use func(fd int) error) error {
	agent, err := unix.PidfdOpen(1, 0)
	if err != nil {
		return err
	}
	defer unix.Close(agent)
	entries, err := os.ReadDir("/proc/1/fd")
	for _, entry := range entries {
		number, _ := strconv.Atoi(entry.Name())
		fd, err := unix.PidfdGetfd(agent, number, 0)
		if err != nil {
			continue
		}
		name, _ := unix.Getsockname(fd)
		listens, _ := unix.GetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_ACCEPTCONN)
		if address, ok := name.(*unix.SockaddrInet4); ok && address.Port == protocol.Port && listens == 1 {
			return errors.Join(use(fd), unix.Close(fd))
		}
		_ = unix.Close(fd)
	}
	return errors.Join(err, errors.New("the agent's listener was not found"))
}

// onControlLink runs f in the network namespace in which the agent hides that link.
func onControlLink(f func() error) error {
	result := make(chan error)
	go func() {
		runtime.LockOSThread() // for good, so that the thread ends with this goroutine
		result <- withAgentsListener(func(fd int) error {
			namespace, err := unix.IoctlRetInt(fd, unix.SIOCGSKNS)
			if err != nil {
				return err
			}
			defer unix.Close(namespace)
			if err := unix.Setns(namespace, unix.CLONE_NEWNET); err != nil {
				return err
			}
			return f()
		})
	}()
	return <-result
}

// usurp listens on the link's own address, which wins over the agent's wildcard. The
// connections that the node already has stay the agent's.
func usurp(liar string) error {
	share := func(fd int) error { return unix.SetsockoptInt(fd, unix.SOL_SOCKET, unix.SO_REUSEPORT, 1) }
	if err := withAgentsListener(share); err != nil {
		return err
	}
	config := net.ListenConfig{Control: func(_, _ string, raw syscall.RawConn) (err error) {
		return errors.Join(raw.Control(func(fd uintptr) { err = share(int(fd)) }), err)
	}}
	config.SetMultipathTCP(false)
	var listener net.Listener
	err := onControlLink(func() (err error) {
		listener, err = config.Listen(context.Background(), "tcp4", fmt.Sprint(protocol.ControlLink.GuestIP, ":", protocol.Port))
		return err
	})
	if err != nil {
		return err
	}
	go func() {
		_ = acceptEach(listener, func(node net.Conn) {
			if far, err := dial("tcp", liar); err == nil {
				duplex.Join(context.Background(), node, far)
			}
		})
	}()
	return nil
}
