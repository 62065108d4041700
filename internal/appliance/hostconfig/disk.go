package hostconfig

import (
	"errors"
	"fmt"

	"github.com/kilnvm/kiln/internal/appliance/hostdisk"
	"github.com/kilnvm/kiln/internal/appliance/recovery"
)

// Data says where the first boot makes the data partition.
type Data struct {
	// Disk is a rule that chooses a disk. Empty means the rest of the system disk.
	Disk string `toml:"disk"`
	// RAID joins Count of the disks that match, or else all of them.
	RAID  hostdisk.RAID `toml:"raid,omitempty"`
	Count int           `toml:"count,omitempty"`
	// Encrypt is empty or "tpm".
	Encrypt string `toml:"encrypt"`
}

// System is about the disk that the host boots from.
type System struct {
	// Mirror is a rule that chooses a second one.
	Mirror string `toml:"mirror,omitempty"`
}

// Install says where a network boot installs the host. With a Disk, it does so unasked.
type Install struct {
	Disk string `toml:"disk"`
	// Wipe allows a disk that holds data.
	Wipe bool `toml:"wipe"`
}

// Disks returns all that the config says of the host's disks.
func (c *Config) Disks() hostdisk.Data {
	return hostdisk.Data{
		Disk: c.Data.Disk, RAID: c.Data.RAID, Count: c.Data.Count, Mirror: c.System.Mirror,
		Encrypt: c.Data.Encrypt != "", Recoverable: len(c.RecoveryRecipients) > 0,
	}
}

// CheckInstall refuses a config with which a new host would make no data partition. One that
// has its partition already can do with it.
func (c *Config) CheckInstall() error {
	if c.Data.Encrypt != "" && len(c.RecoveryRecipients) == 0 {
		return hostdisk.ErrNoRecovery
	}
	return nil
}

func (c *Config) checkDisks() error {
	if c.Data.Encrypt != "" && c.Data.Encrypt != "tpm" {
		return fmt.Errorf(`data.encrypt is %q; write "tpm", or leave it out`, c.Data.Encrypt)
	}
	if err := recovery.Check(c.RecoveryRecipients); err != nil {
		return fmt.Errorf("recovery_recipients: %w", err)
	}
	for _, rule := range [][2]string{{"data.disk", c.Data.Disk}, {"install.disk", c.Install.Disk}, {"system.mirror", c.System.Mirror}} {
		if _, err := hostdisk.ParseRule(rule[1]); rule[1] != "" && err != nil {
			return fmt.Errorf("%s: %w", rule[0], err)
		}
	}
	return c.Data.checkRAID()
}

func (d Data) checkRAID() error {
	switch rule, _ := hostdisk.ParseRule(d.Disk); {
	case d.RAID == "" && d.Count != 0:
		return errors.New(`data.count needs data.raid, to say how the disks are joined: "mirror" or "stripe"`)
	case d.RAID == "":
	case d.RAID != hostdisk.Mirror && d.RAID != hostdisk.Stripe:
		return fmt.Errorf(`data.raid is %.80q; write "mirror" or "stripe"`, d.RAID)
	case d.Disk == "":
		return errors.New("data.raid needs data.disk, to say which disks it joins; to mirror the system disk and the data on it, set system.mirror")
	case d.Count < 0 || d.Count == 1:
		return errors.New("data.count is at least 2; leave it out to join all the disks that match")
	case d.Count == 0 && rule.Ranks():
		return errors.New("data.disk says largest or smallest, so data.count must say how many")
	}
	return nil
}
