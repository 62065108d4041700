package guest

import (
	"archive/tar"
	"bufio"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
)

// sendHalf hangs up in the middle of a body, and returns the answer's status.
func (l *local) sendHalf(t *testing.T, method, target, body, headers string) int {
	t.Helper()
	conn, err := net.Dial("tcp", strings.TrimPrefix(l.url, "http://"))
	must(t, err)
	defer conn.Close()
	_, err = fmt.Fprintf(conn, "%s %s HTTP/1.1\r\nHost: guest\r\nContent-Length: %d\r\n%s\r\n\r\n%s", method, target, len(body), headers, body[:len(body)/2])
	must(t, errors.Join(err, conn.(*net.TCPConn).CloseWrite()))
	response, err := http.ReadResponse(bufio.NewReader(conn), nil)
	must(t, err)
	defer response.Body.Close()
	return response.StatusCode
}

// archiveOf gives each regular file the same content.
func archiveOf(t *testing.T, content string, entries ...tar.Header) string {
	var archive bytes.Buffer
	w := tar.NewWriter(&archive)
	for _, header := range entries {
		if header.Typeflag == 0 {
			header.Size = int64(len(content))
		}
		must(t, w.WriteHeader(&header))
		_, err := w.Write([]byte(content[:header.Size]))
		must(t, err)
	}
	must(t, w.Close())
	return archive.String()
}

func namesIn(t *testing.T, dir string) string {
	paths, err := filepath.Glob(dir + "/*")
	must(t, err)
	return strings.ReplaceAll(strings.Join(paths, " "), dir+"/", "")
}

func TestAnInterruptedUploadLeavesTheOldFile(t *testing.T) {
	l := newLocal(t)
	must(t, errors.Join(os.Symlink("file", l.home+"/link"), os.Symlink("nowhere", l.home+"/dangling")))
	for _, size := range []int{8 << 10, 1 << 20} {
		content := strings.Repeat("n", size)
		var zipped bytes.Buffer
		zip, _ := gzip.NewWriterLevel(&zipped, gzip.NoCompression)
		fmt.Fprint(zip, content)
		must(t, zip.Close())
		form := "--B\r\nContent-Disposition: form-data; name=\"file\"\r\n\r\n" + content + "\r\n--B--\r\n"
		const raw, unpack = kind + ": " + octets, protocol.ArchiveRoute + "?path=."
		for name, upload := range map[string]struct{ method, target, body, headers string }{
			"bytes":                  {post, "/files?path=file", content, raw},
			"gzip":                   {post, "/files?path=file", zipped.String(), raw + "\r\nContent-Encoding: gzip"},
			"a form":                 {post, "/files?path=file", form, kind + ": multipart/form-data; boundary=B"},
			"through a link":         {post, "/files?path=link", content, raw},
			"through a broken link":  {post, "/files?path=dangling", content, raw},
			"a new file":             {post, "/files?path=new", content, raw},
			"an archive":             {put, unpack, archiveOf(t, content, tar.Header{Name: "file"}), raw},
			"an archive with a link": {put, unpack, archiveOf(t, content, tar.Header{Name: "file", Typeflag: tar.TypeSymlink, Linkname: "new"}, tar.Header{Name: "new"}), raw},
		} {
			save(t, l.home+"/file", "old", 0o644)
			equal(t, name+": the status", l.sendHalf(t, upload.method, upload.target, upload.body, upload.headers), 400)
			left, _ := os.ReadFile(l.home + "/file")
			equal(t, name+": the file", string(left), "old")
			equal(t, name+": the folder", namesIn(t, l.home), "dangling file link")
		}
	}
	for _, refused := range []tar.Header{{Name: "file", Typeflag: tar.TypeLink, Linkname: "absent"}, {Name: "file", Typeflag: 'Q'}} {
		l.expect(t, 400, "archive", put, protocol.ArchiveRoute+"?path=.", archiveOf(t, "", refused))
		equal(t, "after an entry that is refused", load(t, l.home+"/file"), "old")
	}
}

func TestAnUploadWritesInPlace(t *testing.T) {
	l := newLocal(t)
	save(t, l.home+"/file", "old", 0o750)
	must(t, errors.Join(os.Symlink("file", l.home+"/link"), os.Link(l.home+"/file", l.home+"/hard")))
	watch, err := l.files.WatchDir(t.Context(), connect.NewRequest(&filesystem.WatchDirRequest{}))
	must(t, err)
	defer watch.Close()
	watch.Receive()
	for _, content := range []string{strings.Repeat("long", 1<<18), "short", ""} {
		l.expect(t, 200, "", post, "/files?path=link", content, kind, octets)
		equal(t, "under its other name", load(t, l.home+"/hard"), content)
	}
	info, err := os.Lstat(l.home + "/file")
	must(t, err)
	equal(t, "the mode", info.Mode(), 0o750)
	for written := false; !written && watch.Receive(); {
		equal(t, "what a watch sees", watch.Msg().GetFilesystem().GetName(), "file")
		written = watch.Msg().GetFilesystem().GetType() == filesystem.EventType_EVENT_TYPE_WRITE
	}

	name := load(t, "/proc/self/comm")
	l.expect(t, 200, "", post, "/files?path=/proc/self/comm", "renamed", kind, octets)
	equal(t, "a file of the kernel's", load(t, "/proc/self/comm"), "renamed\n")
	save(t, "/proc/self/comm", strings.TrimSpace(name), 0)
}

func TestAnUploadThatDoesNotFitLeavesTheOldFile(t *testing.T) {
	l := newLocal(t)
	if err := unix.Mount("tmpfs", l.home, "tmpfs", 0, "size=256k"); err != nil {
		t.Skipf("cannot mount a small file system: %v", err)
	}
	defer func() { must(t, unix.Unmount(l.home, unix.MNT_DETACH)) }()
	save(t, l.home+"/file", "old", 0o644)
	content := strings.Repeat("n", 1<<20)
	l.expect(t, 507, "space", post, "/files?path=file", content, kind, octets)
	l.expect(t, 507, "space", put, protocol.ArchiveRoute+"?path=.", archiveOf(t, content, tar.Header{Name: "file"}))
	equal(t, "the file", load(t, l.home+"/file"), "old")
	equal(t, "the folder", namesIn(t, l.home), "file")

	save(t, l.home+"/mounted", "", 0o644)
	must(t, unix.Mount(l.home+"/file", l.home+"/mounted", "", unix.MS_BIND, ""))
	l.expect(t, 200, "", post, "/files?path=mounted", "new", kind, octets)
	equal(t, "through a bind mount", load(t, l.home+"/file"), "new")
}

func TestNoFileIsReplacedDuringACapture(t *testing.T) {
	l := newLocal(t)
	save(t, l.home+"/file", "old", 0o644)
	_, err := l.rpc.Quiesce(t.Context(), connect.NewRequest(&guestv1.QuiesceRequest{}))
	must(t, err)
	done := make(chan struct{})
	go func() {
		defer close(done)
		l.expect(t, 200, "", post, "/files?path=file", strings.Repeat("n", 1<<20), kind, octets)
	}()
	eventually(t, "the upload has arrived", func() bool {
		spooled := l.noted.scratch.Load()
		if spooled == nil {
			return false
		}
		info, err := spooled.Stat()
		return err != nil || info.Size() == 1<<20
	})
	equal(t, "the file during the capture", load(t, l.home+"/file"), "old")
	_, err = l.rpc.Wake(t.Context(), connect.NewRequest(&guestv1.WakeRequest{User: "tester"}))
	must(t, err)
	<-done
	equal(t, "its size afterwards", len(load(t, l.home+"/file")), 1<<20)
}
