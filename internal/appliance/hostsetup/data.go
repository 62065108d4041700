package hostsetup

import (
	"cmp"
	"context"
	"errors"
	"fmt"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/appliance/hostdisk"
)

// OpenData opens the data partition. If only its recovery key can, it waits for `kiln host unlock`.
func (h *Host) OpenData(ctx context.Context, progress func(line string)) error {
	want, config := hostdisk.Data{Unknown: true}, &hostconfig.Config{}
	if booted, err := hostconfig.Booted(); err == nil {
		want, config = booted.Disks(), booted
	}
	want.Mirror = cmp.Or(want.Mirror, h.read(twinRuleFile))
	err := hostdisk.OpenData(ctx, want, progress)
	if !errors.Is(err, hostdisk.ErrLocked) {
		return err
	}
	progress(err.Error())
	// The node's socket has the port, and to stop it calls off the node's start.
	if err := h.systemctl(ctx, "stop", "kiln.socket"); err != nil {
		return err
	}
	volume, _ := hostdisk.EncryptedVolume(h.Root)
	if err := h.awaitUnlock(ctx, config, volume); err != nil {
		return err
	}
	return errors.Join(h.store(statusFile, Status{}), h.systemctl(ctx, "--no-block", "start", "kiln.socket", "kiln.service"))
}

// sealData returns nil if the data partition is not encrypted.
func (h *Host) sealData(ctx context.Context, config *hostconfig.Config) (*api.HostEncryption, error) {
	volume, encrypted := hostdisk.EncryptedVolume(h.Root)
	if !encrypted {
		return nil, nil
	}
	state, err := volume.Seal(ctx, config.RecoveryRecipients)
	if err != nil {
		err = fmt.Errorf("seal the data disk: %w", err)
	}
	return &state, err
}
