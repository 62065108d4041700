package command

import (
	"bytes"
	"encoding/binary"
	"errors"
	"io"
	"os"
	"path/filepath"
	"runtime"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/account"
	"github.com/kilnvm/kiln/internal/guest/cgroup"
)

// spawn forks and execs, in a new session and a new cgroup.
func (t *Table) spawn(l *launch, streams *stdio) (int, *cgroup.Group, error) {
	sys := &syscall.SysProcAttr{Setsid: true, Setctty: streams.terminal}
	if os.Geteuid() == 0 || int(l.user.UID) != os.Geteuid() {
		sys.Credential = &syscall.Credential{Uid: l.user.UID, Gid: l.user.GID, Groups: l.user.Groups}
	}
	var group *cgroup.Group
	if t.groups != nil {
		runtime.LockOSThread()
		defer runtime.UnlockOSThread()
		err := t.groups.workload.EnterNamespace()
		var dir *os.File
		if err == nil {
			group, dir, err = t.groups.take()
		}
		if err != nil {
			return 0, nil, failure(Exhausted, "prepare the command's cgroup: %v", err)
		}
		defer dir.Close()
		sys.UseCgroupFD, sys.CgroupFD = true, int(dir.Fd())
	}
	pid, err := syscall.ForkExec(l.program, l.argv, &syscall.ProcAttr{
		Dir: l.dir, Env: l.env, Sys: sys,
		Files: []uintptr{uintptr(streams.child[0]), uintptr(streams.child[1]), uintptr(streams.child[2])},
	})
	if err != nil {
		if group != nil {
			t.groups.retire(group)
		}
		return 0, nil, l.explain(err)
	}
	return pid, group, nil
}

// lookPath finds a program as a shell would, with dir as the working directory.
func lookPath(name, path, dir string) (string, error) {
	if strings.Contains(name, "/") {
		// A file system that hangs must do so here, not in the child: see Start.
		var st unix.Stat_t
		if err := unix.Stat(within(dir, name), &st); errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) {
			return "", failure(NotFound, "program %q does not exist", name)
		}
		return name, nil
	}
	var unusable string
	for folder := range strings.SplitSeq(path, ":") {
		candidate := within(dir, filepath.Join(folder, name))
		var st unix.Stat_t
		if unix.Stat(candidate, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
			continue
		}
		if st.Mode&0o111 != 0 {
			return candidate, nil
		}
		unusable = candidate
	}
	if unusable != "" {
		return "", failure(NotExecutable, "program %q is not executable; chmod +x it", unusable)
	}
	return "", failure(NotFound, "program %q is not in PATH (%s)", name, path)
}

func within(dir, path string) string {
	if filepath.IsAbs(path) {
		return path
	}
	return strings.TrimSuffix(dir, "/") + "/" + path
}

// explain finds the cause behind the bare errno of a failed fork, chdir or exec.
func (l *launch) explain(err error) error {
	var errno syscall.Errno
	errors.As(err, &errno)
	switch errno {
	case unix.EAGAIN, unix.ENOMEM, unix.EMFILE, unix.ENFILE, unix.ENOSPC:
		return failure(Exhausted, "start %q: the sandbox is out of processes or memory (%v); end a command first", l.program, err)
	case unix.E2BIG:
		return failure(Invalid, "start %q: the arguments and variables are too long (128 KiB each at most); use a file or standard input", l.program)
	case unix.ENOEXEC:
		return failure(NotExecutable, "program %q is neither a binary for %s nor a script that starts with #!", l.program, runtime.GOARCH)
	case unix.ENOENT:
		return l.missing()
	case unix.EACCES:
		if !mayEnter(l.user, l.dir) {
			return failure(BadWorkdir, "working directory %q: user %s may not enter it", l.dir, l.user.Name)
		}
	}
	return failure(NotExecutable, "program %q cannot be run by user %s: %v", l.program, l.user.Name, err)
}

// missing follows the chain of interpreters to the one that does not exist.
func (l *launch) missing() error {
	const kernelNesting = 5
	program := l.program
	for range kernelNesting {
		next, kind := interpreter(within(l.dir, program))
		if next == "" {
			break
		}
		if _, err := os.Stat(within(l.dir, next)); err != nil {
			hint := ""
			if strings.HasSuffix(next, "\r") {
				hint = "; the script has Windows line endings"
			}
			return failure(NotFound, "program %q needs the %s %q, which does not exist%s", program, kind, next, hint)
		}
		program = next
	}
	return failure(NotFound, "program %q, or a file that it needs in order to start, does not exist", l.program)
}

// interpreter returns what the kernel runs in order to run the file, if anything.
func interpreter(path string) (name, kind string) {
	f, err := os.OpenFile(path, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return "", ""
	}
	defer f.Close()
	head := make([]byte, 256)
	_, _ = f.ReadAt(head, 0) // a short file leaves zeros
	if line, ok := strings.CutPrefix(string(head), "#!"); ok {
		line = strings.TrimLeft(line, " \t") + "\n"
		return line[:strings.IndexAny(line, " \t\n\x00")], "interpreter"
	}
	if bytes.HasPrefix(head, []byte("\x7fELF")) {
		return loader(f, head), "ELF loader"
	}
	return "", ""
}

// loader returns a little-endian ELF file's PT_INTERP. Package debug/elf would
// bring DWARF and two decompressors into the agent, and read every section.
func loader(f io.ReaderAt, head []byte) string {
	const class32, ptInterp = 1, 3
	le := binary.LittleEndian
	word, table, size, count, offsetAt := le.Uint64, head[32:], head[54:], head[56:], 8
	if head[4] == class32 {
		word = func(b []byte) uint64 { return uint64(le.Uint32(b)) }
		table, size, count, offsetAt = head[28:], head[42:], head[44:], 4
	}
	header, name := make([]byte, 16), make([]byte, unix.PathMax)
	for i := range uint64(le.Uint16(count)) {
		if _, err := f.ReadAt(header, int64(word(table)+i*uint64(le.Uint16(size)))); err != nil {
			break
		}
		if le.Uint32(header) == ptInterp {
			_, _ = f.ReadAt(name, int64(word(header[offsetAt:])))
			return unix.ByteSliceToString(name)
		}
	}
	return ""
}

// mayEnter judges by mode bits alone, which is enough to word an error.
func mayEnter(user account.User, dir string) bool {
	var st unix.Stat_t
	if user.UID == 0 || unix.Stat(dir, &st) != nil {
		return true
	}
	bit := uint32(0o001)
	if st.Uid == user.UID {
		bit = 0o100
	} else if slices.Contains(user.Groups, st.Gid) {
		bit = 0o010
	}
	return st.Mode&bit != 0 && (dir == "/" || mayEnter(user, filepath.Dir(dir)))
}
