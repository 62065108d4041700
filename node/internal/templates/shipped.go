package templates

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/rootfs"
)

// A Shipped image came with the host, already converted to a disk.
type Shipped struct {
	rootfs.Image
	Disk string `json:"-"`
}

// OpenShipped reads base.ext4 and base.json in dir.
func OpenShipped(dir string) (*Shipped, error) {
	s := &Shipped{Disk: filepath.Join(dir, "base.ext4")}
	content, err := os.ReadFile(filepath.Join(dir, "base.json"))
	if err == nil {
		err = json.Unmarshal(content, s)
	}
	if err != nil {
		return nil, fmt.Errorf("read the host's own image: %w", err)
	}
	return s, nil
}

// BakeShipped makes the default template from s, unless it has been made from s
// already, or the operator has baked another.
func (r *Builder) BakeShipped(ctx context.Context, s *Shipped) error {
	return r.catalog.Fleet.once(ctx, "shipped", func() bool { return r.catalog.hasShipped(s) }, func(ctx context.Context) error { return r.bakeShipped(ctx, s) })
}

// hasShipped reports that there is no call to bake s. In a fleet that has ever had it, a
// host of an older release must not take the tag back at each start.
func (c *Catalog) hasShipped(s *Shipped) bool {
	t, err := c.Get(state.DefaultTenant, api.DefaultTemplate)
	if err != nil {
		return false
	}
	ofS := func(t api.Template) bool { return t.ImageDigest == s.Digest }
	return t.Image != state.ShippedImage || ofS(t.Template) || c.Fleet != nil && slices.ContainsFunc(c.List(t.Tenant, t.Name, true), ofS)
}

func (r *Builder) bakeShipped(ctx context.Context, s *Shipped) error {
	o, err := r.Order(state.DefaultTenant, true, api.BuildRequest{Name: api.DefaultTemplate, Image: state.ShippedImage, Publish: true})
	if err != nil {
		return err
	}
	o.build.shipped = s
	if _, err = o.Run(ctx, Progress{Log: func(string) {}, Room: func(bool) {}}); err == nil {
		r.catalog.Log.Info("template baked", "template", api.DefaultTemplate)
	}
	return err
}

// SelfTest takes a guest of s through a sandbox's life: boot, a command, a capture, a
// restore, another command. It records nothing, and leaves nothing.
func (r *Builder) SelfTest(ctx context.Context, s *Shipped) (err error) {
	dir, err := os.MkdirTemp(r.WorkDir, "scratch-")
	if err != nil {
		return err
	}
	defer os.RemoveAll(dir)
	booted, captured, restored := filepath.Join(dir, "booted"), filepath.Join(dir, "captured"), filepath.Join(dir, "restored")
	b := &build{Builder: r, dir: booted, shipped: s, template: &state.Build{}}
	b.template.DiskBytes = minDisk
	if err := errors.Join(os.Mkdir(booted, 0o700), os.Mkdir(captured, 0o700), os.Mkdir(restored, 0o700), b.takeShipped(), b.writeBootFiles(ctx, func(string) {})); err != nil {
		return err
	}

	m := &machine{}
	defer func() { err = errors.Join(err, m.stop()) }()
	spec := microvm.Spec{Shape: vmm.Shape{CPUs: 1, Memory: minMemory}, Dir: booted, Timeout: r.StartTimeout, Identity: microvm.Identity{}.Renamed("scratch")}
	run := func(script string) (err error) {
		if m.vm, err = r.catalog.Host.Start(ctx, spec); err != nil {
			return fmt.Errorf("start a scratch sandbox: %w", err)
		}
		var output strings.Builder
		if status, err := m.Run(ctx, "", []string{"/bin/sh", "-c", script}, &output); err != nil || status != 0 {
			return errors.Join(fmt.Errorf("%q failed in a scratch sandbox: %.500q", script, output.String()), err)
		}
		return nil
	}
	if err := run("echo kept >/scratch"); err != nil {
		return err
	}
	seal, err := m.vm.Capture(ctx, captured, microvm.CaptureOptions{})
	if err == nil {
		spec.Snapshot, err = seal()
	}
	if err == nil {
		err = errors.Join(m.stop(), snapshot.CopyDisks(restored, captured))
	}
	if err != nil {
		return fmt.Errorf("pause a scratch sandbox: %w", err)
	}
	spec.Dir = restored
	return run("test -s /scratch")
}
