package sysinit

import (
	"errors"
	"fmt"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/layer"
	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// populateRoot gives the new root what programs expect of a system. From here on a
// link in the image can lead only to somewhere else in the image.
func (s *System) populateRoot(p plan) error {
	// The image's own files come first, while no link can lead into a mount.
	warn(forceDir("/tmp", os.ModeSticky|0o777))
	warn(writeResolver("/etc"))
	warn(s.SetHostname(defaultHostname))
	warn(keepLoginPath("/etc"))
	_ = os.Symlink("/proc/mounts", "/etc/mtab") // unless the image has one
	stores := map[string]string{}
	for _, name := range []string{"docker", "containerd", "containers"} {
		target := "/var/lib/" + name
		err := errors.Join(forceDir("/var/lib", 0o755), forceRealDir(target, 0o711))
		if warn(err); err == nil {
			stores[name] = target
		}
	}

	if err := mountAll(kernelMounts); err != nil {
		return err
	}
	if err := mountAll([]mount{
		{"devpts", "/dev/pts", "devpts", unix.MS_NOSUID | unix.MS_NOEXEC, "gid=5,mode=620,ptmxmode=666"},
		{"shm", "/dev/shm", "tmpfs", noDevices, tmpfsOptions("1777", p.shm)},
	}); err != nil {
		return err
	}
	if err := forceRealDir("/run", 0o755); err != nil {
		return err
	}
	warn(cover("/run", func() error { return unix.Mount("tmpfs", "/run", "tmpfs", noDevices, tmpfsOptions("755", p.run)) }))
	warn(errors.Join(forceDir(protocol.AgentDir, 0o755), edit(protocol.AgentPath, func([]byte) []byte { return nil }), bind("/proc/self/exe", protocol.AgentPath)))
	warn(mountAll([]mount{{"mqueue", "/dev/mqueue", "mqueue", inert, ""}}))
	warn(forceDir("/run/lock", os.ModeSticky|0o777))
	for name, target := range map[string]string{"fd": "", "stdin": "/0", "stdout": "/1", "stderr": "/2"} {
		warn(os.Symlink("/proc/self/fd"+target, "/dev/"+name))
	}
	warn(os.Symlink("/proc/kcore", "/dev/core"))
	for _, device := range []string{"/dev/fuse", "/dev/net/tun"} {
		if err := os.Chmod(device, 0o666); !errors.Is(err, os.ErrNotExist) {
			warn(err)
		}
	}

	// An overlay cannot be the upper layer of another, as containers' would be.
	for name, target := range stores {
		warn(s.mountStore(name, target))
	}
	reserveSpace(s.disk)

	const bootID = "/proc/sys/kernel/random/boot_id"
	id, err := os.ReadFile(bootID)
	if err != nil {
		return err
	}
	return errors.Join(s.SetBootID(strings.TrimSpace(string(id))), bind(fmt.Sprintf("/proc/self/fd/%d", s.bootIDFile), bootID))
}

// cover mounts an empty file system at dir, and copies into it what the image has there. If
// that does not fit, dir stays as it was.
func cover(dir string, mount func() error) error {
	covered, err := os.Open(dir)
	if err != nil {
		return err
	}
	defer covered.Close()
	entries, _ := covered.ReadDir(1)
	if err := mount(); err != nil || len(entries) == 0 {
		return err
	}
	if err := layer.Copy(dir, fmt.Sprintf("/proc/self/fd/%d/", covered.Fd())); err != nil {
		return errors.Join(fmt.Errorf("%s stays on the image's overlay: %w", dir, err), unix.Unmount(dir, unix.MNT_DETACH))
	}
	return nil
}

// mountStore shows a folder of the private disk itself at target.
func (s *System) mountStore(name, target string) error {
	store := fmt.Sprintf("/proc/self/fd/%d/%s", s.disk, name)
	if _, err := os.Stat(store); err == nil {
		return bind(store, target)
	}
	// It gets its name only once it is whole.
	partial := store + ".partial"
	err := cover(target, func() error {
		return errors.Join(os.RemoveAll(partial), os.Mkdir(partial, 0o711), bind(partial, target))
	})
	if err != nil {
		return errors.Join(err, os.RemoveAll(partial))
	}
	return os.Rename(partial, store)
}

// tmpfsOptions bounds inodes too, which take about 1 KiB each.
func tmpfsOptions(mode string, size int64) string {
	return fmt.Sprintf("mode=%s,size=%d,nr_inodes=%d", mode, size, max(size>>13, 1024))
}

func bind(source, target string) error {
	if err := unix.Mount(source, target, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("bind %s: %w", target, err)
	}
	return nil
}
