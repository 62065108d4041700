package envd

import (
	"crypto/rand"
	"encoding/json"
	"errors"
	"io"
	"io/fs"
	"net/http"
	"os"
	"path"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// These routes are for the server of a volume, which is its root and has no accounts.

func registerEntries(mux *http.ServeMux) {
	for pattern, serve := range map[string]func(*http.Request, string) (any, error){
		"GET " + protocol.EntryRoute:    func(_ *http.Request, name string) (any, error) { return entryAt(name) },
		"PUT " + protocol.EntryRoute:    writeEntry,
		"POST " + protocol.EntryRoute:   makeFolder,
		"PATCH " + protocol.EntryRoute:  changeEntry,
		"DELETE " + protocol.EntryRoute: removeEntry,
		"GET " + protocol.EntriesRoute:  listEntries,
	} {
		mux.Handle(pattern, route(func(w http.ResponseWriter, r *http.Request) error {
			defer drain(r)
			name := path.Join("/", r.URL.Query().Get("path"))
			result, err := serve(r, name)
			switch {
			case errors.Is(err, unix.EEXIST):
				WriteError(w, http.StatusConflict, errors.New(text(name)+" exists"))
			case err != nil:
				return absent(name, err)
			default:
				w.Header().Set("Content-Type", "application/json")
				_ = json.NewEncoder(w).Encode(result) // the node has gone
			}
			return nil
		}))
	}
}

// An entry has the form of api.VolumeEntry.
type entry struct {
	Name   string    `json:"name"`
	Path   string    `json:"path"`
	Type   string    `json:"type"`
	Size   int64     `json:"size"`
	Mode   uint32    `json:"mode"`
	UID    uint32    `json:"uid"`
	GID    uint32    `json:"gid"`
	Atime  time.Time `json:"atime"`
	Mtime  time.Time `json:"mtime"`
	Ctime  time.Time `json:"ctime"`
	Target string    `json:"target,omitempty"`
}

func entryAt(name string) (entry, error) {
	var st unix.Stat_t
	if err := unix.Lstat(name, &st); err != nil {
		return entry{}, &fs.PathError{Op: "stat", Path: name, Err: err}
	}
	at := func(t unix.Timespec) time.Time { return time.Unix(t.Unix()).UTC() }
	e := entry{path.Base(name), name, "unknown", st.Size, st.Mode & 0o7777, st.Uid, st.Gid, at(st.Atim), at(st.Mtim), at(st.Ctim), ""}
	switch st.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		e.Type = "file"
	case unix.S_IFDIR:
		e.Type = "directory"
	case unix.S_IFLNK:
		e.Type = "symlink"
		e.Target, _ = os.Readlink(name)
	}
	return e, nil
}

// number returns -1 for a parameter that is absent.
func number(r *http.Request, name string) int {
	n, err := strconv.ParseUint(r.URL.Query().Get(name), 10, 32)
	if err != nil {
		return -1
	}
	return int(n)
}

// setAttributes gives an open file those that a request has.
func setAttributes(r *http.Request, f *os.File) error {
	err := f.Chown(number(r, "uid"), number(r, "gid"))
	if mode := number(r, "mode"); err == nil && mode >= 0 {
		err = unix.Fchmod(int(f.Fd()), uint32(mode))
	}
	return errors.Join(err, f.Sync())
}

// makeParents makes, if a request has force, those that are missing.
func makeParents(r *http.Request, name string) error {
	parent := path.Dir(name)
	if _, err := os.Stat(parent); !errors.Is(err, fs.ErrNotExist) || !r.URL.Query().Has("force") {
		return nil //nolint:nilerr // the caller's own step meets it
	}
	if err := makeParents(r, parent); err != nil {
		return err
	}
	if err := os.Mkdir(parent, 0o777); errors.Is(err, fs.ErrExist) {
		return nil
	} else if err != nil {
		return err
	}
	return errors.Join(os.Chown(parent, number(r, "uid"), number(r, "gid")), unix.Chmod(parent, uint32(number(r, "folder_mode"))))
}

func syncParent(name string) error {
	parent, err := os.Open(path.Dir(name))
	if err != nil {
		return err
	}
	defer parent.Close()
	return parent.Sync()
}

// writeEntry gives a file its name only once all of it has come.
func writeEntry(r *http.Request, name string) (any, error) {
	force := r.URL.Query().Has("force")
	if _, err := os.Lstat(name); err == nil && !force {
		return nil, unix.EEXIST
	}
	if err := makeParents(r, name); err != nil {
		return nil, err
	}
	f, err := os.OpenFile(path.Dir(name), os.O_WRONLY|unix.O_TMPFILE, 0o600)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	if _, err := io.Copy(f, input{r.Body}); err != nil {
		return nil, err
	}
	link := func(to string) error { return unix.Linkat(int(f.Fd()), "", unix.AT_FDCWD, to, unix.AT_EMPTY_PATH) }
	if err = setAttributes(r, f); err == nil {
		err = link(name)
	}
	if aside := path.Join(path.Dir(name), ".kiln-"+rand.Text()); errors.Is(err, unix.EEXIST) && force {
		if err = link(aside); err == nil {
			err = os.NewSyscallError("replace "+text(name), unix.Rename(aside, name))
			_ = unix.Unlink(aside)
		}
	}
	if err != nil {
		return nil, err
	}
	return entryAfter(name, syncParent(name))
}

func entryAfter(name string, err error) (any, error) {
	if err != nil {
		return nil, err
	}
	return entryAt(name)
}

func makeFolder(r *http.Request, name string) (any, error) {
	if info, err := os.Stat(name); err == nil && info.IsDir() && r.URL.Query().Has("force") {
		return entryAt(name)
	}
	if err := errors.Join(makeParents(r, name), os.Mkdir(name, 0o700)); err != nil {
		return nil, err
	}
	if err := syncParent(name); err != nil {
		return nil, err
	}
	return changeEntry(r, name)
}

func changeEntry(r *http.Request, name string) (any, error) {
	if info, err := os.Stat(name); err != nil {
		return nil, err
	} else if !info.IsDir() && !info.Mode().IsRegular() {
		return nil, checkRegular(name, info)
	}
	f, err := os.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	defer f.Close()
	return entryAfter(name, setAttributes(r, f))
}

func removeEntry(_ *http.Request, name string) (any, error) {
	if name == "/" {
		return nil, refuse("the top of a volume cannot be removed; delete the volume")
	}
	removed, err := entryAt(name)
	if err != nil {
		return nil, err
	}
	return removed, errors.Join(os.RemoveAll(name), syncParent(name))
}

func listEntries(r *http.Request, name string) (any, error) {
	entries, deepest := []entry{}, number(r, "depth")
	// Only the folder itself is followed if it is a link.
	err := fs.WalkDir(os.DirFS(name), ".", func(inner string, d fs.DirEntry, err error) error {
		if inner == "." {
			return err
		}
		if len(entries) == protocol.MaxEntries {
			return refuse("%s has more than %d entries within that depth; list a part of it", text(name), protocol.MaxEntries)
		}
		if e, err := entryAt(path.Join(name, inner)); err == nil { // it may have just been removed
			entries = append(entries, e)
		}
		if d.IsDir() && strings.Count(inner, "/")+1 >= deepest {
			return fs.SkipDir
		}
		return nil
	})
	return entries, err
}
