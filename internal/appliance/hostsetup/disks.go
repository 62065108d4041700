package hostsetup

import (
	"context"
	"fmt"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/appliance/hostdisk"
	"github.com/kilnvm/kiln/internal/retry"
)

const (
	mirrorsUnit       = "kiln-host-mirrors.service"
	mirrorsStatusFile = "/run/kiln/mirrors-status.json"
	// twinRuleFile has the rule for the second system disk. A host that boots from that one
	// must look for its data on the first, even if the rule is only in its saved config.
	twinRuleFile = "/efi/kiln/mirror"
	mendEvery    = 30 * time.Second
)

// Mirrors is what KeepMirrors last found.
type Mirrors struct {
	// System is nil without a second system disk.
	System *api.Array `json:"system,omitempty"`
	// DataProblem says why the data array cannot be rebuilt.
	DataProblem string `json:"data_problem,omitempty"`
}

// Mirrors returns the zero value on a host that has none.
func (h *Host) Mirrors() (m Mirrors) {
	if h.read(hostconfig.MirrorsFile) != "" {
		_ = h.load(mirrorsStatusFile, &m)
	}
	return m
}

// KeepMirrors copies the system to its twin and rebuilds the data array, whenever they need it,
// until ctx ends.
func (h *Host) KeepMirrors(ctx context.Context, progress func(line string)) error {
	var want hostdisk.Data
	if err := h.load(hostconfig.MirrorsFile, &want); err != nil {
		return err
	}
	slots, err := bootslot.Open()
	if err != nil {
		return err
	}
	if want.Mirror != "" {
		if _, err := h.sync(map[string]string{twinRuleFile: want.Mirror}, twinRuleFile); err != nil {
			return err
		}
	}
	system := hostdisk.SystemMirror{Rule: want.Mirror, Slots: slots, Progress: progress}
	for {
		var m Mirrors
		if want.Mirror != "" {
			m.System = new(system.Mend(ctx))
		}
		if err := want.MendArray(ctx, progress); err != nil {
			m.DataProblem = err.Error()
		}
		if ctx.Err() != nil {
			return nil
		}
		if err := h.store(mirrorsStatusFile, m); err != nil {
			return err
		}
		if retry.Sleep(ctx, mendEvery) != nil {
			return nil
		}
	}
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
