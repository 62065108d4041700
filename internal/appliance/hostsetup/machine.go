package hostsetup

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path"
	"path/filepath"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/durable"
)

// A Machine is a host's files and its systemd.
type Machine struct {
	System
	// Root is where the files are: "/", but for tests.
	Root string
}

// System is all that is done to a host besides writing its files.
type System interface {
	// Run runs one of systemd's programs.
	Run(ctx context.Context, argv ...string) (output string, err error)
	SetHostname(name string) error
	// RemoveLink deletes a network link if it exists.
	RemoveLink(name string) error
}

type linux struct{}

func (linux) Run(ctx context.Context, argv ...string) (string, error) {
	output, err := exec.CommandContext(ctx, argv[0], argv[1:]...).CombinedOutput()
	if err != nil {
		err = fmt.Errorf("%s: %w: %s", strings.Join(argv, " "), err, strings.TrimSpace(string(output)))
	}
	return string(output), err
}

func (linux) SetHostname(name string) error { return unix.Sethostname([]byte(name)) }

func (linux) RemoveLink(name string) error {
	link, err := netlink.LinkByName(name)
	if _, absent := errors.AsType[netlink.LinkNotFoundError](err); absent {
		return nil
	}
	if err != nil {
		return err
	}
	return netlink.LinkDel(link)
}

func (m Machine) systemctl(ctx context.Context, args ...string) error {
	_, err := m.Run(ctx, append([]string{"systemctl"}, args...)...)
	return err
}

func (m Machine) path(name string) string { return filepath.Join(m.Root, name) }

// read returns nothing for a file that cannot be read.
func (m Machine) read(name string) string {
	content, _ := os.ReadFile(m.path(name))
	return string(content)
}

func (m Machine) write(name, content string) error {
	// networkd and timesyncd read their files as users of their own.
	mode := os.FileMode(0o600)
	if strings.HasPrefix(name, "/run/systemd/") {
		mode = 0o644
	}
	if err := os.MkdirAll(filepath.Dir(m.path(name)), 0o755); err != nil {
		return err
	}
	return durable.WriteFile(m.path(name), []byte(content), mode)
}

// load leaves value as it is if there is no such file.
func (m Machine) load(name string, value any) error {
	content, err := os.ReadFile(m.path(name))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err == nil {
		err = json.Unmarshal(content, value)
	}
	if err != nil {
		return fmt.Errorf("read %s: %w", name, err)
	}
	return nil
}

func (m Machine) store(name string, value any) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return m.write(name, string(content))
}

// sync makes the host's files that match the patterns be those of files that do.
func (m Machine) sync(files map[string]string, patterns ...string) (changed bool, err error) {
	for _, pattern := range patterns {
		present := map[string]bool{}
		existing, _ := filepath.Glob(m.path(pattern))
		for _, file := range existing {
			name := path.Join(path.Dir(pattern), filepath.Base(file))
			present[name] = true
			if _, wanted := files[name]; !wanted {
				changed, err = true, errors.Join(err, os.Remove(file))
			}
		}
		for name, content := range files {
			if ours, _ := path.Match(pattern, name); ours && (!present[name] || m.read(name) != content) {
				changed, err = true, errors.Join(err, m.write(name, content))
			}
		}
	}
	return changed, err
}

// awaitAddress returns when the uplink has an address, or has had its time to get one.
func (m Machine) awaitAddress(ctx context.Context) {
	_, _ = m.Run(ctx, "/usr/lib/systemd/systemd-networkd-wait-online", "--any", "--quiet", "--timeout=30")
}

// awaitDevices returns when the ports and disks have their drivers and names, or have had their time.
func (m Machine) awaitDevices(ctx context.Context) { _, _ = m.Run(ctx, "udevadm", "settle") }

// nodeError returns the last words of a node that has failed in this boot, if any has.
func (m Machine) nodeError(ctx context.Context) string {
	// The node logs through the journal's socket, and prints only why it gives up.
	output, err := m.Run(ctx, "journalctl", "--quiet", "--boot", "--lines=1", "--output=cat", "_SYSTEMD_UNIT=kiln.service", "_TRANSPORT=stdout")
	if err != nil {
		return ""
	}
	return strings.TrimPrefix(strings.TrimSpace(output), "kiln: ")
}
