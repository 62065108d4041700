package command

import (
	"cmp"
	"context"
	"errors"
	"math"
	"os"
	"slices"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/account"
	"github.com/kilnvm/kiln/internal/guest/outputlog"
)

// terminalBacklog is more than the kernel buffers for a terminal.
const terminalBacklog = 256 << 10

// longAgo is a deadline that interrupts a read or write at once.
var longAgo = time.Unix(1, 0)

// stdio is both ends of a process's standard streams.
type stdio struct {
	terminal bool
	child    [3]int     // the process's ends
	held     []int      // those of them that the agent still has open
	input    *os.File   // nil for /dev/null; a terminal's is also outputs[0]
	outputs  []*os.File // stdout, then stderr

	turn    chan struct{} // held while writing input
	drained sync.WaitGroup
}

func openStdio(spec Spec, user account.User) (*stdio, error) {
	s := &stdio{terminal: spec.Terminal != nil, turn: make(chan struct{}, 1)}
	var err error
	if s.terminal {
		err = s.openTerminal(*spec.Terminal, user)
	} else {
		err = s.openPipes(spec.Stdin || len(spec.Input) > 0, user)
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// setStream makes fd the process's stream. It must own it to reopen /dev/stdout.
func (s *stdio) setStream(stream, fd int, user account.User) {
	s.child[stream] = fd
	s.held = append(s.held, fd)
	if user.UID != 0 {
		_ = unix.Fchown(fd, int(user.UID), -1) // the stream itself works regardless
	}
}

func (s *stdio) openPipes(stdin bool, user account.User) error {
	for stream := range s.child {
		if stream == 0 && !stdin {
			null, err := unix.Open(os.DevNull, unix.O_RDONLY|unix.O_CLOEXEC, 0)
			if err != nil {
				return &os.PathError{Op: "open", Path: os.DevNull, Err: err}
			}
			s.child[0], s.held = null, append(s.held, null)
			continue
		}
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
			return os.NewSyscallError("pipe", err)
		}
		ours, theirs := ends[0], ends[1]
		if stream == 0 {
			ours, theirs = theirs, ours
		}
		s.setStream(stream, theirs, user)
		_, err := unix.FcntlInt(uintptr(ours), unix.F_SETFL, unix.O_NONBLOCK)
		if file := os.NewFile(uintptr(ours), "pipe"); stream == 0 {
			s.input = file
		} else {
			s.outputs = append(s.outputs, file)
		}
		if err != nil {
			return os.NewSyscallError("fcntl", err)
		}
	}
	return nil
}

func (s *stdio) openTerminal(size Size, user account.User) error {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master, err := unix.Open("/dev/ptmx", flags|unix.O_NONBLOCK, 0)
	if err != nil {
		return &os.PathError{Op: "open", Path: "/dev/ptmx", Err: err}
	}
	s.input = os.NewFile(uintptr(master), "terminal")
	s.outputs = []*os.File{s.input}
	if err := unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0); err != nil {
		return os.NewSyscallError("unlock the terminal", err)
	}
	peer, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(master), unix.TIOCGPTPEER, flags)
	if errno != 0 {
		return os.NewSyscallError("open the terminal", errno)
	}
	s.setStream(0, int(peer), user)
	s.child[1], s.child[2] = int(peer), int(peer)
	if modes, err := unix.IoctlGetTermios(master, unix.TCGETS); err == nil {
		modes.Iflag |= unix.IUTF8 // so that backspace erases whole characters
		_ = unix.IoctlSetTermios(master, unix.TCSETS, modes)
	}
	return resize(s.input, size)
}

// control calls do with the file's descriptor, which stays open meanwhile.
func control(f *os.File, do func(fd int) error) error {
	raw, err := f.SyscallConn()
	if err != nil || raw.Control(func(fd uintptr) { err = do(int(fd)) }) != nil {
		return ErrEnded
	}
	return err
}

func resize(terminal *os.File, size Size) error {
	return control(terminal, func(fd int) error {
		return unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &unix.Winsize{
			Col: uint16(min(cmp.Or(size.Cols, 80), math.MaxUint16)),
			Row: uint16(min(cmp.Or(size.Rows, 24), math.MaxUint16)),
		})
	})
}

func (s *stdio) release() {
	for _, fd := range s.held {
		unix.Close(fd)
	}
	s.held = nil
}

// closeChildEnds follows the fork. A terminal's far end stays open until drain, or a
// process that closed it in order to open /dev/tty would be hung up on.
func (s *stdio) closeChildEnds() {
	if !s.terminal {
		s.release()
	}
}

// close undoes openStdio, when no process was started.
func (s *stdio) close() {
	s.release()
	for _, f := range slices.Concat(s.outputs, []*os.File{s.input}) {
		f.Close()
	}
}

// record copies the process's output to its output log, until drain.
func (s *stdio) record(output *outputlog.Log) {
	s.drained.Add(len(s.outputs))
	for i, f := range s.outputs {
		go s.pump(f, func(data []byte) { output.Write(outputlog.Stdout+outputlog.Stream(i), data) })
	}
}

// drain follows the process's exit, and returns once all that was written
// before it is in the output log.
func (s *stdio) drain() {
	for _, f := range s.outputs {
		_ = f.SetReadDeadline(longAgo) // fails if the pump has already finished
	}
	s.drained.Wait()
	s.release()
	if s.terminal {
		_ = s.input.SetWriteDeadline(longAgo)
	} else {
		s.input.Close()
	}
}

func (s *stdio) pump(f *os.File, keep func([]byte)) {
	defer f.Close()
	if err := follow(f, keep); !errors.Is(err, os.ErrDeadlineExceeded) {
		s.drained.Done()
		return
	}
	// The process has ended. Its children may go on writing for ever, so take
	// only as much as can have been waiting.
	_ = control(f, func(fd int) error {
		backlog := terminalBacklog
		if !s.terminal {
			backlog, _ = unix.IoctlGetInt(fd, unix.TIOCINQ)
		}
		for n := 1; backlog > 0 && n > 0; backlog -= n {
			n, _ = readOnce(fd, keep)
		}
		return nil
	})
	_ = f.SetReadDeadline(time.Time{})
	s.drained.Done()
	// Closing now would kill those children with SIGPIPE.
	_ = follow(f, func([]byte) {})
}

// follow passes on what f yields until its end or its deadline.
func follow(f *os.File, keep func([]byte)) error {
	raw, err := f.SyscallConn()
	for n := 1; err == nil && n > 0; {
		err = raw.Read(func(fd uintptr) bool {
			var readErr error
			n, readErr = readOnce(int(fd), keep)
			return !errors.Is(readErr, unix.EAGAIN)
		})
	}
	return err
}

// buffers are borrowed for one read, so that a quiet process holds none.
var buffers = sync.Pool{New: func() any { return new([32 << 10]byte) }}

func readOnce(fd int, keep func([]byte)) (int, error) {
	buffer := buffers.Get().(*[32 << 10]byte)
	defer buffers.Put(buffer)
	for {
		n, err := unix.Read(fd, buffer[:])
		if n > 0 {
			keep(buffer[:n])
		}
		if !errors.Is(err, unix.EINTR) {
			return n, err
		}
	}
}

func (s *stdio) write(ctx context.Context, data []byte) error {
	if s.input == nil {
		return ErrInputClosed
	}
	select {
	case s.turn <- struct{}{}:
		defer func() { <-s.turn }()
	case <-ctx.Done():
		return ctx.Err()
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = s.input.SetWriteDeadline(longAgo)
		close(interrupted)
	})
	_, err := s.input.Write(data)
	if !stop() {
		<-interrupted
		_ = s.input.SetWriteDeadline(time.Time{})
	}
	if err != nil {
		return cmp.Or(ctx.Err(), ErrInputClosed)
	}
	return nil
}

func (s *stdio) closeInput(ctx context.Context) error {
	if s.terminal {
		eof := byte('D' & 0x1f)
		_ = control(s.input, func(fd int) error {
			modes, err := unix.IoctlGetTermios(fd, unix.TCGETS)
			if err == nil {
				eof = modes.Cc[unix.VEOF]
			}
			return err
		})
		return s.write(ctx, []byte{eof})
	}
	// Input that is already on its way goes first.
	select {
	case s.turn <- struct{}{}:
		s.input.Close()
		<-s.turn
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}
