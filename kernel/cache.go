package kernel

import (
	"context"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"io"
	"os"
	"path/filepath"
	"strings"

	"github.com/kilnvm/kiln/internal/cache"
	"github.com/kilnvm/kiln/internal/durable"
)

// Each cached kernel is a folder with these files and its modules.
const (
	imageFile    = "vmlinux"
	manifestFile = "kernel.json"
)

const manifestVersion = 1

type manifest struct {
	Version int    `json:"version"`
	Flavor  string `json:"flavor"`
	Release string `json:"release"`
	// Source says what the kernel was made from, for people.
	Source string `json:"source"`
	// Modules are file names in the folder, in load order.
	Modules []string `json:"modules,omitempty"`
}

// root returns the folder that holds the cached kernels.
func (o Options) root() (string, error) { return cache.Path(o.CacheDir, "kernel") }

// key shortens the inputs of a cache entry to a part of its name.
func key(inputs ...string) string {
	sum := sha256.Sum256([]byte(strings.Join(inputs, "\n")))
	return hex.EncodeToString(sum[:8])
}

// load returns the kernel in dir, or nil if any part of it is missing.
func load(dir string) *Kernel {
	var m manifest
	data, err := os.ReadFile(filepath.Join(dir, manifestFile))
	if err != nil || json.Unmarshal(data, &m) != nil || m.Version != manifestVersion {
		return nil
	}
	k := &Kernel{Flavor: m.Flavor, Release: m.Release, Path: filepath.Join(dir, imageFile)}
	for _, name := range m.Modules {
		k.Modules = append(k.Modules, filepath.Join(dir, name))
	}
	for _, path := range append([]string{k.Path}, k.Modules...) {
		if _, err := os.Stat(path); err != nil {
			return nil
		}
	}
	return k
}

// ensure returns the kernel in dir. If there is none, fill writes its files to
// an empty folder, which then becomes dir whole or not at all.
func ensure(ctx context.Context, dir string, fill func(dir string) (manifest, error)) (*Kernel, error) {
	err := cache.Ensure(ctx, dir, func() bool { return load(dir) != nil }, func(partial string) error {
		m, err := fill(partial)
		if err != nil {
			return err
		}
		m.Version = manifestVersion
		if m.Release, err = readRelease(filepath.Join(partial, imageFile)); err != nil {
			return err
		}
		data, err := json.MarshalIndent(m, "", "  ")
		if err != nil {
			return err
		}
		return errors.Join(os.WriteFile(filepath.Join(partial, manifestFile), append(data, '\n'), 0o644), durable.SyncDir(partial))
	})
	return load(dir), err
}

func writeFile(path string, content io.Reader) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o644)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	return errors.Join(err, f.Close())
}
