package pager

import (
	"context"
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"time"

	"github.com/hanwen/go-fuse/v2/fuse"

	"github.com/kilnvm/kiln/internal/lazy"
	"github.com/kilnvm/kiln/internal/retry"
)

// A file answers the requests of one connection.
type file struct {
	fuse.RawFileSystem
	conn  connection
	lower *lazy.Reader
	disk  *lazy.Overlay // nil if the file can only be read
}

// GetAttr gives the inode of the file below, by which the node finds it among a VMM's mappings.
func (f *file) GetAttr(_ <-chan struct{}, _ *fuse.GetAttrIn, out *fuse.AttrOut) fuse.Status {
	out.Ino, out.Size, out.Mode, out.Nlink = f.lower.Inode(), f.size(), syscall.S_IFREG|0o444, 1
	if f.disk != nil {
		out.Mode |= 0o222
	} else {
		out.SetTimeout(1000 * 24 * time.Hour)
	}
	return fuse.OK
}

func (f *file) size() uint64 {
	if f.disk != nil {
		return uint64(f.disk.Size())
	}
	return uint64(f.lower.Size())
}

// SetAttr lets QEMU truncate a disk to the size that the node has just given it.
func (f *file) SetAttr(cancel <-chan struct{}, in *fuse.SetAttrIn, out *fuse.AttrOut) fuse.Status {
	if size, set := in.GetSize(); !set || size != f.size() {
		return fuse.EPERM
	}
	return f.GetAttr(cancel, nil, out)
}

// Open has a disk's requests pass the page cache, since the files below have theirs.
func (f *file) Open(_ <-chan struct{}, _ *fuse.OpenIn, out *fuse.OpenOut) fuse.Status {
	if out.OpenFlags = fuse.FOPEN_KEEP_CACHE; f.disk != nil {
		out.OpenFlags = fuse.FOPEN_DIRECT_IO
	}
	return fuse.OK
}

// Flush is called at each close, until it has answered this.
func (*file) Flush(<-chan struct{}, *fuse.FlushIn) fuse.Status { return fuse.ENOSYS }

func (f *file) Read(_ <-chan struct{}, in *fuse.ReadIn, buffer []byte) (fuse.ReadResult, fuse.Status) {
	size := f.size()
	if in.Offset >= size {
		return fuse.ReadResultData(nil), fuse.OK
	}
	read, p := f.lower.Read, buffer[:min(uint64(in.Size), size-in.Offset)]
	if f.disk != nil {
		read = f.disk.Read
	}
	ctx, done := f.bind(in.Pid)
	defer done()
	if err := read(ctx, p, int64(in.Offset)); err != nil {
		return nil, status(err) // the library would send any result as a success
	}
	return fuse.ReadResultData(p), fuse.OK
}

func (f *file) Write(_ <-chan struct{}, in *fuse.WriteIn, data []byte) (uint32, fuse.Status) {
	if size := f.size(); f.disk == nil || in.Offset > size || uint64(len(data)) > size-in.Offset {
		return 0, fuse.EPERM
	}
	ctx, done := f.bind(in.Pid)
	defer done()
	return uint32(len(data)), status(f.disk.Write(ctx, data, int64(in.Offset)))
}

func (f *file) Fsync(<-chan struct{}, *fuse.FsyncIn) fuse.Status {
	if f.disk == nil {
		return fuse.OK
	}
	return status(f.disk.Flush())
}

func status(err error) fuse.Status {
	if errno, ok := errors.AsType[syscall.Errno](err); ok {
		return fuse.Status(errno)
	}
	switch {
	case err == nil:
		return fuse.OK
	case errors.Is(err, context.Canceled):
		return fuse.EINTR
	}
	return fuse.EIO
}

// lookEvery is how often a request that waits is asked whether anybody still wants it.
const lookEvery = 200 * time.Millisecond

// bind returns a context that ends when a request's thread no longer needs an answer. Without one,
// a killed VMM would keep its memory and its slot until the store is back.
//
// The kernel's interrupts are of no use for that. It sends one for any signal, such as that by which
// a VMM stops a CPU, and none for a read ahead. A request that fails harms only its own thread:
// others that wait for the same pages then ask for themselves.
func (f *file) bind(thread uint32) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithCancel(context.Background())
	look := time.AfterFunc(lookEvery, func() {
		for ctx.Err() == nil && !f.conn.isOver() && needsAnswer(thread) {
			_ = retry.Sleep(ctx, lookEvery)
		}
		cancel()
	})
	return ctx, func() {
		look.Stop()
		cancel()
	}
}

// needsAnswer is false for a thread that is killed or gone. It is also for one of the kernel's,
// which faults pages in for KVM: if that fails, a guest that is still there faults again.
func needsAnswer(thread uint32) bool {
	content, err := os.ReadFile(fmt.Sprintf("/%d/status", thread)) // the pager's root is /proc
	if errors.Is(err, syscall.ENOENT) || errors.Is(err, syscall.ESRCH) {
		_, hidden := os.Stat("/1/status") // as are all other users' processes, by hidepid
		return hidden != nil
	}
	for line := range strings.Lines(string(content)) {
		if name, mask, _ := strings.Cut(line, ":"); name == "SigPnd" || name == "ShdPnd" {
			if pending, _ := strconv.ParseUint(strings.TrimSpace(mask), 16, 64); pending&(1<<(syscall.SIGKILL-1)) != 0 {
				return false
			}
		}
	}
	return err != nil || strings.Contains(string(content), "\nVmSize:")
}
