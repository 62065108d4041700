// Package builder runs a Dockerfile's steps in a guest. The agent serves the folders
// that go in and out; each step is a process of its own. None of it runs in a sandbox.
package builder

import (
	"bufio"
	"fmt"
	"io"
	"log"
	"net/http"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/layer"
	"github.com/kilnvm/kiln/internal/guest/sysinit"
)

const (
	imageDir   = "/run/kiln-image"
	privateDir = "/run/kiln-private"
	foldersDir = privateDir + "/build"
	rootDir    = "/run/kiln-root"
	filesDir   = "/run/kiln-files"
)

func mountDisks() error {
	if err := sysinit.MountDisks(imageDir, privateDir); err != nil {
		return err
	}
	return os.MkdirAll(foldersDir, 0o700)
}

func folder(name string) string { return filepath.Join(foldersDir, filepath.Base("/"+name)) }

// Serve answers protocol.BuildRoute.
func Serve(w http.ResponseWriter, r *http.Request) {
	dir := folder(r.URL.Query().Get("name"))
	err := mountDisks()
	if err == nil && r.Method == http.MethodGet {
		out := bufio.NewWriterSize(w, 256<<10)
		if err = layer.Pack(out, dir); err == nil {
			err = out.Flush()
		}
		if err != nil {
			log.Printf("send %s: %v", dir, err)
			panic(http.ErrAbortHandler) // a stream that ended well would pass for whole
		}
		return
	}
	if err == nil {
		err = layer.Unpack(bufio.NewReaderSize(r.Body, 256<<10), dir)
	}
	// An answer that came early could be lost to a reset.
	_, _ = io.Copy(io.Discard, r.Body)
	if err != nil {
		http.Error(w, fmt.Sprint(err, diskHint()), http.StatusInternalServerError)
	}
}

// diskHint ends the account of a failure that a full disk may have caused.
func diskHint() string {
	var fs unix.Statfs_t
	if unix.Statfs(privateDir, &fs) != nil || fs.Bavail*uint64(fs.Bsize) > 8<<20 && fs.Ffree > 16 {
		return ""
	}
	return "\nkiln: the build's disk is full; raise --build-disk"
}
