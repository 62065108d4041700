// Package sparse writes scratch and output files that spend no disk on long
// runs of zeros.
package sparse

import (
	"bytes"
	"io"
	"os"
)

var zeros [64 << 10]byte

// File turns large writes of zeros into holes. It suits only files in which
// no byte is written twice.
type File struct {
	io.ReadWriteSeeker
}

func (f File) Write(p []byte) (int, error) {
	if len(p) < len(zeros) || !allZero(p) {
		return f.ReadWriteSeeker.Write(p)
	}
	// The last byte is written so that the file gets its full length.
	if _, err := f.Seek(int64(len(p)-1), io.SeekCurrent); err != nil {
		return 0, err
	}
	if _, err := f.ReadWriteSeeker.Write(zeros[:1]); err != nil {
		return 0, err
	}
	return len(p), nil
}

func allZero(p []byte) bool {
	for len(p) > 0 {
		n := min(len(p), len(zeros))
		if !bytes.Equal(p[:n], zeros[:n]) {
			return false
		}
		p = p[n:]
	}
	return true
}

// Scratch returns a nameless file in dir, whose space comes back when it is
// closed or the process dies.
func Scratch(dir string) (*os.File, error) {
	f, err := os.CreateTemp(dir, ".kiln-scratch-*")
	if err != nil {
		return nil, err
	}
	if err := os.Remove(f.Name()); err != nil {
		_ = f.Close()
		return nil, err
	}
	return f, nil
}
