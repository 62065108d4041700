// Package ext4 writes a flattened tree as a read-only ext4 file system, fit to
// be the lower layer of an overlay.
//
// hcsshim's tar2ext4 lays the file system out. This package feeds it only what
// it encodes correctly, and mends the rest afterwards.
package ext4

import (
	"archive/tar"
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"time"

	"github.com/Microsoft/hcsshim/ext4/tar2ext4"

	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/rootfs/internal/fault"
	"github.com/kilnvm/kiln/rootfs/internal/flatten"
)

const (
	blockSize = 4096
	inodeSize = 256
	maxLinks  = 65000
	maxDisk   = 2 << 40
	// tar2ext4 writes a wrong extent tree once a file needs a second leaf.
	maxFile = 42 << 30
)

// Report says what Write did.
type Report struct {
	Entries int // names written, not counting the root
	// Omitted counts entries and attributes that Linux could not hold or that
	// overlayfs would take for its own; FirstOmitted describes one.
	Omitted      int
	FirstOmitted string
}

// Write writes the tree into the empty file f, and tells progress of each run
// of file contents. Equal trees give equal bytes.
func Write(ctx context.Context, tree *flatten.Tree, f *os.File, progress func(bytes int)) (Report, error) {
	pr, pw := io.Pipe()
	buffered := bufio.NewWriterSize(pw, 256<<10)
	e := &emitter{
		ctx: ctx, tree: tree, tw: tar.NewWriter(buffered), progress: progress,
		seen: map[*flatten.Inode]linked{}, buf: make([]byte, 256<<10),
	}
	emitted := make(chan error, 1)
	go func() {
		err := e.emit("", tree.Root())
		if err == nil {
			// The stream needs no end marker, which the reader might not wait for.
			if err = e.tw.Flush(); err == nil {
				err = buffered.Flush()
			}
		}
		_ = pw.CloseWithError(err)
		emitted <- err
	}()
	err := tar2ext4.ConvertTarToExt4(bufio.NewReaderSize(pr, 256<<10), sparse.File{ReadWriteSeeker: f}, tar2ext4.MaximumDiskSize(maxDisk))
	_ = pr.CloseWithError(err)
	if emitErr := <-emitted; emitErr != nil {
		err = emitErr
	}
	if err != nil {
		return Report{}, err
	}
	return e.report, mend(f, e.maps)
}

// emitter turns a tree into a tar stream in which parents come before their
// children, and files before their hard links.
type emitter struct {
	ctx      context.Context
	tree     *flatten.Tree
	tw       *tar.Writer
	progress func(int)
	seen     map[*flatten.Inode]linked
	buf      []byte
	report   Report
	maps     []*sparse.Map // of the files with holes
}

// linked is a file that was written: its first name, and how many it has.
type linked struct {
	dir, name string
	count     int
}

func (e *emitter) omit(format string, args ...any) {
	if e.report.Omitted++; e.report.Omitted == 1 {
		e.report.FirstOmitted = fmt.Sprintf(format, args...)
	}
}

// emit writes n, and all below it, at path.
func (e *emitter) emit(path string, n *flatten.Inode) error {
	content, size, accessed := e.tree.Open(n), n.Size, time.Time{}
	if n.Holes != nil && !e.tree.Filled() {
		content, size, accessed = e.withHoles(n.Holes, n.Data(content))
	}
	if size > maxFile {
		return fault.TooLarge("%.200q is larger than the limit of %d GiB for one file", path, maxFile>>30)
	}
	records, err := e.xattrs(path, n)
	if err != nil {
		return err
	}
	stamp := encodeTime(n.ModTime)
	err = e.tw.WriteHeader(&tar.Header{
		Format: tar.FormatPAX, Typeflag: n.Type, Name: "." + path, Linkname: n.Target, Size: size,
		Mode: int64(n.Mode), Uid: int(n.UID), Gid: int(n.GID), Devmajor: int64(n.Major), Devminor: int64(n.Minor),
		ModTime: stamp, AccessTime: accessed, PAXRecords: records,
	})
	switch {
	case err != nil:
		return err
	case n.Type == tar.TypeDir:
		return e.children(path, n)
	case size > 0:
		_, err = io.CopyBuffer(e, content, e.buf)
	}
	return err
}

// Write passes file contents on.
func (e *emitter) Write(p []byte) (int, error) {
	if err := e.ctx.Err(); err != nil {
		return 0, err
	}
	e.progress(len(p))
	return e.tw.Write(p)
}

func (e *emitter) children(dir string, n *flatten.Inode) error {
	links := 3 // its name, its ".", and room for the root's lost+found
	size := 0
	for _, name := range n.Names() {
		if err := e.ctx.Err(); err != nil {
			return err
		}
		path, child := dir+"/"+name, n.Child(name)
		switch {
		case child.Type == tar.TypeChar && child.Major == 0 && child.Minor == 0:
			e.omit("%.200q, a 0:0 device", path)
			continue
		case path == "/lost+found" && child.Type != tar.TypeDir:
			e.omit("%q, which ext4 needs as a directory", path)
			continue
		}
		e.report.Entries++
		size += recordSize(len(name))

		var err error
		if first, ok := e.seen[child]; ok {
			if first.count++; first.count > maxLinks {
				return fault.TooLarge("%.200q has more than ext4's limit of %d hard links", path, maxLinks)
			}
			e.seen[child] = first
			err = e.hardLink(path, first.dir+"/"+first.name)
		} else {
			if child.Type != tar.TypeDir {
				e.seen[child] = linked{dir, name, 1}
			} else if links++; links > maxLinks {
				return fault.TooLarge("%.200q has more than the limit of %d subdirectories", dir+"/", maxLinks-3)
			}
			err = e.emit(path, child)
		}
		if err != nil {
			return err
		}
	}
	return e.pad(dir, size)
}

func (e *emitter) hardLink(path, target string) error {
	return e.tw.WriteHeader(&tar.Header{Format: tar.FormatPAX, Typeflag: tar.TypeLink, Name: "." + path, Linkname: "." + target})
}

// encodeTime returns the time that makes tar2ext4 store t. It copies seconds
// as a plain 34-bit number, but ext4 reads the low 32 bits as signed.
func encodeTime(t time.Time) time.Time {
	s := min(max(t.Unix(), -1<<31), 3<<32+1<<31-1)
	if int32(s) < 0 {
		s += 1 << 32
	}
	return time.Unix(s, int64(t.Nanosecond()))
}
