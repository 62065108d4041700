package standintest

import (
	"context"
	"errors"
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
type plain struct {
	file *os.File
	size int64
}

func openPlain(path string, flag int) (*plain, error) {
	f, err := os.OpenFile(path, flag, 0)
	if err != nil {
		return nil, err
	}
	info, err := f.Stat()
	if err != nil {
		return nil, errors.Join(err, f.Close())
	}
	return &plain{f, info.Size()}, nil
}

func (p *plain) Size() int64                  { return p.size }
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

// devices are those of one VM. memory is nil after a boot.
type devices struct {
	base, memory device
	disk         writable
}

// open opens the files in dir for which there is no device yet.
func (d *devices) open(dir string, restore bool) error {
	var err error
	open := func(name string, flag int) writable {
		file, failure := openPlain(filepath.Join(dir, name), flag)
		if failure != nil {
			err = failure
			return nil
		}
		return file
	}
	if d.base == nil {
		d.base = open(vmm.BaseFile, os.O_RDONLY)
	}
	if d.disk == nil {
		d.disk = open(vmm.DiskFile, os.O_RDWR)
	}
	if d.memory == nil && restore {
		d.memory = open(vmm.MemoryFile, os.O_RDONLY)
	}
	return err
}

// Close may be repeated.
func (d *devices) Close() error {
	for _, open := range []device{d.base, d.memory, d.disk} {
		if open != nil {
			open.Close()
		}
	}
	return nil
}
