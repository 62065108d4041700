// Package testimage makes container images for tests, saves them in each
// format that Kiln reads, and serves them from registries on loopback.
//
//	im := testimage.New(testimage.Layer{
//		testimage.Dir("etc"),
//		testimage.File("etc/motd", "hello\n").Owner(1000, 1000),
//		testimage.HostFile("bin/busybox", "/bin/busybox"),
//	})
//	im.Env = []string{"PATH=/bin"}
//	ref := im.Layout(t) // or Archive, DockerSave, Push
package testimage

import (
	"archive/tar"
	"bytes"
	"encoding/binary"
	"maps"
	"os"
	"path"
	"testing"
	"time"
)

// Entry is one member of a layer. Names go into the layer exactly as given.
type Entry struct {
	Header tar.Header
	Body   string
	from   string // a file on the host that holds the body
}

// Layer is a list of entries, in the order of the tar stream.
type Layer []Entry

func entry(typ byte, name string, mode int64) Entry {
	return Entry{Header: tar.Header{Format: tar.FormatPAX, Typeflag: typ, Name: name, Mode: mode, ModTime: time.Unix(1_700_000_000, 0)}}
}

// File is a regular file with mode 0644.
func File(name, body string) Entry {
	e := entry(tar.TypeReg, name, 0o644)
	e.Body = body
	return e
}

// HostFile is a copy, with mode 0755, of a file on this machine.
func HostFile(name, hostPath string) Entry {
	e := entry(tar.TypeReg, name, 0o755)
	e.from = hostPath
	return e
}

// Dir is a directory with mode 0755.
func Dir(name string) Entry { return entry(tar.TypeDir, name, 0o755) }

// FIFO is a named pipe.
func FIFO(name string) Entry { return entry(tar.TypeFifo, name, 0o644) }

// Symlink is a symbolic link.
func Symlink(name, target string) Entry {
	e := entry(tar.TypeSymlink, name, 0o777)
	e.Header.Linkname = target
	return e
}

// Hardlink is another name for the file at target.
func Hardlink(name, target string) Entry {
	e := entry(tar.TypeLink, name, 0o644)
	e.Header.Linkname = target
	return e
}

// CharDevice is a character device.
func CharDevice(name string, major, minor int64) Entry {
	e := entry(tar.TypeChar, name, 0o666)
	e.Header.Devmajor, e.Header.Devminor = major, minor
	return e
}

// BlockDevice is a block device.
func BlockDevice(name string, major, minor int64) Entry {
	e := CharDevice(name, major, minor)
	e.Header.Typeflag = tar.TypeBlock
	return e
}

// Whiteout deletes name from the layers below.
func Whiteout(name string) Entry {
	dir, base := path.Split(name)
	return File(dir+".wh."+base, "")
}

// Opaque hides what the layers below put in dir.
func Opaque(dir string) Entry { return File(path.Join(dir, ".wh..wh..opq"), "") }

// Mode sets the permission bits, as in 0o4755.
func (e Entry) Mode(mode int64) Entry {
	e.Header.Mode = mode
	return e
}

// Owner sets the user and group.
func (e Entry) Owner(uid, gid int) Entry {
	e.Header.Uid, e.Header.Gid = uid, gid
	return e
}

// Time sets the modification time.
func (e Entry) Time(t time.Time) Entry {
	e.Header.ModTime = t
	return e
}

// Xattr adds an extended attribute.
func (e Entry) Xattr(name, value string) Entry {
	records := map[string]string{"SCHILY.xattr." + name: value}
	maps.Copy(records, e.Header.PAXRecords)
	e.Header.PAXRecords = records
	return e
}

// Capability gives the file one capability, such as unix.CAP_NET_BIND_SERVICE,
// as permitted and effective.
func (e Entry) Capability(number int) Entry {
	value := make([]byte, 20)
	binary.LittleEndian.PutUint32(value, 0x02000001) // revision 2, effective
	binary.LittleEndian.PutUint32(value[4+number/32*8:], 1<<(number%32))
	return e.Xattr("security.capability", string(value))
}

// Tar returns the layer as an uncompressed stream.
func (l Layer) Tar(t testing.TB) []byte {
	t.Helper()
	var buf bytes.Buffer
	tw := tar.NewWriter(&buf)
	for _, e := range l {
		body := []byte(e.Body)
		if e.from != "" {
			var err error
			body, err = os.ReadFile(e.from)
			check(t, err)
		}
		e.Header.Size = int64(len(body))
		check(t, tw.WriteHeader(&e.Header))
		_, err := tw.Write(body)
		check(t, err)
	}
	check(t, tw.Close())
	return buf.Bytes()
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatalf("testimage: %v", err)
	}
}
