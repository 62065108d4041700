// Package appliance is the node's part in running an appliance that has no shell: it
// judges a new release's first boot, and carries out the operator's updates, reboots
// and changes of config without losing a sandbox.
package appliance

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/hostsetup"
	"github.com/kilnvm/kiln/internal/uptime"
	"github.com/kilnvm/kiln/node/internal/sandbox/shutdown"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Sandboxes is what the host needs of sandbox.Manager.
type Sandboxes interface {
	Hold(why *api.Error)
	Held() error
	PauseAll(ctx context.Context, progress shutdown.Progress) error
	ResumeMarked(ctx context.Context)
}

// Sentinel is what the host needs of sentinel.Keeper.
type Sentinel interface {
	Renew(ctx context.Context) error
	Waive(release string) error
	Verdict(release string) error
}

// An Appliance is safe for concurrent use, once its fields are set.
type Appliance struct {
	Setup     *hostsetup.Host
	Mirrors   hostsetup.Mirrors
	Checker   *hostsetup.Checker
	Slots     *bootslot.Slots
	Sandboxes Sandboxes
	Sentinel  Sentinel
	// Records lists every sandbox, and Platform is the node's.
	Records  func() ([]*state.Sandbox, error)
	Platform api.Platform
	// BeyondRelease1 names what that could not use.
	BeyondRelease1 func() ([]string, error)
	// EarlierKernels lists the other series whose memory the node resumes.
	EarlierKernels func() []string
	Log            *slog.Logger

	trial atomic.Pointer[api.Error] // set until the boot is good
	// changing is held while the hold on the sandboxes changes.
	changing  sync.Mutex
	rebooting bool
}

// Open finds out whether this boot is on trial.
func Open(setup *hostsetup.Host, slots *bootslot.Slots) (*Appliance, error) {
	a := &Appliance{Setup: setup, Mirrors: hostsetup.Mirrors{On: setup.Machine}, Checker: &hostsetup.Checker{On: setup.Machine}, Slots: slots}
	running, _, err := slots.Status()
	if err != nil && a.Mirrors.Status().System != nil {
		return a, nil // a mirrored host goes on without the disk that it booted from
	}
	if running.State == bootslot.Trial {
		a.trial.Store(api.Errorf(api.CodeHostBusy,
			"the release %s is on trial, and changes nothing until it has run a scratch sandbox; try again in a moment", running.Release.Version))
	}
	return a, err
}

// Trial returns why nothing may change yet, or nil. a may be nil.
func (a *Appliance) Trial() *api.Error {
	if a == nil {
		return nil
	}
	return a.trial.Load()
}

// Warnings say what the host's config leaves open or puts at risk. a may be nil.
func (a *Appliance) Warnings() []string {
	if a == nil {
		return nil
	}
	status, _ := a.Setup.Status()
	return status.Warnings()
}

// WithMirrors adds what only an appliance knows of its disks. a may be nil.
func (a *Appliance) WithMirrors(h api.Hardware) api.Hardware {
	if a == nil {
		return h
	}
	mirrors := a.Mirrors.Status()
	for i, data := range h.Arrays {
		h.Arrays[i].Problem = cmp.Or(data.Problem, mirrors.DataProblem)
	}
	if mirrors.System != nil {
		h.Arrays = append(h.Arrays, *mirrors.System)
	}
	return h
}

// EndTrial ends a trial, if there is one. If the sentinel has gone on and selfTest succeeds, the
// boot is good, and the sandboxes may go on. Otherwise the host reboots into the release that
// it came from, which finds its state as it left it.
func (a *Appliance) EndTrial(ctx context.Context, selfTest func(context.Context) error) (good bool) {
	if a.Trial() == nil {
		return true
	}
	running, _, err := a.Slots.Status()
	if err = cmp.Or(err, a.Sentinel.Verdict(running.Release.Version)); err == nil {
		err = selfTest(ctx)
	}
	if ctx.Err() != nil {
		return false // the node's next start judges again
	}
	a.changing.Lock()
	defer a.changing.Unlock()
	if a.rebooting {
		return false
	}
	if err == nil {
		err = a.Slots.MarkGood()
	}
	if err == nil {
		a.Log.Info("this boot is good: a scratch sandbox has run")
		// The next boot tries again, and until then the host does as it did.
		if err := a.Setup.Migrate(ctx); err != nil {
			a.Log.Error("cannot save the migrated config", "error", err)
		}
		a.trial.Store(nil)
		a.Sandboxes.Hold(nil)
		return true
	}
	a.Log.Error("this release has failed its trial", "error", err)
	a.trial.Store(api.Errorf(api.CodeHostBusy, "this release has failed its trial: %.500v", err))
	a.Sandboxes.Hold(a.Trial())
	// With nothing to return to, a reboot would only come back here.
	if _, other, err := a.Slots.Status(); err == nil && other.State == bootslot.Good {
		if err := a.reboot(ctx); err != nil {
			a.Log.Error("cannot reboot", "error", err)
		}
	}
	return false
}

// Describe reports on the host.
func (a *Appliance) Describe(ctx context.Context) (api.Host, error) {
	running, other, err := a.Slots.Status()
	if err != nil && a.Mirrors.Status().System != nil {
		running, other, err = bootslot.Slot{State: bootslot.Empty}, bootslot.Slot{State: bootslot.Empty}, nil // the warnings say why
	}
	status, statusErr := a.Setup.Status()
	bootID, bootErr := os.ReadFile("/proc/sys/kernel/random/boot_id")
	if err := errors.Join(err, statusErr, bootErr); err != nil {
		return api.Host{}, err
	}
	h := api.Host{
		Hostname: status.Hostname, Addresses: hostsetup.Addresses(), Config: status.Config, Encryption: status.Encryption, Running: view(running), Other: view(other),
		BootID: strings.TrimSpace(string(bootID)), BootedAt: time.Now().Add(-uptime.Now()).UTC().Round(time.Second),
	}
	if why := a.Sandboxes.Held(); why != nil {
		h.NotReady = why.Error()
	}
	// The rest is worth having even if systemd does not answer.
	if failed, err := a.Setup.Run(ctx, "systemctl", "list-units", "--failed", "--plain", "--no-legend", "--full"); err == nil {
		for line := range strings.Lines(failed) {
			unit, _, _ := strings.Cut(strings.TrimSpace(line), " ")
			h.FailedUnits = append(h.FailedUnits, unit)
		}
	}
	return h, nil
}

func view(s bootslot.Slot) api.Slot {
	return api.Slot{Name: s.Name, State: api.SlotState(s.State), Version: s.Release.Version, HostKernel: s.Release.HostKernel, Firecracker: s.Release.Firecracker, Sentinel: s.Release.Sentinel}
}

// Reboot pauses every sandbox and reboots. If one cannot be paused, and force is not
// set, they all go on. ctx must last as long as the node.
func (a *Appliance) Reboot(ctx context.Context, force bool) error {
	a.changing.Lock()
	defer a.changing.Unlock()
	if a.rebooting {
		return nil
	}
	a.Sandboxes.Hold(api.Errorf(api.CodeHostBusy, "the host is rebooting; try again when it is back, or on another node"))
	err := a.Sandboxes.PauseAll(ctx, nil)
	if err != nil && !force {
		err = api.Errorf(api.CodeHostRefused, "the host has not rebooted, because not every sandbox could be paused; "+
			"mend that, or force the reboot and lose their processes: %.2000v", err)
	} else {
		err = a.reboot(ctx)
	}
	if err != nil {
		a.Sandboxes.Hold(a.Trial())
		resuming, cancel := context.WithTimeout(ctx, 10*time.Minute)
		defer cancel()
		a.Sandboxes.ResumeMarked(resuming)
	}
	return err
}

func (a *Appliance) reboot(ctx context.Context) error {
	a.Log.Info("rebooting the host")
	// The reboot stops the node, which must not take systemctl with it.
	if _, err := a.Setup.Run(context.WithoutCancel(ctx), "systemctl", "--no-block", "reboot"); err != nil {
		return fmt.Errorf("reboot: %w", err)
	}
	a.rebooting = true
	return nil
}

const defaultConfirmWithin = 2 * time.Minute

// ApplyConfig starts the trial of a config.
func (a *Appliance) ApplyConfig(ctx context.Context, r api.ApplyConfigRequest) (api.HostConfig, error) {
	digest, err := a.Setup.Propose(ctx, r.Config, cmp.Or(time.Duration(r.ConfirmWithinSeconds)*time.Second, defaultConfirmWithin))
	if err == nil {
		a.Log.Info("trying a new config", "sha256", digest)
	}
	return api.HostConfig{SHA256: digest}, err
}
