package egress

import (
	"cmp"
	"errors"
	"io"
	"net"
	"os"
	"syscall"

	"golang.org/x/sys/unix"
	"golang.org/x/time/rate"

	"github.com/kilnvm/kiln/node/internal/network/egress/upstream"
)

const (
	// chunk is the most that moves at once, and so the burst of a bandwidth limit.
	chunk = 256 << 10
	// largeChunk takes its place in a transfer that is far from any limit.
	largeChunk = 4 * chunk
)

// chunkSizeFor is how much to move at once under a limit, so that a slow connection flows
// evenly and does not stall between large chunks.
func chunkSizeFor(limit *rate.Limiter, most int) int {
	return int(min(max(limit.Limit()/20, 1<<10), rate.Limit(most)))
}

// carry is splice for any two connections.
func carry(to, from net.Conn, limit *rate.Limiter, pace func(int) error) error {
	if to, from := socketOf(to), socketOf(from); to != nil && from != nil {
		return splice(to, from, limit, pace)
	}
	for buffer := make([]byte, 16<<10); ; {
		n, readErr := from.Read(buffer[:chunkSizeFor(limit, len(buffer))])
		if err := pace(n); err != nil {
			return err
		}
		if _, err := to.Write(buffer[:n]); err != nil || errors.Is(readErr, io.EOF) {
			return err
		} else if readErr != nil {
			return readErr
		}
	}
}

// socketOf returns nil for a connection whose bytes are not its socket's.
func socketOf(conn net.Conn) *net.TCPConn {
	if dialled, ok := conn.(*upstream.TCPConn); ok {
		return dialled.TCPConn
	}
	socket, _ := conn.(*net.TCPConn)
	return socket
}

// splice moves bytes between two sockets, inside the kernel, until from ends. It calls
// pace with the size of each chunk before passing it on, and with 0 after each wait for
// the receiver.
//
// The standard library splices too, but tells nothing until the end, and holds a pipe
// while a connection is idle.
func splice(to, from *net.TCPConn, limit *rate.Limiter, pace func(int) error) error {
	source, err := from.SyscallConn()
	if err != nil {
		return err
	}
	sink, err := to.SyscallConn()
	if err != nil {
		return err
	}
	batches := batcher{socket: source, threshold: bulk}
	for {
		p, n, err := fill(&batches, chunkSizeFor(limit, batches.readSize()))
		if n == 0 {
			return err
		}
		if err = pace(n); err == nil {
			err = p.drain(sink, n, pace)
		}
		if err != nil {
			p.close()
			return err
		}
		p.release()
		batches.count(n)
	}
}

type pipe struct{ read, write int }

// sparePipes are empty.
var sparePipes = make(chan pipe, 16)

func takePipe() (pipe, error) {
	select {
	case p := <-sparePipes:
		return p, nil
	default:
	}
	var ends [2]int
	if err := unix.Pipe2(ends[:], unix.O_CLOEXEC|unix.O_NONBLOCK); err != nil {
		return pipe{}, os.NewSyscallError("pipe", err)
	}
	_, _ = unix.FcntlInt(uintptr(ends[0]), unix.F_SETPIPE_SZ, largeChunk) // a smaller one works too
	return pipe{ends[0], ends[1]}, nil
}

func (p pipe) release() {
	select {
	case sparePipes <- p:
	default:
		p.close()
	}
}

func (p pipe) close() {
	_ = unix.Close(p.read)
	_ = unix.Close(p.write)
}

// fill waits for bytes and returns them in a pipe. With none, there is no pipe.
func fill(source *batcher, most int) (p pipe, n int, err error) {
	waitErr := source.socket.Read(func(fd uintptr) bool {
		if !source.worthReading(fd) {
			return false
		}
		if p, err = takePipe(); err != nil {
			return true
		}
		if n, err = move(int(fd), p.write, most); n == 0 {
			p.release()
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return p, n, cmp.Or(waitErr, err)
}

func (p pipe) drain(sink syscall.RawConn, n int, pace func(int) error) (err error) {
	waitErr := sink.Write(func(fd uintptr) bool {
		if err != nil {
			err = pace(0)
		}
		for n > 0 && err == nil {
			var moved int
			moved, err = move(p.read, int(fd), n)
			n -= moved
		}
		return !errors.Is(err, unix.EAGAIN)
	})
	return cmp.Or(waitErr, err)
}

// move never blocks, so Go's scheduler is not told of the call. Told, it would wake its
// monitor thread for each chunk, which costs as much as the chunk.
func move(from, to, most int) (int, error) {
	for {
		n, _, errno := unix.RawSyscall6(unix.SYS_SPLICE, uintptr(from), 0, uintptr(to), 0, uintptr(most), unix.SPLICE_F_MOVE|unix.SPLICE_F_NONBLOCK)
		if errno == 0 {
			return int(n), nil
		} else if errno != unix.EINTR {
			return 0, errno
		}
	}
}
