package mask

import (
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"io"
)

// ErrFound ends compressed data that holds a text too far in to be masked.
var ErrFound = errors.New("a compressed reply holds a secret")

// Gunzip decompresses and masks r, which may be empty. It reads nothing until it is read.
func (s *Set) Gunzip(r io.Reader) io.Reader {
	var plain io.Reader
	buffer := make([]byte, pieceSize)
	return &pieces{next: func() ([]byte, error) {
		if plain == nil {
			z, err := gzip.NewReader(r)
			if err != nil {
				return nil, err
			}
			plain = s.Reader(z)
		}
		n, err := plain.Read(buffer)
		return buffer[:n], err
	}}
}

// Gzip passes gzip data on byte for byte, each stretch once what it expands to is
// known to hold no text. If the first stretch does, nothing has been passed on yet,
// so Gzip acts as Gunzip and says so. A later one ends the reader with ErrFound.
func (s *Set) Gzip(r io.Reader) (_ io.Reader, decompressed bool, err error) {
	source := &recorder{source: bufio.NewReaderSize(r, pieceSize)}
	z, err := gzip.NewReader(source)
	if errors.Is(err, io.EOF) {
		return bytes.NewReader(nil), false, nil
	} else if err != nil {
		return nil, false, err
	}
	// The buffer exceeds deflate's window, so a read takes all that the input so far
	// expands to.
	checking, buffer := &stream{set: s}, make([]byte, 64<<10)
	next := func() ([]byte, error) {
		before := len(source.seen)
		n, err := z.Read(buffer)
		end := err == io.EOF //nolint:errorlint // only a bare EOF is a stream's own end
		switch checking.push(buffer[:n], end); {
		case checking.found:
			return nil, ErrFound
		case err != nil && !end:
			return nil, err
		case checking.held() == 0:
			return source.take(len(source.seen)), err
		case checking.held() <= n:
			return source.take(before), nil
		}
		return nil, nil
	}
	first := &pieces{next: next}
	for len(first.ready) == 0 && first.err == nil {
		first.ready, first.err = next()
	}
	if errors.Is(first.err, ErrFound) {
		return s.Gunzip(io.MultiReader(bytes.NewReader(source.seen), source.source)), true, nil
	}
	return first, false, nil
}

// A recorder keeps the bytes that a decompressor has consumed. Being an
// io.ByteReader, it is not read ahead of.
type recorder struct {
	source *bufio.Reader
	seen   []byte
}

const maxRecorded = 1 << 20

var errPadded = errors.New("a compressed reply goes on for too long without content")

func (r *recorder) Read(p []byte) (int, error) {
	if len(r.seen) > maxRecorded {
		return 0, errPadded
	}
	n, err := r.source.Read(p)
	r.seen = append(r.seen, p[:n]...)
	return n, err
}

func (r *recorder) ReadByte() (byte, error) {
	if len(r.seen) > maxRecorded {
		return 0, errPadded
	}
	b, err := r.source.ReadByte()
	if err == nil {
		r.seen = append(r.seen, b)
	}
	return b, err
}

func (r *recorder) take(n int) []byte {
	taken := r.seen[:n:n]
	r.seen = r.seen[n:]
	return taken
}
