package sentinel

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol/filesystem"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/rootfs"
)

// ErrNoBoot marks a guest that did not start, though it had its files.
var ErrNoBoot = errors.New("a guest does not boot")

const diskBytes = 64 << 20

var shape = vmm.Shape{CPUs: 1, Memory: 128 << 20}

// marks are made before the capture, one in memory and one on the disk, and looked for after it.
var marks = []string{"/dev/shm/sentinel", "/sentinel"}

// inScratch gives use two empty folders: one for a machine, and one for its snapshot.
func (k *Keeper) inScratch(use func(machine, captured string) error) error {
	dir, err := os.MkdirTemp(k.WorkDir, "sentinel-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	machine, captured := filepath.Join(dir, "machine"), filepath.Join(dir, "captured")
	if err := errors.Join(os.Mkdir(machine, 0o700), os.Mkdir(captured, 0o700)); err != nil {
		return err
	}
	return use(machine, captured)
}

func (k *Keeper) start(ctx context.Context, dir string, from *snapshot.Snapshot) (*microvm.VM, error) {
	return k.Host.Start(ctx, microvm.Spec{Shape: shape, Dir: dir, Snapshot: from, Timeout: k.Timeout, Background: true, Identity: microvm.Identity{}.Renamed("sentinel")})
}

// make boots and captures a sentinel, whose folder keep may take.
func (k *Keeper) make(ctx context.Context, keep func(dir string) error) error {
	return k.inScratch(func(machine, captured string) (err error) {
		base := filepath.Join(machine, vmm.BaseFile)
		if err := errors.Join(k.WriteBootFiles(ctx, machine, diskBytes), rootfs.Blank(ctx, base, diskBytes), os.Chmod(base, 0o644)); err != nil {
			return err
		}
		vm, err := k.start(ctx, machine, nil)
		if err != nil {
			return fmt.Errorf("%w: %w", ErrNoBoot, err)
		}
		defer func() { err = errors.Join(err, vm.Stop()) }()
		ctx, cancel := context.WithTimeout(ctx, k.Timeout)
		defer cancel()
		for _, mark := range marks {
			if _, err := vm.Filesystem.MakeDir(ctx, connect.NewRequest(&filesystem.MakeDirRequest{Path: mark})); err != nil {
				return err
			}
		}
		seal, err := vm.Capture(ctx, captured, microvm.CaptureOptions{})
		if err == nil {
			_, err = seal()
		}
		if err != nil {
			return err
		}
		return keep(captured)
	})
}

// restore has a sentinel go on, and be captured again, as a sandbox would.
func (k *Keeper) restore(ctx context.Context, s *snapshot.Snapshot) error {
	return k.inScratch(func(machine, captured string) (err error) {
		if err := snapshot.CopyDisks(machine, s.Dir); err != nil {
			return err
		}
		vm, err := k.start(ctx, machine, s)
		if err != nil {
			return err
		}
		defer func() { err = errors.Join(err, vm.Stop()) }()
		ctx, cancel := context.WithTimeout(ctx, k.Timeout)
		defer cancel()
		for _, mark := range marks {
			if _, err := vm.Filesystem.Stat(ctx, connect.NewRequest(&filesystem.StatRequest{Path: mark})); err != nil {
				return vm.Slot.Process.Explain(err)
			}
		}
		_, err = vm.Capture(ctx, captured, microvm.CaptureOptions{Scratch: true})
		return err
	})
}
