// Package hostconfig is the appliance's config: one TOML file that can serve a whole
// rack. It parses and checks the file, and renders the files by which systemd and
// the node obey it. docs/host-config.md describes the keys.
package hostconfig

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"slices"

	"github.com/pelletier/go-toml/v2"

	"github.com/kilnvm/kiln/internal/textfile"
	"github.com/kilnvm/kiln/internal/tomlfile"
)

// Format is the newest value of the key version that this build reads.
const Format = 1

// MaxSize bounds a config, in bytes.
const MaxSize = 1 << 20

const (
	// BootFile holds the config that the host found at boot, if it found a valid one.
	BootFile = "/run/kiln/host.toml"
	// ESPFile is where a host looks for its config on the EFI system partition.
	ESPFile = "kiln/host.toml"
)

// Config is the settings of one machine.
type Config struct {
	// Hostname may hold {serial} and {mac}. Empty means the name that DHCP gives.
	Hostname          string   `toml:"hostname"`
	OperatorKeySHA256 string   `toml:"operator_key_sha256"`
	SSHKeys           []string `toml:"ssh_keys"`
	TimeServers       []string `toml:"time_servers"`
	// RecoveryRecipients are the public keys to which an encrypted disk's recovery key is sealed.
	RecoveryRecipients []string `toml:"recovery_recipients,omitempty"`

	Networks
	TLS     TLS     `toml:"tls"`
	Data    Data    `toml:"data"`
	System  System  `toml:"system,omitempty"`
	Install Install `toml:"install"`
	// Files appear in FilesDir, for the node's keys that name a file.
	Files map[string]string `toml:"files"`
	// Node is passed on to the node, whatever keys it has.
	Node map[string]any `toml:"node"`
}

// TLS holds PEM text. The zero value asks for a certificate of the host's own making.
type TLS struct {
	Certificate string `toml:"certificate"`
	Key         string `toml:"key"`
	// PlainHTTP counts only without a certificate.
	PlainHTTP bool `toml:"plain_http,omitempty"`
}

// A Rack is a checked file.
type Rack struct {
	common   *Config
	machines map[string]*Config // by serial number or MAC address, as canonical gives it
}

// Booted returns this machine's settings from BootFile. Parse may yet refuse that file
// with ErrNoSecret.
func Booted() (*Config, error) {
	text, err := os.ReadFile(BootFile)
	if err != nil {
		return nil, err
	}
	rack, err := parse(BootFile, text, (*Config).check)
	if err != nil {
		return nil, err
	}
	return rack.For(Identify("/")), nil
}

// Parse checks a file for every machine that it could serve. Errors begin with name.
// checkNode, unless nil, judges the node's config that each machine would get.
func Parse(name string, text []byte, checkNode func([]byte) error) (*Rack, error) {
	return parse(name, text, func(c *Config) error {
		if err := c.check(); err != nil {
			return err
		}
		return cmp.Or(c.checkNodeFile(checkNode), c.checkStore())
	})
}

func parse(name string, text []byte, check func(*Config) error) (*Rack, error) {
	if len(text) > MaxSize {
		return nil, fmt.Errorf("%s is larger than 1 MiB, so it is no host config", name)
	}
	text = textfile.Decode(text)
	if err := checkShape(name, text); err != nil {
		return nil, err
	}
	var common map[string]any
	if err := toml.Unmarshal(text, &common); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	machines, _ := common["machines"].(map[string]any)
	delete(common, "machines")

	rack := &Rack{machines: map[string]*Config{}}
	var err error
	if rack.common, err = decode(common, check); err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	taken := map[string]string{}
	for _, id := range slices.Sorted(maps.Keys(machines)) {
		own, _ := machines[id].(map[string]any)
		config, err := decode(merge(common, own), check)
		if err != nil {
			return nil, fmt.Errorf("%s: machines.%q: %w", name, id, err)
		}
		for _, value := range append(config.uniqueValues(), "the serial number or MAC address "+canonical(id)) {
			if other, ok := taken[value]; ok {
				return nil, fmt.Errorf("%s: the machines %q and %q both have %s", name, other, id, value)
			}
			taken[value] = id
		}
		rack.machines[canonical(id)] = config
	}
	return rack, nil
}

// checkShape reads the file as it was written, so that faults have line numbers.
func checkShape(name string, text []byte) error {
	var file struct {
		Version int `toml:"version"`
		Config
		Machines map[string]Config `toml:"machines"`
	}
	err := tomlfile.Decode(name, text, &file, "The node's own go under [node]")
	if file.Version > Format {
		return fmt.Errorf("%s has version %d, and this Kiln reads up to %d; update the host", name, file.Version, Format)
	}
	return err
}

func decode(table map[string]any, check func(*Config) error) (*Config, error) {
	text, err := toml.Marshal(table)
	if err != nil {
		return nil, err
	}
	config := &Config{}
	if err := toml.Unmarshal(text, config); err != nil {
		return nil, err
	}
	return config, check(config)
}

func (c *Config) checkNodeFile(checkNode func([]byte) error) error {
	if checkNode == nil {
		return nil
	}
	text, err := c.nodeFile(nil)
	if err == nil {
		err = checkNode(text)
	}
	if err != nil {
		return fmt.Errorf("[node]: %w", err)
	}
	return nil
}

// merge lays one table over another. Tables are merged, and all else is replaced.
func merge(under, over map[string]any) map[string]any {
	merged := map[string]any{}
	maps.Copy(merged, under)
	for key, value := range over {
		if table, ok := value.(map[string]any); ok {
			below, _ := under[key].(map[string]any)
			value = merge(below, table)
		}
		merged[key] = value
	}
	return merged
}

// Machines counts the machines that have settings of their own.
func (r *Rack) Machines() int { return len(r.machines) }

// CheckInstall is Config.CheckInstall for every machine.
func (r *Rack) CheckInstall() error {
	err := r.common.CheckInstall()
	for _, config := range r.machines {
		err = cmp.Or(err, config.CheckInstall())
	}
	return err
}

// For returns a machine's settings. Its serial number counts before its MAC addresses.
func (r *Rack) For(m Machine) *Config {
	for _, id := range append([]string{m.Serial}, m.MACs...) {
		if config := r.machines[canonical(id)]; config != nil && id != "" {
			return config
		}
	}
	return r.common
}
