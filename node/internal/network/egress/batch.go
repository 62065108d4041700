package egress

import (
	"syscall"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"
)

const (
	// bulk is how much must come without a break for a flow to count as a transfer.
	bulk = 32 * chunk
	// maxHold is also the longest break.
	maxHold = 100 * time.Millisecond
)

// A batcher has the relay woken once for each chunk of a transfer, and not for each
// packet. Bytes that wait in vain for a chunk to fill are held for an eighth of the
// transfer's time so far, and at most maxHold. Each such wait doubles what counts as a
// transfer on this connection, so a conversation meets only a few.
type batcher struct {
	socket syscall.RawConn

	threshold   int
	moved       int // since began
	began, last time.Time
	// hold is nil unless the socket's low-water mark has been raised.
	hold *time.Timer
}

// count is told of each chunk when it has been passed on.
func (b *batcher) count(n int) {
	now := time.Now()
	if b.hold != nil && !b.hold.Stop() {
		b.hold, b.moved, b.threshold = nil, 0, 2*b.threshold
	}
	if b.hold == nil && (b.moved == 0 || now.Sub(b.last) > maxHold) {
		b.began, b.moved = now, 0
	}
	b.moved, b.last = b.moved+n, now
	switch wait := min(now.Sub(b.began)/8, maxHold); {
	case b.hold != nil:
		b.hold.Reset(wait)
	case b.moved >= b.threshold:
		b.setMark(chunk)
		b.hold = time.AfterFunc(wait, func() { b.setMark(1) })
	}
}

// readSize is how much to move at once.
func (b *batcher) readSize() int {
	if b.moved >= bulk {
		return largeChunk
	}
	return chunk
}

// setMark also wakes the socket's reader, if that much is there.
func (b *batcher) setMark(bytes int) {
	_ = b.socket.Control(func(fd uintptr) { _ = unix.SetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_RCVLOWAT, bytes) })
}

// worthReading is false while the socket is below its mark, and has neither ended nor
// run out of room. The call is raw for the reason that move gives.
func (b *batcher) worthReading(fd uintptr) bool {
	if b.hold == nil {
		return true
	}
	poll, now := unix.PollFd{Fd: int32(fd), Events: unix.POLLIN}, unix.Timespec{}
	ready, _, errno := unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&poll)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return ready > 0 || errno != 0
}
