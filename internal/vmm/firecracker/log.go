package firecracker

import (
	"bytes"
	"context"
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/vmm"
)

// logFile is a named pipe in the slot, linked into the jail, for Firecracker's own log. That is
// the only place where it names the cause of a disk error, and on its standard output a guest
// could forge the line. The pipe keeps what is written while no node reads it.
const logFile = "log"

// startLog has a VMM that is yet to start its machine write to a new pipe.
func (m *machine) startLog(ctx context.Context) error {
	path := filepath.Join(m.slot.Dir, logFile)
	if err := unix.Mkfifo(path, 0o600); err != nil {
		return &os.PathError{Op: "mkfifo", Path: path, Err: err}
	}
	if err := errors.Join(os.Chown(path, m.slot.UID, m.slot.UID), vmm.Link(m.jail, m.slot.Dir, logFile)); err != nil {
		return err
	}
	if err := m.api.put(ctx, "/logger", object{"log_path": logFile, "level": "Warning"}); err != nil {
		return err
	}
	return m.followLog()
}

// followLog copies the log to the console, and reports its disk errors.
func (m *machine) followLog() error {
	pipe, err := os.OpenFile(filepath.Join(m.slot.Dir, logFile), os.O_RDONLY|unix.O_NONBLOCK, 0)
	if errors.Is(err, fs.ErrNotExist) {
		return nil // release 1 started the VMM
	} else if err != nil {
		return err
	}
	m.slot.Own(pipe)
	m.slot.Process.Console.Follow(io.TeeReader(pipe, &errorFinder{report: m.slot.ReportDiskError}))
	return nil
}

// diskError matches the failure of a guest's request, and of the flush before a capture.
var diskError = regexp.MustCompile(`\] Failed to (?:execute \w+ virtio block request|drain ops and flush block data): [\w(]+\(Os \{ code: (\d+),`)

// maxLine is longer than any line that diskError matches.
const maxLine = 1024

// An errorFinder is given the log in pieces of any size.
type errorFinder struct {
	report     func(unix.Errno)
	unfinished []byte
}

func (f *errorFinder) Write(p []byte) (int, error) {
	text := append(f.unfinished, p...)
	end := bytes.LastIndexByte(text, '\n') + 1
	for _, match := range diskError.FindAllSubmatch(text[:end], -1) {
		code, _ := strconv.Atoi(string(match[1]))
		f.report(unix.Errno(code))
	}
	f.unfinished = bytes.Clone(text[end:min(len(text), end+maxLine)])
	return len(p), nil
}
