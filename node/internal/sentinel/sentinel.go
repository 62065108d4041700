// Package sentinel finds out whether a host still restores the memory that it has saved.
//
// A sentinel is the snapshot of a guest with an empty image. A node keeps one for each series of
// host kernel that it has run under, and restores them all at its start. So a new kernel, microcode
// or Firecracker is tried on a snapshot from before it, and on nobody's sandbox.
package sentinel

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync/atomic"
	"time"

	"golang.org/x/mod/semver"

	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/node/internal/keylock"
)

const (
	// earlierSeries is how many sentinels are kept beside that of the running kernel.
	earlierSeries = 3
	// failedFile, in a sentinel's folder, says that the host has been found good without it.
	failedFile = "failed"
	// waivedFile names a release that is to be found good even if a sentinel fails.
	waivedFile = "waived"
)

// A Keeper is safe for concurrent use, once Try has returned.
type Keeper struct {
	// Dir has a snapshot's folder for each series, and WorkDir is for scratch on the same file system.
	Dir, WorkDir string
	Host         *microvm.Host
	// WriteBootFiles gives a folder a kernel, an initramfs and a private disk.
	WriteBootFiles func(ctx context.Context, dir string, diskBytes int64) error
	Timeout        time.Duration

	failures []failure
	renewing keylock.Mutex
	current  atomic.Bool // there is a sound sentinel of the host's platform
}

type failure struct {
	series string
	err    error
	known  bool // it had failed before
}

// series lists the sentinels, the newest first.
func (k *Keeper) series() (all []string) {
	entries, _ := os.ReadDir(k.Dir)
	for _, entry := range entries {
		if entry.IsDir() {
			all = append(all, entry.Name())
		}
	}
	slices.SortFunc(all, func(a, b string) int { return semver.Compare("v"+b, "v"+a) })
	return all
}

// Try restores the sentinels, and has the host accept each earlier series whose sentinel goes on.
// Memory from a later series is not tried, since nothing is known to make that work.
func (k *Keeper) Try(ctx context.Context) {
	own := k.Host.Driver.Platform()
	var accepted []string
	for _, series := range k.series() {
		if hostinfo.OlderSeries(own.HostKernel, series) {
			continue
		}
		dir := filepath.Join(k.Dir, series)
		s, err := snapshot.Open(dir)
		isCurrent := err == nil && s.Platform == own
		if err == nil {
			s.Platform.HostKernel = own.HostKernel
			err = k.restore(ctx, s)
		}
		if err != nil {
			_, unmarked := os.Stat(filepath.Join(dir, failedFile))
			k.failures = append(k.failures, failure{series, err, unmarked == nil})
			continue
		}
		if series != own.HostKernel {
			accepted = append(accepted, series)
		} else {
			k.current.Store(isCurrent)
		}
		_ = os.Remove(filepath.Join(dir, failedFile))
	}
	k.Host.AcceptKernels(accepted)
}

// Verdict fails a release on trial under which a sentinel has failed for the first time, unless
// the operator has waived that.
func (k *Keeper) Verdict(release string) error {
	if waived, _ := os.ReadFile(filepath.Join(k.Dir, waivedFile)); string(waived) == release {
		return nil
	}
	for _, f := range k.failures {
		if !f.known {
			return fmt.Errorf("a snapshot from before it does not restore, and so neither would the paused sandboxes; to go on all the same, use --force: %w", f.err)
		}
	}
	return nil
}

// Waive names the release that Verdict is to pass in any case. Empty means none, and takes
// no room on the disk.
func (k *Keeper) Waive(release string) error {
	if release == "" {
		return os.RemoveAll(filepath.Join(k.Dir, waivedFile))
	}
	if err := os.MkdirAll(k.Dir, 0o700); err != nil {
		return err
	}
	return durable.WriteFile(filepath.Join(k.Dir, waivedFile), []byte(release), 0o600)
}

// Warnings name the sentinels that have failed. k may be nil.
func (k *Keeper) Warnings() (warnings []string) {
	if k == nil {
		return nil
	}
	for _, f := range k.failures {
		warnings = append(warnings, fmt.Sprintf("memory that this host saved earlier, under Linux %s, does not restore now; "+
			"go back to the kernel, microcode and Firecracker of then, or resume its sandboxes with --boot: %.500v", f.series, f.err))
	}
	return warnings
}

// Renew makes a sentinel of the host's platform, unless there is one. It is for a boot that has been
// found good, since it takes the place of one that may have failed.
func (k *Keeper) Renew(ctx context.Context) error {
	if err := k.renewing.Lock(ctx); err != nil {
		return err
	}
	defer k.renewing.Unlock()
	for _, f := range k.failures {
		if f.series != k.Host.Driver.Platform().HostKernel {
			_ = os.WriteFile(filepath.Join(k.Dir, f.series, failedFile), nil, 0o600)
		}
	}
	if k.current.Load() {
		return nil
	}
	series := k.Host.Driver.Platform().HostKernel
	err := k.make(ctx, func(made string) error {
		place := filepath.Join(k.Dir, series)
		if err := errors.Join(os.RemoveAll(place), os.MkdirAll(k.Dir, 0o700)); err != nil {
			return err
		}
		return durable.Rename(made, place)
	})
	if err != nil {
		return err
	}
	k.current.Store(true)
	earlier := slices.DeleteFunc(k.series(), func(other string) bool { return !hostinfo.OlderSeries(other, series) })
	for _, old := range earlier[min(len(earlier), earlierSeries):] {
		err = errors.Join(err, os.RemoveAll(filepath.Join(k.Dir, old)))
	}
	return err
}

// Boots shows that a guest can boot on the host's platform, unless a sentinel has shown it. It keeps nothing.
func (k *Keeper) Boots(ctx context.Context) error {
	if k.current.Load() {
		return nil
	}
	return k.make(ctx, func(string) error { return nil })
}
