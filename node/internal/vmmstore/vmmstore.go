// Package vmmstore passes releases of Firecracker between the nodes that share a store, so that
// each restores what any has saved.
//
// A node runs what it takes as root. So each release is sealed with the fleet's key, under its own
// name: whoever can write to the store, and lacks the secret, can withhold one and no more.
package vmmstore

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"

	"github.com/kilnvm/kiln/internal/hostinfo"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/vmm/firecracker"
)

// prefix has the version of this layout. Below it are FORMAT/VERSION/PROGRAM.
const prefix = "vmms/1/"

// programs are written in this order, so a release is whole once the last is there.
var programs = []string{"jailer", "firecracker"}

// An Exchange is not for concurrent use.
type Exchange struct {
	Store store.Store
	// Keys returns the fleet's, of which the first seals.
	Keys     func(context.Context) ([]*keyring.FleetKey, error)
	Releases *firecracker.Releases
	WorkDir  string
}

// Sync gives the store the releases that it lacks, and takes those that the node wants.
func (e Exchange) Sync(ctx context.Context) error {
	keys, err := e.Keys(ctx)
	if err != nil {
		return err
	}
	objects, err := e.Store.List(ctx, prefix)
	if err != nil {
		return err
	}
	var (
		stored   []string
		failures []error
	)
	for _, object := range objects {
		release, program := path.Split(object.Key)
		format, version := path.Base(path.Dir(path.Dir(release))), path.Base(release)
		if program != programs[len(programs)-1] || release != nameOf(format, version) {
			continue
		}
		if stored = append(stored, release); e.Releases.Wants(format, version) {
			if err := e.take(ctx, keys, release); err != nil {
				failures = append(failures, fmt.Errorf("take Firecracker %s from the store: %w", version, err))
			}
		}
	}
	for _, driver := range append(e.Releases.Others(), e.Releases.Current) {
		p := driver.Platform()
		if release := nameOf(p.Format, p.Version); !slices.Contains(stored, release) {
			if err := e.give(ctx, keys[0].Own(), release, driver.Binary()); err != nil {
				failures = append(failures, fmt.Errorf("give the store Firecracker %s: %w", p.Version, err))
			}
		}
	}
	return errors.Join(failures...)
}

func nameOf(format, version string) string { return prefix + format + "/" + version + "/" }

func (e Exchange) give(ctx context.Context, key *keyring.Key, release string, binary hostinfo.Firecracker) error {
	for i, file := range []string{binary.Jailer, binary.Path} {
		content, err := os.ReadFile(file)
		if err != nil {
			return err
		}
		if err := e.Store.Put(ctx, release+programs[i], key.Seal(nil, release+programs[i], nil, content)); err != nil {
			return err
		}
	}
	return nil
}

func (e Exchange) take(ctx context.Context, keys []*keyring.FleetKey, release string) error {
	dir, err := os.MkdirTemp(e.WorkDir, "vmm-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	for _, program := range programs {
		content, err := e.open(ctx, keys, release+program)
		if err != nil {
			return err
		}
		if err := os.WriteFile(filepath.Join(dir, program), content, 0o700); err != nil {
			return err
		}
	}
	binary, err := hostinfo.FindFirecracker(filepath.Join(dir, "firecracker"))
	if err != nil {
		return err
	}
	return e.Releases.Add(binary)
}

func (e Exchange) open(ctx context.Context, keys []*keyring.FleetKey, name string) ([]byte, error) {
	sealed, _, err := e.Store.Get(ctx, name)
	if err != nil {
		return nil, err
	}
	for _, key := range keys {
		if content, err := key.Own().Open(name, nil, sealed); err == nil {
			return content, nil
		}
	}
	return nil, fmt.Errorf("%s is not what a node of this fleet wrote; delete %s, and a node that has that release writes it again", name, path.Dir(name))
}
