package dockerfile

import (
	"archive/tar"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"maps"
	"path/filepath"
	"strconv"
	"time"

	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/files"
	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/plan"
	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/stepcache"
	"github.com/kilnvm/kiln/imagebuild/internal/transcript"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/rootfs"
)

// maxOverlay bounds the layers that a machine stacks on its image. With more, it is
// booted anew on a disk that has them all.
const maxOverlay = 200

// A session is one life of the machine, within one stage.
type session struct {
	// have counts the stage's layers that are in the machine: on its disk, or in layers.
	have    int
	layers  []string
	caches  map[string]string // folders, by key
	folders int
}

func (s *session) newFolder() string {
	s.folders++
	return strconv.Itoa(s.folders)
}

func (b *build) prepareRun(ctx context.Context, s *stage, r *plan.Run) (action, error) {
	a := action{inputs: []any{r}, do: func(layer io.Writer) error { return b.execute(ctx, s, r, layer) }}
	for _, m := range r.Mounts {
		if m.Kind == plan.Bind || m.From != nil {
			digest, err := b.digest(ctx, m.From, selectionOf(m))
			if err != nil {
				return a, err
			}
			a.inputs = append(a.inputs, digest)
		}
	}
	return a, nil
}

func (b *build) execute(ctx context.Context, s *stage, r *plan.Run, layer io.Writer) error {
	if err := b.startMachine(ctx, s); err != nil {
		return err
	}
	step := protocol.Step{
		Layers: b.session.layers, Changes: b.session.newFolder(),
		Argv: r.Argv, Env: maps.Clone(r.Proxies), User: r.User, Workdir: r.Workdir, Offline: r.Offline,
	}
	maps.Copy(step.Env, r.Env)
	for name, id := range r.SecretEnv {
		if value, given := b.file.Secrets[id]; given {
			step.Env[name] = string(value)
		}
	}
	for _, m := range r.Mounts {
		if _, given := b.file.Secrets[m.ID]; m.Kind == plan.Secret && !given {
			continue
		}
		mount, err := b.mount(ctx, m)
		if err != nil {
			return fmt.Errorf("mount %s: %w", m.Target, err)
		}
		step.Mounts = append(step.Mounts, mount)
	}
	input, err := json.Marshal(step)
	if err != nil {
		return err
	}
	output := &transcript.Transcript{Log: b.detail}
	status, err := b.Machine.Exec(ctx, []string{protocol.StepProgram}, input, output)
	output.Flush()
	switch {
	case err != nil:
		return fmt.Errorf("%w%s", err, output)
	case status != 0:
		return fmt.Errorf("exited with status %d%s", status, output)
	}
	if err := b.Machine.Get(ctx, step.Changes, layer); err != nil {
		return fmt.Errorf("fetch the step's changes: %w", err)
	}
	b.session.have, b.session.layers = b.session.have+1, append(b.session.layers, step.Changes)
	return nil
}

// startMachine has the machine running, with all of the stage's files.
func (b *build) startMachine(ctx context.Context, s *stage) error {
	if b.session != nil && len(b.session.layers)+len(s.layers)-b.session.have > maxOverlay {
		if err := b.stopMachine(ctx); err != nil {
			return err
		}
	}
	if b.session == nil {
		tree, err := b.tree(ctx, s)
		if err != nil {
			return err
		}
		disk := filepath.Join(b.Dir, "stage.ext4")
		if err := tree.WriteDisk(ctx, disk, nil); err != nil {
			return err
		}
		b.session = &session{have: len(s.layers), caches: map[string]string{}}
		if err := b.Machine.Boot(ctx, disk); err != nil {
			return fmt.Errorf("boot: %w", err)
		}
	}
	for _, layer := range s.layers[b.session.have:] {
		folder := b.session.newFolder()
		if err := layer.Read(func(r io.Reader) error { return b.Machine.Put(ctx, folder, r) }); err != nil {
			return err
		}
		b.session.have, b.session.layers = b.session.have+1, append(b.session.layers, folder)
	}
	return nil
}

// stopMachine keeps the cache mounts, after a failed step too: that is when they help most.
func (b *build) stopMachine(ctx context.Context) error {
	if b.session == nil {
		return nil
	}
	for key, folder := range b.session.caches {
		entry, err := b.store(key, func(w io.Writer) error { return b.Machine.Get(ctx, folder, w) }, nil)
		if err == nil {
			entry.Close()
		} else if ctx.Err() == nil {
			b.detail(fmt.Sprintf("a cache mount was not kept: %v", err))
		}
	}
	b.session = nil
	return b.Machine.Stop()
}

func (b *build) mount(ctx context.Context, m plan.Mount) (mount protocol.StepMount, err error) {
	mount = protocol.StepMount{Target: m.Target, ReadOnly: m.ReadOnly, Size: m.Size}
	switch m.Kind {
	case plan.Script:
		mount.File = &protocol.StepFile{Content: []byte(m.Content), Mode: m.Mode}
	case plan.Secret:
		mount.File = &protocol.StepFile{Content: b.file.Secrets[m.ID], UID: m.UID, GID: m.GID, Mode: m.Mode}
	case plan.Bind:
		mount.Folder, mount.Discard = b.session.newFolder(), true
		err = b.send(ctx, mount.Folder, m)
	case plan.Cache:
		key := stepcache.Key("cache mount", m.ID, m.UID, m.GID, m.Mode)
		if mount.Folder = b.session.caches[key]; mount.Folder != "" {
			break
		}
		// Only a guest of the same tenant ever parses what a guest left here.
		mount.Folder = b.session.newFolder()
		if kept := b.lookUp(key); kept != nil {
			defer kept.Close()
			err = kept.Read(func(r io.Reader) error { return b.Machine.Put(ctx, mount.Folder, r) })
		} else {
			err = b.send(ctx, mount.Folder, m)
		}
		if err == nil {
			b.session.caches[key] = mount.Folder
		}
	}
	return mount, err
}

// send makes a folder with what a mount shows at first.
func (b *build) send(ctx context.Context, folder string, m plan.Mount) (err error) {
	items := []files.Item{{File: &rootfs.File{Type: tar.TypeDir, Mode: uint16(m.Mode), UID: m.UID, GID: m.GID, ModTime: time.Now()}}}
	if m.Kind == plan.Bind || m.From != nil {
		if items, err = b.pick(ctx, m.From, selectionOf(m)); err != nil {
			return err
		}
	}
	r, w := io.Pipe()
	done := make(chan struct{})
	go func() {
		defer close(done)
		_ = w.CloseWithError(items[0].Write(ctx, w, protocol.MountContent))
	}()
	err = b.Machine.Put(ctx, folder, r)
	_ = r.CloseWithError(errors.New("the machine has stopped reading"))
	<-done
	return err
}
