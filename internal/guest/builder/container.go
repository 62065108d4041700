package builder

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// A container is what surrounds a step's command.
type container struct {
	device   uint64   // the overlay's
	stubs    []string // the mount points that the image lacked
	readOnly []string
	files    int
}

// enter gives the calling thread the step's mounts, network and root.
func (c *container) enter(step *protocol.Step) error {
	var root unix.Stat_t
	err := errors.Join(unix.Unshare(unix.CLONE_NEWNS), unix.Stat(rootDir, &root), os.MkdirAll(filesDir, 0o700))
	if c.device = root.Dev; err == nil {
		err = unix.Mount("tmpfs", filesDir, "tmpfs", 0, "mode=700")
	}
	if err == nil {
		err = c.mountSystem()
	}
	if err == nil && step.Offline {
		err = leaveNetwork()
	}
	if err != nil {
		return fmt.Errorf("prepare the step: %w", err)
	}
	for _, m := range step.Mounts {
		if err := c.mountAsked(m); err != nil {
			return fmt.Errorf("mount %s: %w", m.Target, err)
		}
	}
	// Until now, one mount's point could be made within another.
	for _, point := range c.readOnly {
		if err := unix.Mount("", point, "", unix.MS_REMOUNT|unix.MS_BIND|unix.MS_RDONLY, ""); err != nil {
			return fmt.Errorf("make %s read-only: %w", strings.TrimPrefix(point, rootDir), err)
		}
	}
	return errors.Join(unix.Chdir(rootDir), unix.Mount(".", "/", "", unix.MS_MOVE, ""), unix.Chroot("."), unix.Chdir("/"))
}

func (c *container) mountSystem() error {
	for _, m := range []struct{ target, kind, options string }{
		{"/proc", "proc", ""}, {"/sys", "sysfs", ""}, {"/dev", "tmpfs", "mode=755,size=64m"},
		{"/dev/shm", "tmpfs", "mode=1777"}, {"/dev/pts", "devpts", "gid=5,mode=620,ptmxmode=666"},
	} {
		point, err := c.point(m.target, true)
		if err == nil {
			err = unix.Mount(m.kind, point, m.kind, unix.MS_NOSUID, m.options)
		}
		if err != nil {
			return fmt.Errorf("mount %s: %w", m.target, err)
		}
	}
	var errs []error
	for _, name := range []string{"null", "zero", "full", "random", "urandom", "tty"} {
		errs = append(errs, c.bind("/dev/"+name, "/dev/"+name, false))
	}
	dev, err := c.point("/dev", true)
	for name, target := range map[string]string{
		"fd": "/proc/self/fd", "stdin": "/proc/self/fd/0", "stdout": "/proc/self/fd/1", "stderr": "/proc/self/fd/2", "ptmx": "pts/ptmx",
	} {
		errs = append(errs, os.Symlink(target, dev+"/"+name))
	}
	for _, name := range []string{"/etc/hostname", "/etc/hosts", "/etc/resolv.conf"} {
		content, err := os.ReadFile(name)
		errs = append(errs, err, c.mountAsked(protocol.StepMount{Target: name, File: &protocol.StepFile{Content: content, Mode: 0o644}}))
	}
	return errors.Join(append(errs, err)...)
}

func (c *container) mountAsked(m protocol.StepMount) error {
	if m.Folder != "" {
		return c.bind(folder(m.Folder)+"/"+protocol.MountContent, m.Target, m.ReadOnly)
	}
	c.files++
	source := filesDir + "/" + strconv.Itoa(c.files)
	var err error
	if f := m.File; f != nil {
		err = errors.Join(os.WriteFile(source, f.Content, 0o600), unix.Chown(source, int(f.UID), int(f.GID)), unix.Chmod(source, f.Mode))
	} else {
		size := "50%"
		if m.Size > 0 {
			size = strconv.FormatInt(m.Size, 10)
		}
		err = errors.Join(os.Mkdir(source, 0o700), unix.Mount("tmpfs", source, "tmpfs", unix.MS_NOSUID, "size="+size))
	}
	if err != nil {
		return err
	}
	return c.bind(source, m.Target, m.ReadOnly)
}

func (c *container) bind(source, target string, readOnly bool) error {
	info, err := os.Stat(source)
	if err != nil {
		return err
	}
	point, err := c.point(target, info.IsDir())
	if err != nil {
		return err
	}
	if readOnly {
		c.readOnly = append(c.readOnly, point)
	}
	return unix.Mount(source, point, "", unix.MS_BIND, "")
}

// point follows target's links within the root, makes what is missing, and returns
// where to mount.
func (c *container) point(target string, isDir bool) (string, error) {
	const maxLinks = 40
	reached, rest := "/", strings.Split(target, "/")
	for links := 0; len(rest) > 0; {
		next := path.Join(reached, rest[0])
		rest = rest[1:]
		link, err := os.Readlink(rootDir + next)
		switch {
		case err == nil:
			if links++; links > maxLinks {
				return "", unix.ELOOP
			}
			if rest = append(strings.Split(link, "/"), rest...); path.IsAbs(link) {
				reached = "/"
			}
			continue
		case errors.Is(err, os.ErrNotExist):
			if err := c.makeStub(rootDir+next, isDir || len(rest) > 0); err != nil {
				return "", err
			}
		}
		reached = next
	}
	return rootDir + reached, nil
}

func (c *container) makeStub(file string, isDir bool) error {
	var parent unix.Stat_t
	if unix.Stat(path.Dir(file), &parent) == nil && parent.Dev == c.device {
		c.stubs = append(c.stubs, file)
	}
	if isDir {
		return unix.Mkdir(file, 0o755)
	}
	return unix.Mknod(file, unix.S_IFREG|0o644, 0)
}

// removeStubs spares the folders that the step has put something in.
func (c *container) removeStubs() {
	for _, stub := range slices.Backward(c.stubs) {
		if info, err := os.Lstat(stub); err == nil && (info.IsDir() || info.Size() == 0) {
			_ = os.Remove(stub)
		}
	}
}

// leaveNetwork leaves the calling thread with loopback alone.
func leaveNetwork() error {
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return err
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	request, err := unix.NewIfreq("lo")
	if err != nil {
		return err
	}
	request.SetUint16(unix.IFF_UP)
	return unix.IoctlIfreq(fd, unix.SIOCSIFFLAGS, request)
}
