package hostconfig

import (
	"fmt"

	"github.com/kilnvm/kiln/internal/appliance/hostdisk"
)

// Data says where the first boot makes the data partition.
type Data struct {
	// Disk is a rule that chooses a disk. Empty means the rest of the boot disk.
	Disk string `toml:"disk"`
	// Encrypt is empty or "tpm".
	Encrypt string `toml:"encrypt"`
}

// Install says where a network boot installs the host. With a Disk, it does so unasked.
type Install struct {
	Disk string `toml:"disk"`
	// Wipe allows a disk that holds data.
	Wipe bool `toml:"wipe"`
}

func (c *Config) checkDisks() error {
	if c.Data.Encrypt != "" && c.Data.Encrypt != "tpm" {
		return fmt.Errorf(`data.encrypt is %q; write "tpm", or leave it out`, c.Data.Encrypt)
	}
	for _, rule := range [][2]string{{"data.disk", c.Data.Disk}, {"install.disk", c.Install.Disk}} {
		if _, err := hostdisk.ParseRule(rule[1]); rule[1] != "" && err != nil {
			return fmt.Errorf("%s: %w", rule[0], err)
		}
	}
	return nil
}
