package mask

import (
	"bufio"
	"encoding/binary"
	"errors"
	"io"
)

// The parts of a frame's first two bytes, from RFC 6455.
const (
	finalBit, extensionBits, controlBit, opcodeBits = 0x80, 0x70, 0x08, 0x0f
	maskedBit, maxShortLength                       = 0x80, 125
)

var errFrame = errors.New("the server sent a WebSocket frame that cannot be checked for secrets")

// WebSocket masks the frames that a server sends on a connection with no
// extensions. The end of a message is never held back. A message in one frame stays
// in one; the fragments of another may be cut differently.
func (s *Set) WebSocket(r io.Reader) io.Reader {
	f := &frames{source: bufio.NewReader(r), message: stream{set: s}, buffer: make([]byte, pieceSize)}
	return &pieces{next: f.next}
}

type frames struct {
	source  *bufio.Reader
	message stream
	buffer  []byte

	// These describe the data frame that is being read.
	final  bool
	opcode byte // zero once a frame of the message has been sent
	left   uint64
}

func (f *frames) next() ([]byte, error) {
	if f.left > 0 {
		return f.payload(nil)
	}
	first, length, err := f.readHeader()
	if err != nil {
		return nil, err
	}
	if first&controlBit != 0 {
		if _, err := io.ReadFull(f.source, f.buffer[:length]); err != nil {
			return nil, err
		}
		return append(frameHeader(first, length), f.message.set.String(string(f.buffer[:length]))...), nil
	}
	f.final, f.opcode, f.left = first&finalBit != 0, first&opcodeBits, length
	if f.final {
		return f.payload(frameHeader(first, length+uint64(f.message.held())))
	}
	return f.payload(nil)
}

// payload appends the next piece of the frame to out. How much of a piece is held
// back is not known beforehand, so each piece before the final frame is a fragment.
func (f *frames) payload(out []byte) ([]byte, error) {
	var n int
	if f.left > 0 {
		var err error
		if n, err = io.ReadAtLeast(f.source, f.buffer[:min(f.left, pieceSize)], 1); err != nil {
			return nil, err
		}
	}
	f.left -= uint64(n)
	safe := f.message.push(f.buffer[:n], f.final && f.left == 0)
	if !f.final {
		out, f.opcode = frameHeader(f.opcode, uint64(len(safe))), 0
	}
	return append(out, safe...), nil
}

func (f *frames) readHeader() (first byte, length uint64, err error) {
	var head [2]byte
	if _, err := io.ReadFull(f.source, head[:]); err != nil {
		return 0, 0, err
	}
	if length = uint64(head[1] &^ maskedBit); length > maxShortLength {
		var long [8]byte
		field := long[:]
		if length == maxShortLength+1 {
			field = long[6:]
		}
		if _, err := io.ReadFull(f.source, field); err != nil {
			return 0, 0, err
		}
		length = binary.BigEndian.Uint64(long[:])
	}
	if head[0]&extensionBits != 0 || head[1]&maskedBit != 0 || length >= 1<<62 || head[0]&controlBit != 0 && length > maxShortLength {
		return 0, 0, errFrame
	}
	return head[0], length, nil
}

func frameHeader(first byte, length uint64) []byte {
	switch {
	case length <= maxShortLength:
		return []byte{first, byte(length)}
	case length < 1<<16:
		return binary.BigEndian.AppendUint16([]byte{first, maxShortLength + 1}, uint16(length))
	}
	return binary.BigEndian.AppendUint64([]byte{first, maxShortLength + 2}, length)
}
