package templates

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/blocksum"
	"github.com/kilnvm/kiln/internal/clone"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/kernel"
	"github.com/kilnvm/kiln/rootfs"
)

// BootFiles writes the kernel and the initramfs that guests get today. It is safe for concurrent use.
type BootFiles struct {
	config *BuilderConfig

	mu    sync.Mutex
	empty string // see Empty
}

// write gives a folder those two.
func (f *BootFiles) write(ctx context.Context, dir string, extras kernel.Extras, log func(string)) (api.Kernel, error) {
	k, err := f.config.Kernel(ctx, log)
	if err != nil {
		return api.Kernel{}, fmt.Errorf("find a guest kernel: %w", err)
	}
	if err := clone.Path(filepath.Join(dir, vmm.KernelFile), k.Path); err != nil {
		return api.Kernel{}, err
	}
	initramfs, err := os.Create(filepath.Join(dir, vmm.InitramfsFile))
	if err != nil {
		return api.Kernel{}, err
	}
	// The initramfs goes wherever the snapshot does, so every later boot has the extras too.
	err = errors.Join(kernel.WriteInitramfs(initramfs, f.config.Guest, k), extras.Append(initramfs), initramfs.Chmod(0o644), initramfs.Close())
	return api.Kernel{Flavor: k.Flavor, Release: k.Release}, err
}

// Write gives a folder all that a guest needs but its base disk.
func (f *BootFiles) Write(ctx context.Context, dir string, diskBytes int64) error {
	_, err := f.writeWithDisk(ctx, dir, diskBytes, kernel.Extras{}, func(string) {})
	return err
}

func (f *BootFiles) writeWithDisk(ctx context.Context, dir string, diskBytes int64, extras kernel.Extras, log func(string)) (api.Kernel, error) {
	k, err := f.write(ctx, dir, extras, log)
	if err != nil {
		return k, err
	}
	return k, rootfs.Blank(ctx, filepath.Join(dir, vmm.DiskFile), diskBytes)
}

// Renew replaces those of a machine that was made before guests could grow. Linux cannot grow the
// private disk of such a one, so its agent gets the host's tool for that.
func (f *BootFiles) Renew(ctx context.Context, dir string) (k api.Kernel, err error) {
	extras, err := kernel.ExtrasOf(filepath.Join(dir, vmm.InitramfsFile))
	if err != nil {
		return k, err
	}
	if extras.Tools, err = rootfs.Resizer(ctx); err != nil {
		return k, err
	}
	paths := []string{filepath.Join(dir, vmm.KernelFile), filepath.Join(dir, vmm.InitramfsFile)}
	for _, path := range paths {
		if err := errors.Join(os.Remove(path), os.RemoveAll(blocksum.Path(path))); err != nil {
			return k, err
		}
	}
	if k, err = f.write(ctx, dir, extras, func(string) {}); err != nil {
		return k, err
	}
	return k, durable.SyncAll(append(paths, dir)...)
}

// Empty returns the folder of a machine with no image, which is only to be copied. It is made once,
// with a private disk of the size that the first caller names.
func (f *BootFiles) Empty(ctx context.Context, diskBytes int64) (string, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.empty != "" {
		return f.empty, nil
	}
	dir, err := os.MkdirTemp(f.config.WorkDir, "empty-")
	if err != nil {
		return "", err
	}
	base := filepath.Join(dir, vmm.BaseFile)
	if err := errors.Join(f.Write(ctx, dir, diskBytes), rootfs.Blank(ctx, base, 16<<20), os.Chmod(base, 0o644), durable.SyncDir(dir)); err != nil {
		return "", errors.Join(err, os.RemoveAll(dir))
	}
	f.empty = dir
	return dir, nil
}
