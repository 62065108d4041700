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
func (o Options) root() (string, error) {
	dir := o.CacheDir
	if dir == "" {
		var err error
		if dir, err = cache.Dir(); err != nil {
			return "", err
		}
	}
	return filepath.Abs(filepath.Join(dir, "kernel"))
}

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
	if k := load(dir); k != nil {
		return k, nil
	}
	unlock, err := cache.Lock(ctx, dir)
	if err != nil {
		return nil, err
	}
	defer unlock()
	if k := load(dir); k != nil {
		return k, nil
	}

	// The name is fixed, so that what a killed process left goes now.
	partial := dir + ".partial"
	if err := os.RemoveAll(partial); err != nil {
		return nil, err
	}
	if err := os.Mkdir(partial, 0o755); err != nil {
		return nil, err
	}
	defer os.RemoveAll(partial)

	m, err := fill(partial)
	if err != nil {
		return nil, err
	}
	m.Version = manifestVersion
	if m.Release, err = readRelease(filepath.Join(partial, imageFile)); err != nil {
		return nil, err
	}
	data, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return nil, err
	}
	if err := os.WriteFile(filepath.Join(partial, manifestFile), append(data, '\n'), 0o644); err != nil {
		return nil, err
	}
	for _, name := range append([]string{imageFile, manifestFile}, m.Modules...) {
		if err := syncFile(filepath.Join(partial, name)); err != nil {
			return nil, err
		}
	}
	if err := os.RemoveAll(dir); err != nil {
		return nil, err
	}
	if err := os.Rename(partial, dir); err != nil {
		return nil, err
	}
	return load(dir), nil
}

func syncFile(path string) error {
	f, err := os.Open(path)
	if err != nil {
		return err
	}
	defer f.Close()
	return f.Sync()
}

func writeFile(path string, content io.Reader) error {
	f, err := os.OpenFile(path, os.O_WRONLY|os.O_CREATE|os.O_TRUNC, 0o644)
	if err != nil {
		return err
	}
	_, err = io.Copy(f, content)
	return errors.Join(err, f.Close())
}
