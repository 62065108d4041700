package command

import (
	"cmp"
	"crypto/sha256"
	"encoding/binary"
	"errors"
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/account"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/trust"
)

// defaultPath is Docker's.
const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// A Spec is a request to run a command.
type Spec struct {
	ID   string // empty lets the table choose
	Tag  string // a name for envd's clients
	Argv []string
	Env  map[string]string
	// Workdir, if relative, starts at the default one. Empty means the default.
	Workdir string
	User    string // empty means the default
	Stdin   bool
	// Input, if not empty, is all of standard input.
	Input    []byte
	Terminal *Size
	// Timeout kills the command and all that it started, unless the command
	// itself has ended by then. Zero means never.
	Timeout time.Duration
}

// A Size is a terminal's. A zero field means that of 80 by 24.
type Size struct{ Cols, Rows uint32 }

// A digest stands for a Spec, so that a finished process need not keep its own.
type digest [sha256.Size]byte

func (s Spec) digest() digest {
	var b []byte
	add := func(texts ...string) {
		b = binary.AppendUvarint(b, uint64(len(texts)))
		for _, text := range texts {
			b = append(binary.AppendUvarint(b, uint64(len(text))), text...)
		}
	}
	add(s.Argv...)
	add(s.Workdir, s.User, string(s.Input))
	for _, name := range slices.Sorted(maps.Keys(s.Env)) {
		add(name, s.Env[name])
	}
	// A retry may come from a window of another size, or with less time left.
	if s.Stdin {
		add("stdin")
	}
	if s.Terminal != nil {
		add("terminal")
	}
	return sha256.Sum256(b)
}

// A Reason is why a command did not start.
type Reason int

// The reasons.
const (
	Invalid Reason = iota
	NotFound
	NotExecutable
	UnknownUser
	BadWorkdir
	Exhausted
)

// A StartError reports a Start that ran nothing.
type StartError struct {
	Reason  Reason
	message string
}

func (e *StartError) Error() string { return e.message }

func failure(reason Reason, format string, args ...any) error {
	return &StartError{reason, strings.ToValidUTF8(fmt.Sprintf(format, args...), "\ufffd")}
}

// A launch is a Spec with the defaults applied and every name resolved.
type launch struct {
	program string
	argv    []string
	env     []string
	dir     string
	user    account.User
}

func prepare(accounts *account.DB, spec Spec) (*launch, error) {
	if len(spec.Argv) == 0 || spec.Argv[0] == "" {
		return nil, failure(Invalid, "the command is empty; name a program to run")
	}
	if i := slices.IndexFunc(spec.Argv, hasNUL); i >= 0 {
		return nil, failure(Invalid, "argument %d contains a NUL byte", i)
	}
	defaults := accounts.Defaults()
	user, err := accounts.Lookup(spec.User)
	if err != nil {
		return nil, failure(UnknownUser, "%v", err)
	}
	l := &launch{argv: spec.Argv, user: user}
	if l.dir, err = workdir(user, accounts.Workdir(user), spec.Workdir); err != nil {
		return nil, err
	}

	hostname, _ := os.Hostname()
	env := map[string]string{"PATH": defaultPath, "HOME": user.Home, "USER": user.Name, "LOGNAME": user.Name, "HOSTNAME": hostname}
	if spec.Terminal != nil {
		env["TERM"] = "xterm"
	}
	maps.Copy(env, trust.Variables("/"))
	maps.Copy(env, defaults.Env)
	maps.Copy(env, spec.Env)
	if isLoginShell(spec.Argv) {
		env[protocol.LoginPathVariable] = env["PATH"]
	}
	for name, value := range env {
		if name == "" || strings.Contains(name, "=") || hasNUL(name) || hasNUL(value) {
			return nil, failure(Invalid, "variable %q: a name must not be empty or contain '=', and no part may contain NUL", name)
		}
		l.env = append(l.env, name+"="+value)
	}
	slices.Sort(l.env)

	l.program, err = lookPath(spec.Argv[0], env["PATH"], l.dir)
	return l, err
}

// isLoginShell reports whether argv starts one, as E2B's SDKs do for every command.
func isLoginShell(argv []string) bool {
	if !slices.Contains([]string{"bash", "sh", "dash", "ash", "zsh"}, filepath.Base(argv[0])) {
		return false
	}
	for _, option := range argv[1:] {
		if !strings.HasPrefix(option, "-") {
			break
		}
		if option == "--login" || !strings.HasPrefix(option, "--") && strings.Contains(option, "l") {
			return true
		}
	}
	return false
}

func hasNUL(s string) bool { return strings.IndexByte(s, 0) >= 0 }

// workdir creates the default folder if it is missing, but never one that the
// command named.
func workdir(user account.User, fallback, asked string) (string, error) {
	dir := user.Resolve(fallback, asked)
	var st unix.Stat_t
	err := unix.Stat(dir, &st)
	switch {
	case err == nil && st.Mode&unix.S_IFMT == unix.S_IFDIR:
		return dir, nil
	case errors.Is(err, unix.EACCES):
		return dir, nil // a user's FUSE mount, which is closed to root alone
	case asked == "" && errors.Is(err, unix.ENOENT):
		if err = user.MkdirAll(dir); err == nil {
			return dir, nil
		}
	}
	return "", failure(BadWorkdir, "working directory %q: %v", dir, cmp.Or(err, error(unix.ENOTDIR)))
}
