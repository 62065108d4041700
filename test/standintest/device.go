package standintest

import (
	"context"
	"io"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/vmm"
)

// A device is a file as a VMM has it: directly, or through the pager.
type device interface {
	Size() int64
	Read(ctx context.Context, p []byte, offset int64) error
	Close()
}

// A writable is a device that can be a private disk.
type writable interface {
	device
	Write(ctx context.Context, p []byte, offset int64) error
	Flush() error
	// Discard may give a range's room back to the host.
	Discard(sparse.Range) error
}

// A plain is a whole file.
type plain struct{ file *os.File }

func openPlain(path string, flag int) (*plain, error) {
	f, err := os.OpenFile(path, flag, 0)
	return &plain{f}, err
}

func (p *plain) Size() int64 {
	size, _ := p.file.Seek(0, io.SeekEnd)
	return size
}

func (p *plain) Flush() error                 { return durable.Flush(p.file) }
func (p *plain) Discard(r sparse.Range) error { return sparse.Punch(p.file, r.Start, r.Len()) }
func (p *plain) Close()                       { _ = p.file.Close() }

func (p *plain) Read(_ context.Context, into []byte, offset int64) error {
	_, err := p.file.ReadAt(into, offset)
	return err
}

func (p *plain) Write(_ context.Context, data []byte, offset int64) error {
	_, err := p.file.WriteAt(data, offset)
	return err
}

// devices are those of one VM, by the names of their files. There is no memory after a boot.
type devices map[string]device

// open opens the drives' files in dir, and some others, for which there is no device yet.
func (d devices) open(dir string, others ...string) error {
	for _, drive := range vmm.DrivesIn(dir) {
		others = append(others, drive.File)
	}
	for _, name := range others {
		flag := os.O_RDONLY
		if drive, is := vmm.DriveOf(name); is && !drive.ReadOnly {
			flag = os.O_RDWR
		}
		if d[name] == nil {
			file, err := openPlain(filepath.Join(dir, name), flag)
			if err != nil {
				return err
			}
			d[name] = file
		}
	}
	return nil
}

// Close may be repeated.
func (d devices) Close() error {
	for _, open := range d {
		open.Close()
	}
	return nil
}
