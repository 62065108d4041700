// Package account says as whom, where and with which variables the agent acts:
// the image's users and groups, and the defaults that the node has set.
package account

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"syscall"
)

// ErrUnknown reports a user or group that the image does not have.
var ErrUnknown = errors.New("unknown")

// Defaults apply to calls that do not say otherwise.
type Defaults struct {
	User    string // empty means root
	Workdir string // empty or "~" means each user's home
	Env     map[string]string
}

// A DB answers from passwd and group files, which may change at any time or be
// missing.
type DB struct {
	passwd, group table
	defaults      atomic.Pointer[Defaults]
}

// Open returns the accounts described in the folder etc.
func Open(etc string) *DB {
	db := &DB{
		passwd: table{path: filepath.Join(etc, "passwd")},
		group:  table{path: filepath.Join(etc, "group")},
	}
	db.SetDefaults(Defaults{})
	return db
}

// SetDefaults replaces the defaults, and takes over d.Env.
func (db *DB) SetDefaults(d Defaults) { db.defaults.Store(&d) }

// Defaults returns the current defaults, whose Env must not be changed.
func (db *DB) Defaults() Defaults { return *db.defaults.Load() }

// A User is an identity that a command runs as, or that owns new files.
type User struct {
	Name     string // the uid in decimal, if the image has no name for it
	UID, GID uint32
	Groups   []uint32 // includes GID
	Home     string
}

// Lookup resolves USER[:GROUP] as a container runtime does. Either part is a
// name or a number, and a number needs no entry. An explicit group replaces all
// of the user's groups. The empty string means the default user.
func (db *DB) Lookup(spec string) (User, error) {
	if spec == "" {
		spec = db.Defaults().User
	}
	name, group, _ := strings.Cut(spec, ":")
	if name == "" {
		name = "0"
	}
	user, ok := db.user(name)
	if !ok {
		return User{}, fmt.Errorf("%w user %q: add it to /etc/passwd, or give a numeric id", ErrUnknown, name)
	}
	if group != "" {
		if user.GID, ok = db.gid(group); !ok {
			return User{}, fmt.Errorf("%w group %q: add it to /etc/group, or give a numeric id", ErrUnknown, group)
		}
		user.Groups = []uint32{user.GID}
		return user, nil
	}
	user.Groups = []uint32{user.GID}
	for _, g := range db.group.load() {
		if slices.Contains(g.members(), user.Name) && !slices.Contains(user.Groups, g.id) {
			user.Groups = append(user.Groups, g.id)
		}
	}
	return user, nil
}

func (db *DB) user(name string) (User, bool) {
	if e, ok := db.passwd.find(name); ok {
		gid, _ := parseID(e.field(3))
		return User{Name: e.name, UID: e.id, GID: gid, Home: filepath.Join("/", e.field(5))}, true
	}
	uid, numeric := parseID(name)
	if name == "root" || numeric && uid == 0 {
		return User{Name: "root", Home: "/root"}, true
	}
	return User{Name: name, UID: uid, Home: "/"}, numeric
}

func (db *DB) gid(name string) (uint32, bool) {
	if e, ok := db.group.find(name); ok {
		return e.id, true
	}
	if name == "root" {
		return 0, true
	}
	return parseID(name)
}

// Names returns the names of a file's owner and group, or else their numbers.
func (db *DB) Names(uid, gid uint32) (owner, group string) {
	return db.passwd.name(uid), db.group.name(gid)
}

// Resolve makes path absolute: ~ is the user's home, and any other relative
// path starts at base.
func (u User) Resolve(base, path string) string {
	switch {
	case filepath.IsAbs(path):
		return filepath.Clean(path)
	case path == "~" || strings.HasPrefix(path, "~/"):
		return filepath.Join(u.Home, path[1:])
	}
	return filepath.Join(base, path)
}

// Workdir is where a user's commands and relative paths start: in the default folder, else at
// home, else at the root, since many system users have no home.
func (db *DB) Workdir(u User) string {
	if workdir := db.Defaults().Workdir; workdir != "" && workdir != "~" {
		return u.Resolve(u.Home, workdir)
	}
	// A user's FUSE mount is closed to root alone.
	if info, err := os.Stat(u.Home); err == nil && info.IsDir() || errors.Is(err, syscall.EACCES) {
		return u.Home
	}
	return "/"
}

// MkdirAll creates a folder and its missing parents, and gives the user those
// that it created.
func (u User) MkdirAll(path string) error {
	info, err := os.Stat(path)
	if err == nil && !info.IsDir() {
		return &os.PathError{Op: "mkdir", Path: path, Err: syscall.ENOTDIR}
	}
	if !errors.Is(err, os.ErrNotExist) || path == filepath.Dir(path) {
		return err
	}
	if err := u.MkdirAll(filepath.Dir(path)); err != nil {
		return err
	}
	if err := os.Mkdir(path, 0o755); err != nil {
		if info, statErr := os.Stat(path); statErr == nil && info.IsDir() {
			return nil // another call made it meanwhile
		}
		return err
	}
	return os.Lchown(path, int(u.UID), int(u.GID))
}
