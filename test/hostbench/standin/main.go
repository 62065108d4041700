// Command standin is Firecracker, its jailer and a guest's agent, all answering at once. It has
// the real ones' sockets, taps, files and flushes, and runs no guest.
//
// Thousands of it share two processors with the node that is being measured. So it has one
// loop, and does without net/http, whose start-up would cost more than all its work.
package main

import (
	"os"
	"path/filepath"
	"runtime/debug"
	"slices"

	"golang.org/x/sys/unix"
)

func main() {
	debug.SetGCPercent(-1) // or each would wake to collect every two minutes
	switch {
	case slices.Contains(os.Args, "--version"):
		_, _ = os.Stdout.WriteString("Firecracker v0.0.0\nJailer v0.0.0\n")
	case slices.Contains(os.Args, "--snapshot-version"):
		_, _ = os.Stdout.WriteString("v0.0.0\n")
	default:
		program := flagValue("--exec-file")
		jail := filepath.Join(flagValue("--chroot-base-dir"), filepath.Base(program), flagValue("--id"), "root")
		check(os.MkdirAll(jail, 0o700))
		check(os.Chdir(jail))
		m := &machine{dropMarker: program + ".drop-syn", clients: map[int][]byte{}}
		m.serve(filepath.Base(flagValue("--api-sock")))
	}
}

func flagValue(name string) string { return os.Args[slices.Index(os.Args, name)+1] }

func (m *machine) serve(socket string) {
	listener := must(unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM, 0))
	check(unix.Bind(listener, &unix.SockaddrUnix{Name: socket}))
	check(unix.Listen(listener, 8))
	buffer := make([]byte, 64<<10+frameHeaders)
	for {
		polled := []unix.PollFd{{Fd: int32(listener), Events: unix.POLLIN}}
		for fd := range m.clients {
			polled = append(polled, unix.PollFd{Fd: int32(fd), Events: unix.POLLIN})
		}
		if m.running {
			polled = append(polled, unix.PollFd{Fd: int32(m.link.tap), Events: unix.POLLIN})
		}
		_, _ = unix.Poll(polled, -1) // a signal leaves none ready
		for _, p := range polled {
			switch fd := int(p.Fd); {
			case p.Revents == 0:
			case fd == listener:
				client, _, err := unix.Accept(listener)
				check(err)
				m.clients[client] = nil
			case m.link != nil && fd == m.link.tap:
				m.link.receive(buffer[:must(unix.Read(fd, buffer))])
			default:
				m.serveClient(fd, buffer)
			}
		}
	}
}

func check(err error) {
	if err != nil {
		panic(err)
	}
}

func must[T any](value T, err error) T {
	check(err)
	return value
}
