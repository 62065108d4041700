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
	"fmt"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/cache"
)

const (
	savedFile    = "/var/lib/kiln/host.json"
	foundFile    = "/run/kiln/found.json"
	statusFile   = "/run/kiln/status.json"
	proposalFile = "/run/kiln/proposal.json"
)

// DefaultsFile has an appliance's own settings for its node. No other host has it.
const DefaultsFile = "/usr/lib/kiln/node.toml"

// A Host is a machine that obeys a config.
type Host struct {
	Machine
	// CheckNode judges a node's config.
	CheckNode func([]byte) error

	// settle is how long a trial lets requests from before the change drain.
	settle time.Duration
	// starting is held while a trial is started, so that there are never two.
	starting sync.Mutex
}

// This returns the machine that the program runs on.
func This(checkNode func([]byte) error) *Host {
	return &Host{Machine: Machine{linux{}, "/"}, CheckNode: checkNode, settle: 2 * time.Second}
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
func (m Machine) Status() (s Status, err error) {
	err = m.load(statusFile, &s)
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

// lock keeps a confirmation and a revert, which are in two processes, apart.
func (h *Host) lock(ctx context.Context) (unlock func(), err error) {
	return cache.Lock(ctx, h.path(statusFile))
}
