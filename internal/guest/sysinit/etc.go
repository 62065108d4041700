package sysinit

import (
	"bytes"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

const (
	// hostsMark ends the one line of /etc/hosts that is the agent's.
	hostsMark = "# this sandbox"
	// maxEditSize is the size past which a file is left as it is.
	maxEditSize = 4 << 20
)

// forceDir makes path lead to a folder, replacing whatever stands in the way.
func forceDir(path string, mode os.FileMode) error {
	if info, err := os.Stat(path); err == nil && info.IsDir() {
		return nil
	}
	if parent := filepath.Dir(path); parent != path {
		if err := forceDir(parent, 0o755); err != nil {
			return err
		}
	}
	return forceRealDir(path, mode)
}

// forceRealDir also replaces a link to a folder, as a mount point must: a mount
// would cover wherever the link leads.
func forceRealDir(path string, mode os.FileMode) error {
	if info, err := os.Lstat(path); err == nil {
		if info.IsDir() {
			return nil
		}
		if err := os.Remove(path); err != nil {
			return err
		}
	}
	if err := os.Mkdir(path, mode); err != nil {
		return err
	}
	return os.Chmod(path, mode)
}

// edit passes a file's contents through change. It writes in place, which needs
// no free block and suits a file that the workload has bind-mounted. Anything
// but a regular file with one name is replaced, never written through.
func edit(path string, change func(old []byte) []byte) error {
	var st unix.Stat_t
	if err := unix.Lstat(path, &st); err != nil || st.Mode&unix.S_IFMT != unix.S_IFREG || st.Nlink > 1 {
		if err := errors.Join(forceDir(filepath.Dir(path), 0o755), os.RemoveAll(path)); err != nil {
			return err
		}
		st.Size = 0
	}
	if st.Size > maxEditSize {
		return fmt.Errorf("%s is too large to update", path)
	}
	fd, err := unix.Open(path, unix.O_RDWR|unix.O_CREAT|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0o644)
	if err != nil {
		return &os.PathError{Op: "open", Path: path, Err: err}
	}
	defer unix.Close(fd)
	old := make([]byte, st.Size)
	n, err := unix.Pread(fd, old, 0)
	if err != nil {
		return &os.PathError{Op: "read", Path: path, Err: err}
	}
	old = old[:n]
	text := change(old)
	if bytes.Equal(text, old) {
		return nil
	}
	if err := overwrite(fd, old, text); err != nil {
		_ = overwrite(fd, text, old) // its blocks are there already
		return &os.PathError{Op: "write", Path: path, Err: err}
	}
	return nil
}

func overwrite(fd int, old, text []byte) error {
	n, err := unix.Pwrite(fd, text, 0)
	switch {
	case err != nil:
		return err
	case n < len(text):
		return unix.ENOSPC
	case len(text) < len(old):
		return unix.Ftruncate(fd, int64(len(text)))
	}
	return nil
}

func writeResolver(etc string) error {
	return edit(etc+"/resolv.conf", func([]byte) []byte {
		return []byte("nameserver " + protocol.WorkloadLink.HostIP + "\n")
	})
}

// keepLoginPath gives a login shell back the PATH that it was started with. The image's other
// scripts come later, and may add to it.
func keepLoginPath(etc string) error {
	if info, err := os.Stat(etc + "/profile.d"); err != nil || !info.IsDir() {
		return nil //nolint:nilerr // no shell would read the script
	}
	const script = `if [ -n "${NAME-}" ]; then export PATH="$NAME"; unset NAME; fi` + "\n"
	return edit(etc+"/profile.d/00-kiln-path.sh", func([]byte) []byte {
		return []byte(strings.ReplaceAll(script, "NAME", protocol.LoginPathVariable))
	})
}

func writeHostname(etc, name string) error {
	return errors.Join(
		edit(etc+"/hostname", func([]byte) []byte { return []byte(name + "\n") }),
		edit(etc+"/hosts", func(old []byte) []byte { return hosts(old, name) }),
	)
}

// hosts makes name and localhost resolve, and keeps every line but the agent's.
func hosts(old []byte, name string) []byte {
	var kept []byte
	hasLocalhost := false
	for line := range strings.Lines(string(old)) {
		if strings.HasSuffix(strings.TrimSpace(line), hostsMark) {
			continue
		}
		entry, _, _ := strings.Cut(line, "#")
		fields := strings.Fields(entry)
		hasLocalhost = hasLocalhost || slices.Contains(fields, "localhost") && strings.HasPrefix(fields[0], "127.")
		kept = append(append(kept, strings.TrimSuffix(line, "\n")...), '\n')
	}
	if !hasLocalhost {
		kept = append(kept, "127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n"...)
	}
	return append(kept, "127.0.1.1\t"+name+"\t"+hostsMark+"\n"...)
}
