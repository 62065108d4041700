package kernel

import (
	"bufio"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// WriteInitramfs writes the archive that k boots into: the program at
// guestBinary as init, and k's modules. It is an uncompressed cpio archive, and
// the same files always give the same bytes.
func WriteInitramfs(w io.Writer, guestBinary string, k *Kernel) error {
	if err := writeInitramfs(&cpioWriter{w: bufio.NewWriter(w)}, guestBinary, k); err != nil {
		return fmt.Errorf("write initramfs: %w", err)
	}
	return nil
}

// AskForSystemd adds to an initramfs that WriteInitramfs has written, so that the guest starts
// its image's systemd, if that has one. A kernel reads any number of archives in a row.
func AskForSystemd(w io.Writer) error {
	c := &cpioWriter{w: bufio.NewWriter(w)}
	c.header(cpioEntry{name: protocol.SystemdWanted, mode: unix.S_IFREG | 0o644})
	c.header(cpioEntry{name: "TRAILER!!!"})
	return c.w.Flush()
}

func writeInitramfs(c *cpioWriter, guestBinary string, k *Kernel) error {
	c.header(cpioEntry{name: "/dev", mode: unix.S_IFDIR | 0o755})
	// The kernel opens this as init's standard streams, before anything is mounted.
	c.header(cpioEntry{name: "/dev/console", mode: unix.S_IFCHR | 0o600, major: 5, minor: 1})
	if err := c.file(protocol.InitPath, 0o755, guestBinary); err != nil {
		return err
	}
	if len(k.Modules) > 0 {
		c.header(cpioEntry{name: protocol.ModulesDir, mode: unix.S_IFDIR | 0o755})
	}
	for i, module := range k.Modules {
		name := fmt.Sprintf("%s/%03d-%s", protocol.ModulesDir, i, filepath.Base(module))
		if err := c.file(name, 0o644, module); err != nil {
			return err
		}
	}
	c.header(cpioEntry{name: "TRAILER!!!"})
	return c.w.Flush()
}

// A cpioWriter writes the "newc" format. Its buffer remembers a write error
// until Flush.
type cpioWriter struct {
	w     *bufio.Writer
	inode int
}

type cpioEntry struct {
	name               string
	mode, major, minor int
	size               int64
}

func (c *cpioWriter) header(e cpioEntry) {
	const uid, gid, links, mtime, device, checksum = 0, 0, 1, 0, 0, 0
	c.inode++
	name := strings.TrimPrefix(e.name, "/") + "\x00"
	n, _ := fmt.Fprintf(c.w, "070701%08x%08x%08x%08x%08x%08x%08x%08x%08x%08x%08x%08x%08x%s",
		c.inode, e.mode, uid, gid, links, mtime, e.size, device, device, e.major, e.minor, len(name), checksum, name)
	c.pad(int64(n))
}

func (c *cpioWriter) file(name string, perm int, source string) error {
	f, err := os.Open(source)
	if err != nil {
		return err
	}
	defer f.Close()
	info, err := f.Stat()
	if err != nil {
		return err
	}
	if !info.Mode().IsRegular() || info.Size() > math.MaxUint32 {
		return fmt.Errorf("%s is not a regular file under 4 GiB", source)
	}
	c.header(cpioEntry{name: name, mode: unix.S_IFREG | perm, size: info.Size()})
	if _, err := io.CopyN(c.w, f, info.Size()); err != nil {
		return fmt.Errorf("copy %s: %w", source, err)
	}
	c.pad(info.Size())
	return nil
}

// pad follows n bytes with zeros up to a multiple of four.
func (c *cpioWriter) pad(n int64) { _, _ = c.w.Write(make([]byte, -n&3)) }
