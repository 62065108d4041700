package envd

import (
	"compress/gzip"
	"context"
	"errors"
	"io"
	"io/fs"
	"mime"
	"mime/multipart"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"strings"

	"golang.org/x/sys/unix"
)

// maxDrain is how much of a failed upload is read before the answer.
const maxDrain = 256 << 20

// target returns the user and the path that a request's query names.
func (c callers) target(r *http.Request) (caller, string, error) {
	query := r.URL.Query()
	who, err := c.named(query.Get("username"))
	return who, who.resolve(query.Get("path")), err
}

func checkRegular(path string, info fs.FileInfo) error {
	if info.IsDir() {
		return refuse("%s is a directory", path)
	} else if !info.Mode().IsRegular() {
		return refuse("%s is a pipe, a socket or a device; use a command to read or write it", path)
	}
	return nil
}

// openRegular refuses all but a regular file, before opening it: opening a FIFO
// waits, and opening a device can act on it.
func openRegular(path string, flags int) (*os.File, fs.FileInfo, error) {
	if info, err := os.Stat(path); err == nil && !info.Mode().IsRegular() {
		return nil, nil, checkRegular(path, info)
	}
	f, err := os.OpenFile(path, flags|unix.O_NONBLOCK|unix.O_NOCTTY, 0o644)
	if err != nil {
		return nil, nil, err
	}
	info, err := f.Stat()
	if err == nil {
		err = checkRegular(path, info) // it may have been swapped meanwhile
	}
	if err != nil {
		f.Close()
		return nil, nil, err
	}
	return f, info, nil
}

// generated reports whether the kernel makes the file up as it is read, so that
// its size means nothing.
func generated(path string) bool {
	var st unix.Statfs_t
	return unix.Statfs(path, &st) == nil &&
		(st.Type == unix.PROC_SUPER_MAGIC || st.Type == unix.SYSFS_MAGIC || st.Type == unix.CGROUP2_SUPER_MAGIC)
}

func (c callers) download(w http.ResponseWriter, r *http.Request) error {
	_, path, err := c.target(r)
	if err != nil {
		return err
	}
	f, info, err := openRegular(path, os.O_RDONLY)
	if err != nil {
		return absent(path, err)
	}
	defer f.Close()
	// A browser must never run a sandbox's file as a page of the node's.
	w.Header().Set("Content-Type", "application/octet-stream")
	w.Header().Set("X-Content-Type-Options", "nosniff")
	w.Header().Set("Content-Disposition", mime.FormatMediaType("attachment", map[string]string{"filename": filepath.Base(path)}))
	if !generated(path) {
		http.ServeContent(w, r, "", info.ModTime(), f)
		return nil
	}
	defer context.AfterFunc(r.Context(), func() { f.Close() })() // /proc/kmsg has no end
	if n, err := io.Copy(struct{ io.Writer }{w}, f); err != nil && n == 0 {
		return err
	} else if err != nil {
		panic(http.ErrAbortHandler)
	}
	return nil
}

// An input marks the errors of a request's body as the client's.
type input struct{ io.Reader }

func (in input) Read(p []byte) (int, error) {
	n, err := in.Reader.Read(p)
	if err != nil && !errors.Is(err, io.EOF) {
		err = refuse("read the upload: %v", err)
	}
	return n, err
}

func decodeBody(r *http.Request) (io.Reader, error) {
	switch encoding := strings.ToLower(r.Header.Get("Content-Encoding")); encoding {
	case "", "identity":
		return r.Body, nil
	case "gzip":
		body, err := gzip.NewReader(r.Body)
		if err != nil {
			return nil, refuse("the body is not gzip: %v", err)
		}
		return body, nil
	default:
		return nil, refuse("Content-Encoding %q is not supported; use gzip or none", encoding)
	}
}

// drain reads what is left of a body, because many clients look at the answer
// only once they have sent it all.
func drain(r *http.Request) { _, _ = io.CopyN(io.Discard, r.Body, maxDrain) }

type uploaded struct {
	Name     string            `json:"name"`
	Path     string            `json:"path"`
	Type     string            `json:"type"`
	Metadata map[string]string `json:"metadata,omitempty"`
}

// An uploader serves the routes that write files.
type uploader struct {
	callers
	spool *Spool
}

func (c uploader) upload(w http.ResponseWriter, r *http.Request) error {
	defer drain(r)
	who, _, err := c.target(r)
	if err != nil {
		return err
	}
	metadata, err := parseMetadata(r.Header)
	if err != nil {
		return err
	}
	body, err := decodeBody(r)
	if err != nil {
		return err
	}
	var files []uploaded
	save := func(name string, content io.Reader) error {
		if name == "" {
			return refuse("the upload has no name; give the query parameter path")
		}
		path := who.resolve(name)
		files = append(files, uploaded{filepath.Base(path), path, "file", metadata})
		return c.store(who, path, input{content}, metadata)
	}
	name := r.URL.Query().Get("path")
	switch kind, parameters, _ := mime.ParseMediaType(r.Header.Get("Content-Type")); kind {
	case "application/octet-stream":
		err = save(name, body)
	case "multipart/form-data":
		err = saveParts(multipart.NewReader(body, parameters["boundary"]), name, r.UserAgent(), save)
	default:
		err = refuse("Content-Type %q is not supported; use multipart/form-data or application/octet-stream", kind)
	}
	if err != nil {
		return err
	}
	drain(r)
	writeJSON(w, http.StatusOK, files)
	return nil
}

// saveParts stores each part called "file" under name or else its own file name.
func saveParts(parts *multipart.Reader, name, client string, save func(string, io.Reader) error) error {
	for saved := 0; ; {
		part, err := parts.NextRawPart()
		switch {
		case err == io.EOF && saved > 0: // a wrapped EOF is a truncated body
			return nil
		case err == io.EOF:
			return refuse(`the upload has no part called "file"`)
		case err != nil:
			return refuse("read the upload: %v", err)
		case part.FormName() != "file":
			continue
		case name != "" && saved > 0:
			return refuse("the query parameter path names one file, but the upload has several; the first was written")
		}
		target := name
		if target == "" {
			stated, err := partName(part.Header.Get("Content-Disposition"), client)
			if err != nil {
				return err
			}
			target = stated
		}
		if err := save(target, part); err != nil {
			return err
		}
		saved++
	}
}

// formEscape matches what a form's encoder makes of a quote or a control character. None
// escapes a percent sign, so nothing tells such a name from one that was written so.
var formEscape = regexp.MustCompile(`%(22|[01][0-9A-F])`)

// partName is Part.FileName with the folders, and refuses to guess.
func partName(disposition, client string) (string, error) {
	if !strings.Contains(disposition, "filename*=") {
		if formEscape.MatchString(disposition) {
			return "", refuse("%s: in a batch, %s may stand for itself or for a quote or a control character; "+
				"write this file by itself, or pass use_octet_stream (useOctetStream in JavaScript)", disposition, formEscape.FindString(disposition))
		}
		// JavaScript's encoder alone leaves backslashes as they are.
		if strings.HasPrefix(client, "e2b-js-sdk") {
			disposition = strings.ReplaceAll(disposition, `\`, `\\`)
		}
	}
	_, parameters, _ := mime.ParseMediaType(disposition)
	return parameters["filename"], nil
}

// store writes in place, as a shell's > does, so that links, modes, mounts and watches
// hold. It leaves a file that exists alone until content has ended.
func (c uploader) store(who caller, path string, content io.Reader, metadata map[string]string) error {
	if err := who.MkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	info, err := os.Stat(path)
	if err != nil {
		return who.create(path, content, metadata)
	}
	if err := checkRegular(path, info); err != nil {
		return err
	}
	return c.spool.receive(content, func(whole io.Reader, size int64) error {
		flags := os.O_WRONLY | os.O_CREATE
		if remote(path) {
			flags |= os.O_TRUNC // some FUSE servers can write a file in no other way
		}
		f, old, err := openRegular(path, flags)
		if err != nil {
			return err
		}
		if !generated(path) {
			err = f.Chown(int(who.UID), int(who.GID))
		}
		if err == nil {
			err = overwrite(f, old.Size(), whole, size)
		}
		if err = errors.Join(err, f.Close()); err != nil {
			return err
		}
		return replaceMetadata(path, metadata)
	})
}

// create writes a new file as its content arrives, and removes it if it cannot finish.
func (c caller) create(path string, content io.Reader, metadata map[string]string) error {
	f, _, err := openRegular(path, os.O_WRONLY|os.O_CREATE)
	if err != nil {
		return err
	}
	var written int64
	if err = f.Chown(int(c.UID), int(c.GID)); err == nil {
		written, err = io.Copy(f, content)
	}
	if err = errors.Join(err, f.Close()); err == nil {
		err = replaceMetadata(path, metadata)
	}
	if err != nil {
		removeUnfinished(path, written)
	}
	return err
}

// removeUnfinished removes a new file, and not the link that led to it. It spares one
// of another size, which a second try has written meanwhile.
func removeUnfinished(path string, written int64) {
	if path, err := filepath.EvalSymlinks(path); err == nil {
		if info, err := os.Stat(path); err == nil && info.Size() == written {
			_ = os.Remove(path)
		}
	}
}

// overwrite takes the room that content needs before it changes anything.
func overwrite(f *os.File, oldSize int64, content io.Reader, size int64) error {
	// Any other error means that the file system reserves nothing.
	if err := unix.Fallocate(int(f.Fd()), unix.FALLOC_FL_KEEP_SIZE, 0, size); errors.Is(err, unix.ENOSPC) || errors.Is(err, unix.EDQUOT) {
		_ = f.Truncate(oldSize) // which gives back the part that it got
		return &os.PathError{Op: "write", Path: f.Name(), Err: err}
	}
	if _, err := io.Copy(f, content); err != nil || size >= oldSize || generated(f.Name()) {
		return err
	}
	return f.Truncate(size)
}
