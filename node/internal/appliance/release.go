package appliance

import (
	"context"
	"fmt"
	"io"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Update writes a bundle into the other slot, for the next boot.
func (a *Appliance) Update(ctx context.Context, bundle io.Reader, force bool) (change api.HostChange, err error) {
	_, err = a.Slots.Stage(ctx, bundle, func(next bootslot.Release) (err error) {
		change.Warnings, err = a.prepareFor(ctx, next, force)
		return err
	}, func(line string) { a.Log.Info(line) })
	if err != nil {
		return change, err
	}
	return a.describeChange(change)
}

// Rollback has the next boot return to the other slot. If that holds an update which
// has not been booted, it withdraws the update instead.
func (a *Appliance) Rollback(ctx context.Context, force bool) (change api.HostChange, err error) {
	_, other, err := a.Slots.Status()
	if err == nil && other.State == bootslot.Good {
		change.Warnings, err = a.prepareFor(ctx, other.Release, force)
	}
	if err == nil {
		err = a.Slots.Rollback()
	}
	if err != nil {
		return change, err
	}
	return a.describeChange(change)
}

func (a *Appliance) describeChange(change api.HostChange) (api.HostChange, error) {
	next, other, err := a.Slots.Status()
	if other.State == bootslot.Next {
		next = other
	}
	change.Next = view(next)
	a.Log.Info("the next boot is prepared", "slot", next.Name, "version", next.Release.Version)
	return change, err
}

// prepareFor decides whether the host may go to a release, and leaves a sentinel for its trial.
func (a *Appliance) prepareFor(ctx context.Context, next bootslot.Release, force bool) (warnings []string, err error) {
	if next.StateFormat < state.Format {
		return nil, api.Errorf(api.CodeHostRefused, "the release %s reads the node's state up to format %d, and this host's has format %d, "+
			"so it would find no sandbox or tenant; update to a later release instead", next.Version, next.StateFormat, state.Format)
	}
	if !next.Sentinel { // which only release 1 lacks
		unusable, err := a.BeyondRelease1()
		if err != nil {
			return nil, err
		}
		if unusable != nil {
			warnings = append(warnings, fmt.Sprintf("the release %s knows no volumes and no resizing, and would not open, or might lose, %s", next.Version, abridge(unusable)))
			if !force {
				return nil, api.Errorf(api.CodeHostRefused, "%s; delete or move them, or go on with --force", warnings[0])
			}
		}
	}
	// A host that can make no sentinel may need the update all the more.
	noSentinel := a.Sentinel.Renew(ctx)
	if noSentinel != nil {
		warnings = append(warnings, fmt.Sprintf("the trial may restore no snapshot from before it, since none could be made: %.500v", noSentinel))
	}
	stranded, err := a.strandedBy(next, noSentinel == nil)
	if err != nil {
		return nil, err
	}
	if stranded != nil {
		warning := fmt.Sprintf("the release %s has the host kernel %s, under which memory from %s is not known to resume; "+
			"these sandboxes and their checkpoints would keep only their disks: %s", next.Version, next.HostKernel, a.Platform.HostKernel, abridge(stranded))
		if !force {
			return nil, api.Errorf(api.CodePlatformMismatch, "%s; delete or move them, or go on with --force", warning)
		}
		warnings = append(warnings, warning)
	}
	if !force {
		next.Version = ""
	}
	return warnings, a.Sentinel.Waive(next.Version)
}

// strandedBy lists the sandboxes with memory that the host resumes now, and that a release might
// not and yet pass its trial. A new snapshot format strands none: the node keeps its Firecracker.
func (a *Appliance) strandedBy(next bootslot.Release, hasSentinel bool) (stranded []string, err error) {
	records, err := a.Records()
	earlier := a.EarlierKernels()
	for _, record := range records {
		if slices.ContainsFunc(memoryPlatforms(record), func(p api.Platform) bool {
			own, tried := p.HostKernel == a.Platform.HostKernel, slices.Contains(earlier, p.HostKernel)
			return (own || tried) && !next.Restores(bootslot.Release{HostKernel: p.HostKernel, Sentinel: tried || hasSentinel})
		}) {
			stranded = append(stranded, record.ID)
		}
	}
	return stranded, err
}

// memoryPlatforms lists the platforms of the memory that a sandbox has, live or saved.
func memoryPlatforms(record *state.Sandbox) (platforms []api.Platform) {
	if record.State == api.StateRunning {
		platforms = append(platforms, record.Platform)
	}
	for _, snapshot := range record.Snapshots() {
		if !snapshot.DiskOnly && record.State != state.Deleted {
			platforms = append(platforms, snapshot.Platform)
		}
	}
	return platforms
}

func abridge(ids []string) string {
	const most = 10
	if len(ids) > most {
		return fmt.Sprintf("%s and %d more", strings.Join(ids[:most], ", "), len(ids)-most)
	}
	return strings.Join(ids, ", ")
}
