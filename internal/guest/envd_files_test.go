package guest

import (
	"archive/tar"
	"bytes"
	"compress/gzip"
	"errors"
	"fmt"
	"net/http"
	"os"
	"strings"
	"testing"

	"connectrpc.com/connect"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
)

const (
	get, post, put = http.MethodGet, http.MethodPost, http.MethodPut
	kind, octets   = "Content-Type", "application/octet-stream"
)

func TestUploadAndDownload(t *testing.T) {
	l := newLocal(t)
	const multipart = "multipart/form-data; boundary=B"
	part := func(name, text string) string {
		return "--B\r\nContent-Disposition: form-data; name=\"file\"; filename=\"" + name + "\"\r\n\r\n" + text + "\r\n"
	}
	l.expect(t, 200, `"path":"`+l.home+`/a/b/one"`, post, "/files", part("a/b/one", "0123456789")+part("~/empty", "")+"--B--\r\n", kind, multipart)
	l.expect(t, 206, "234", get, "/files?path=a/b/one", "", "Range", "bytes=2-4")
	l.expect(t, 200, "", get, "/files?path=empty", "")
	l.expect(t, 200, `"name":"named"`, post, "/files?path=named", part("ignored", "x")+"--B--\r\n", kind, multipart)
	l.expect(t, 200, "MemTotal", get, "/files?path=/proc/meminfo", "")

	var zipped bytes.Buffer
	zip := gzip.NewWriter(&zipped)
	fmt.Fprint(zip, "short")
	must(t, zip.Close())
	l.expect(t, 200, "", post, "/files?path=a/b/one", zipped.String(), kind, octets, "Content-Encoding", "gzip")
	equal(t, "overwritten", load(t, l.home+"/a/b/one"), "short")

	must(t, unix.Mkfifo(l.home+"/fifo", 0o644))
	for _, path := range []string{"a", "fifo", "/dev/null"} {
		l.expect(t, 400, path, get, "/files?path="+path, "")
		l.expect(t, 400, path, post, "/files?path="+path, "x", kind, octets)
	}
	l.expect(t, 400, "not a directory", post, "/files?path=fifo/x", "x", kind, octets)
	l.expect(t, 401, "ghost", get, "/files?path=empty&username=ghost", "")
	l.expect(t, 400, "path", post, "/files", "x", kind, octets)
	l.expect(t, 400, "no part", post, "/files", "--B--\r\n", kind, multipart)
	l.expect(t, 400, "read the upload", post, "/files?path=cut", zipped.String()[:zipped.Len()-4], kind, octets, "Content-Encoding", "gzip")
	l.expect(t, 400, "read the upload", post, "/files", part("cut", "no end"), kind, multipart)
	l.expect(t, 404, `"code":404`, get, "/files?path=cut", "")
}

func TestMetadata(t *testing.T) {
	l := newLocal(t)
	if err := unix.Setxattr(l.home, "user.probe", nil, 0); err != nil {
		t.Skipf("the temporary folder takes no extended attributes: %v", err)
	}
	stored := func() string {
		stat, err := l.files.Stat(t.Context(), connect.NewRequest(&filesystem.StatRequest{Path: "f"}))
		must(t, err)
		return fmt.Sprint(stat.Msg.Entry.Metadata)
	}
	l.expect(t, 200, `"metadata":{"a":"1","owner":"Me"}`, post, "/files?path=f", "x", kind, octets, "X-Metadata-Owner", "Me", "X-Metadata-A", "1")
	l.expect(t, 400, "ASCII", post, "/files?path=f", "x", kind, octets, "X-Metadata-A", "é")
	l.expect(t, 400, "4096", post, "/files?path=f", "x", kind, octets, "X-Metadata-A", strings.Repeat("x", 4096))
	equal(t, "metadata", stored(), "map[a:1 owner:Me]")
	l.expect(t, 200, "", post, "/files?path=f", "x", kind, octets)
	equal(t, "after an upload without", stored(), "map[]")
}

func TestFilesystem(t *testing.T) {
	l := newLocal(t)
	call := func(method, request string, status int, want string) {
		t.Helper()
		l.expect(t, status, want, post, "/filesystem.Filesystem/"+method, request, kind, "application/json")
	}
	save(t, l.home+"/file", "x", 0o600)
	must(t, errors.Join(os.Symlink("a", l.home+"/link"), os.Symlink("nowhere", l.home+"/odd\xff"), unix.Mkfifo(l.home+"/pipe", 0o644)))
	call("MakeDir", `{"path":"a/b/c"}`, 200, "FILE_TYPE_DIRECTORY")
	call("MakeDir", `{"path":"a"}`, 409, "already_exists")
	call("MakeDir", `{"path":"file"}`, 400, "invalid_argument")
	call("Move", `{"source":"file","destination":"a/new/file"}`, 200, `"-rw-------"`)
	call("Move", `{"source":"file","destination":"other/file"}`, 404, "not_found")
	call("Stat", `{"path":"pipe"}`, 200, `"tester"`)
	call("Stat", `{"path":"pipe/x"}`, 404, "not_found")
	call("ListDir", `{"path":"pipe"}`, 400, "invalid_argument")

	list, err := l.files.ListDir(t.Context(), connect.NewRequest(&filesystem.ListDirRequest{Depth: 2}))
	must(t, err)
	var got []string
	for _, e := range list.Msg.Entries {
		got = append(got, strings.ReplaceAll(fmt.Sprintf("%s:%d:%s", e.Path, e.Type, e.GetSymlinkTarget()), l.home+"/", ""))
	}
	equal(t, "listing", strings.Join(got, " "), "a:2: a/b:2: a/new:2: link:2:a odd\ufffd:3:nowhere pipe:0:")

	for _, path := range []string{"a", "a", "pipe/x"} {
		call("Remove", `{"path":"`+path+`"}`, 200, "")
	}
	call("Remove", `{}`, 400, "invalid_argument")
	call("Stat", `{"path":"a"}`, 404, "not_found")
}

func TestWatches(t *testing.T) {
	l, ctx := newLocal(t), t.Context()
	stream, err := l.files.WatchDir(ctx, connect.NewRequest(&filesystem.WatchDirRequest{Recursive: true, IncludeEntry: true}))
	must(t, err)
	defer stream.Close()
	if !stream.Receive() || stream.Msg().GetStart() == nil {
		t.Fatal(stream.Err())
	}
	watcher, err := l.files.CreateWatcher(ctx, connect.NewRequest(&filesystem.CreateWatcherRequest{}))
	must(t, err)
	await := func(kind, name string) *filesystem.FilesystemEvent {
		t.Helper()
		for stream.Receive() {
			if e := stream.Msg().GetFilesystem(); e.GetName() == name && e.GetType().String() == "EVENT_TYPE_"+kind {
				return e
			}
		}
		t.Fatalf("no %s of %s: %v", kind, name, stream.Err())
		return nil
	}
	must(t, os.MkdirAll(l.home+"/a/b", 0o755))
	save(t, l.home+"/a/b/f", "", 0o644)
	equal(t, "entry", await("CREATE", "a/b/f").GetEntry().GetPath(), l.home+"/a/b/f")
	must(t, os.Rename(l.home+"/a", l.home+"/z"))
	await("RENAME", "a")
	await("CREATE", "z")
	save(t, l.home+"/z/b/f", "x", 0o644)
	await("WRITE", "z/b/f")
	must(t, errors.Join(os.Chmod(l.home+"/z/b/f", 0o600), os.RemoveAll(l.home+"/z")))
	await("CHMOD", "z/b/f")
	await("REMOVE", "z")

	poll, seen := &filesystem.GetWatcherEventsRequest{WatcherId: watcher.Msg.WatcherId}, ""
	eventually(t, "the watcher has seen the end", func() bool {
		events, err := l.files.GetWatcherEvents(ctx, connect.NewRequest(poll))
		must(t, err)
		for _, e := range events.Msg.Events {
			seen += strings.TrimPrefix(e.Type.String(), "EVENT_TYPE_") + " " + e.Name + "; "
		}
		return strings.Contains(seen, "REMOVE")
	})
	equal(t, "polled", seen, "CREATE a; RENAME a; CREATE z; REMOVE z; ")
	_, err = l.files.RemoveWatcher(ctx, connect.NewRequest(&filesystem.RemoveWatcherRequest{WatcherId: poll.WatcherId}))
	must(t, err)
	_, err = l.files.GetWatcherEvents(ctx, connect.NewRequest(poll))
	wantCode(t, "a removed watcher", err, connect.CodeNotFound)
}

func TestArchiveRoundTrip(t *testing.T) {
	l := newLocal(t)
	const route = protocol.ArchiveRoute + "?path="
	equal(t, "setting up", run(t, l.exec, shell(`mkdir -p tree/sub tree/empty && cd tree && echo one >sub/f && chmod 4751 sub/f &&
		ln sub/f hard && ln -s /no/where link && mkfifo pipe && chmod 500 empty && touch -t 200102030405 sub/f sub`)).exit.Code, 0)
	_, original := l.call(t, get, route+"tree", "")
	l.expect(t, 204, "", put, route+"new/place", original)
	describe := func(dir string) string {
		return run(t, l.exec, shell("cd "+dir+` && stat -c '%n %A %h %Y' sub sub/f hard pipe empty && readlink link && cat hard`)).stdout
	}
	if got, want := describe("new/place/tree"), describe("tree"); got != want || !strings.HasSuffix(want, "one\n") {
		t.Errorf("got\n%s\nwant\n%s", got, want)
	}
	save(t, l.home+"/new/place/tree/hard", "changed", 0o644)
	l.expect(t, 204, "", put, route+"new/place", original)
	equal(t, "after unpacking over it", load(t, l.home+"/new/place/tree/sub/f"), "one\n")
	l.expect(t, 404, "missing", get, route+"missing", "")
	l.expect(t, 400, "not a directory", put, route+"tree/hard", original)
	l.expect(t, 400, "archive", put, route+"cut", original[:700])
}

func TestAnArchiveStaysInItsFolder(t *testing.T) {
	l, outside := newLocal(t), t.TempDir()
	for _, entries := range [][]tar.Header{
		{{Name: "../x"}},
		{{Name: outside + "/x"}},
		{{Name: "hard", Typeflag: tar.TypeLink, Linkname: "../x"}},
		{{Name: "out", Typeflag: tar.TypeSymlink, Linkname: outside}, {Name: "out/x"}},
	} {
		var archive bytes.Buffer
		w := tar.NewWriter(&archive)
		for _, header := range entries {
			must(t, w.WriteHeader(&header))
		}
		must(t, w.Close())
		l.expect(t, 400, "", put, protocol.ArchiveRoute+"?path=in", archive.String())
	}
	escaped, _ := os.ReadDir(outside)
	beside, _ := os.ReadDir(l.home)
	equal(t, "files outside the folder", len(escaped)+len(beside)-1, 0)
}
