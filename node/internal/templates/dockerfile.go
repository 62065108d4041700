package templates

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/dockerfile"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/rootfs"
)

// stepSizeFor returns the size of the VM for the steps of a build whose template has
// the size own.
func (r *Builder) stepSizeFor(request api.BuildRequest, own api.Size) (api.Size, error) {
	if request.Image != "" || request.Credentials != nil {
		return api.Size{}, api.Errorf(api.CodeInvalidRequest, "a Dockerfile names its own images; leave the image out, and give credentials as logins")
	}
	builder := request.Builder.Over(own.AtLeast(r.StepSize))
	if err := CheckSize(builder); err != nil {
		return api.Size{}, api.Errorf(api.CodeInvalidRequest, "the VM for RUN has the bounds of a sandbox: %v", err)
	}
	return roundSize(builder), nil
}

// runDockerfile takes the steps of the Dockerfile, or of a Compose project's, and writes the build's files, unless an earlier build
// turns out to be the same: it then returns that one.
func (b *build) runDockerfile(ctx context.Context, log func(string)) (same *result, err error) {
	t, endReading := b.template, func() {}
	if !b.admitted {
		if endReading, err = b.reading.wait(ctx, t.Tenant, func() {}); err != nil {
			return nil, err
		}
		defer endReading()
	}
	fetch, err := b.newFetcher(t, b.operator)
	if err != nil {
		return nil, err
	}
	defer fetch.Close()
	options := dockerfile.Options{
		Dir: b.dir, Cache: b.Steps, Tenant: t.Tenant, Limits: b.Images.Limits, Machine: &stepMachine{build: b, log: log},
		Template: b.parent, HTTP: fetch.Client, Log: log, Resolved: b.joinEqual, FillHoles: b.catalog.holdsFormats(),
		Registry: func(host string) rootfs.Options { return fetch.images(b.request.Logins[host], log) },
		Admit: func() error {
			endReading()
			return b.beginWork(ctx, log)
		},
	}
	if b.upload.path != "" {
		upload, err := os.Open(b.upload.path)
		if err != nil {
			return nil, err
		}
		defer upload.Close()
		options.Context = upload
	}
	var image *dockerfile.Image
	if b.request.Compose != nil {
		image, err = b.buildCompose(ctx, options)
	} else {
		image, err = dockerfile.Build(ctx, *b.request.Dockerfile, options)
	}
	if err != nil {
		return nil, err
	}
	defer image.Close()
	if err := b.configure(image.Digest, image.Config); err != nil {
		return nil, err
	}
	if same, err = b.lookUp(ctx, image.Digest, log); same != nil || err != nil {
		return same, err
	}
	if err := options.Admit(); err != nil {
		return nil, err
	}
	log("Writing the disk")
	if err := image.WriteDisk(ctx, filepath.Join(b.dir, vmm.BaseFile)); err != nil {
		return nil, err
	}
	return nil, b.writeBootFiles(ctx, log)
}

// parent finds the template that a FROM names. What is being built is passed over, so that
// a template called node can be FROM the image node, and stay so.
func (b *build) parent(ctx context.Context, ref string) (*dockerfile.Template, error) {
	name, tag := splitRef(ref)
	switch own := name == b.template.Name && slices.Contains(b.template.Tags, tag); {
	case own && name == api.DefaultTemplate:
		return nil, api.Errorf(api.CodeInvalidRequest, "a build cannot start from what it replaces; run `kiln template tag %s plain`, and write FROM %s:plain", ref, name)
	case own || strings.Contains(ref, "/"):
		return nil, nil
	}
	t, s, release, err := b.catalog.openBase(ctx, b.template.Tenant, ref)
	if api.CodeOf(err) == api.CodeTemplateNotFound && name != api.DefaultTemplate {
		return nil, nil
	} else if err != nil {
		return nil, err
	}
	defer release()
	if t.FromCheckpoint {
		return nil, api.Errorf(api.CodeInvalidRequest, "the template %s was made from a checkpoint, and has no image to build on", t.Name)
	}
	disk, err := os.Open(filepath.Join(s.Dir, vmm.BaseFile))
	if err != nil {
		return nil, err
	}
	parent := &dockerfile.Template{Digest: cmp.Or(t.ImageDigest, t.BuildID), Disk: disk}
	if t.Config != nil {
		parent.Config = *t.Config
		return parent, nil
	}
	parent.Config = api.ImageConfig{User: t.User, WorkingDir: t.Workdir}
	for name, value := range t.Env {
		parent.Config.Env = append(parent.Config.Env, fmt.Sprintf("%s=%s", name, value))
	}
	slices.Sort(parent.Config.Env)
	return parent, nil
}
