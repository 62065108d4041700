package hostsetup

import (
	"context"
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

// Mirrors are a machine's second system disk and its data array.
type Mirrors struct{ On Machine }

// MirrorStatus is what Keep last found.
type MirrorStatus struct {
	// System is nil without a second system disk.
	System *api.Array `json:"system,omitempty"`
	// DataProblem says why the data array cannot be rebuilt.
	DataProblem string `json:"data_problem,omitempty"`
}

// Status returns the zero value on a host that has none.
func (m Mirrors) Status() (s MirrorStatus) {
	if m.On.read(hostconfig.MirrorsFile) != "" {
		_ = m.On.load(mirrorsStatusFile, &s)
	}
	return s
}

// Keep copies the system to its twin and rebuilds the data array, whenever they need it,
// until ctx ends.
func (m Mirrors) Keep(ctx context.Context, progress func(line string)) error {
	var want hostdisk.Data
	if err := m.On.load(hostconfig.MirrorsFile, &want); err != nil {
		return err
	}
	slots, err := bootslot.Open()
	if err != nil {
		return err
	}
	if want.Mirror != "" {
		if _, err := m.On.sync(map[string]string{twinRuleFile: want.Mirror}, twinRuleFile); err != nil {
			return err
		}
	}
	system := hostdisk.SystemMirror{Rule: want.Mirror, Slots: slots, Progress: progress}
	for {
		var found MirrorStatus
		if want.Mirror != "" {
			found.System = new(system.Mend(ctx))
		}
		if err := want.MendArray(ctx, progress); err != nil {
			found.DataProblem = err.Error()
		}
		if ctx.Err() != nil {
			return nil
		}
		if err := m.On.store(mirrorsStatusFile, found); err != nil {
			return err
		}
		if retry.Sleep(ctx, mendEvery) != nil {
			return nil
		}
	}
}
