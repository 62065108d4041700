// Package hostsetup makes an appliance obey its config. At boot it finds the config
// and applies it. Later it tries a new one, which it takes back unless the operator
// can still reach the host to confirm it.
//
// All that it sets up is in /run, so a reboot also ends a trial. What lasts, on the
// data partition, is the confirmed config and the key of the host's own certificate.
package hostsetup

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/durable"
)

const (
	savedFile    = "/var/lib/kiln/host.json"
	foundFile    = "/run/kiln/found.json"
	statusFile   = "/run/kiln/status.json"
	proposalFile = "/run/kiln/proposal.json"
)

// DefaultsFile has an appliance's own settings for its node. No other host has it.
const DefaultsFile = "/usr/lib/kiln/node.toml"

// A Host is the machine to set up.
type Host struct {
	System
	// Root is where the host's files are: "/", but for tests.
	Root string
	// CheckNode judges a node's config.
	CheckNode func([]byte) error

	// settle is how long a trial lets requests from before the change drain.
	settle time.Duration
	// starting is held while a trial or a check is started, so that there are never two.
	starting sync.Mutex
}

// System is all that is done to a host besides writing its files.
type System interface {
	// Run runs one of systemd's programs.
	Run(ctx context.Context, argv ...string) (output string, err error)
	SetHostname(name string) error
	// RemoveLink deletes a network link if it exists.
	RemoveLink(name string) error
}

// This returns the machine that the program runs on.
func This(checkNode func([]byte) error) *Host {
	return &Host{System: linux{}, Root: "/", CheckNode: checkNode, settle: 2 * time.Second}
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

func (h *Host) systemctl(ctx context.Context, args ...string) error {
	_, err := h.Run(ctx, append([]string{"systemctl"}, args...)...)
	return err
}

// Status is how the host is set up now.
type Status struct {
	Config   api.HostConfig `json:"config"`
	Hostname string         `json:"hostname"`
	// URL reaches the node from the host itself. It is empty with no valid config.
	URL string `json:"url,omitempty"`
	// Encryption is nil if the data partition has none.
	Encryption *api.HostEncryption `json:"encryption,omitempty"`
	// LockedPort is where the host waits for `kiln host unlock`, if it does.
	LockedPort uint16 `json:"locked_port,omitempty"`
}

// Warnings say what the host leaves open or could lose, and how to mend that.
func (s Status) Warnings() []string {
	if s.Encryption == nil || s.Encryption.RecoveryRecipients != nil {
		return s.Config.Warnings
	}
	return append(s.Config.Warnings, "the encrypted data disk has no recovery key, so a new board or a change of the firmware's keys can lose it; "+
		"add the line from `kiln host new-recovery-key` to the config, and run `kiln host apply-config FILE`")
}

// Status reads what the last change left. Before the first it is empty.
func (h *Host) Status() (s Status, err error) {
	err = h.load(statusFile, &s)
	return s, err
}

func digest(text string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(text))) }

func (h *Host) parse(name, text string) (*hostconfig.Config, error) {
	rack, err := hostconfig.Parse(name, []byte(text), h.CheckNode)
	if err != nil {
		return nil, err
	}
	return rack.For(hostconfig.Identify(h.Root)), nil
}

func (h *Host) path(name string) string { return filepath.Join(h.Root, name) }

// read returns nothing for a file that cannot be read.
func (h *Host) read(name string) string {
	content, _ := os.ReadFile(h.path(name))
	return string(content)
}

func (h *Host) write(name, content string) error {
	// networkd and timesyncd read their files as users of their own.
	mode := os.FileMode(0o600)
	if strings.HasPrefix(name, "/run/systemd/") {
		mode = 0o644
	}
	if err := os.MkdirAll(filepath.Dir(h.path(name)), 0o755); err != nil {
		return err
	}
	return durable.WriteFile(h.path(name), []byte(content), mode)
}

// load leaves value as it is if there is no such file.
func (h *Host) load(name string, value any) error {
	content, err := os.ReadFile(h.path(name))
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

func (h *Host) store(name string, value any) error {
	content, err := json.Marshal(value)
	if err != nil {
		return err
	}
	return h.write(name, string(content))
}

// lock keeps a confirmation and a revert, which are in two processes, apart.
func (h *Host) lock(ctx context.Context) (unlock func(), err error) {
	return cache.Lock(ctx, h.path(statusFile))
}
