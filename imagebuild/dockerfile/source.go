package dockerfile

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"net/http"
	"net/url"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/files"
	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/plan"
	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/stepcache"
	"github.com/kilnvm/kiln/internal/sparse"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/rootfs"
)

// resolve asks the registry at every build, with that build's credentials, however
// much of the image the node already has.
func (b *build) resolve(ctx context.Context, name, platform string) (*plan.Image, error) {
	if image := b.Images[name]; image != nil {
		return &plan.Image{ID: "built " + image.target.id, Config: image.Config, Load: image.target.load}, nil
	}
	if b.Template != nil && platform == plan.Platform {
		t, err := b.Template(ctx, name)
		if err != nil {
			return nil, err
		}
		if t != nil {
			b.undo.Push(func() { _ = t.Disk.Close() })
			b.Log("Using the template " + name)
			return &plan.Image{ID: "template " + t.Digest, Config: t.Config, Load: func(ctx context.Context, tree *rootfs.Tree) error {
				b.detail("unpacking the template " + name)
				return tree.ApplyDisk(ctx, t.Disk)
			}}, nil
		}
	}
	options := b.Registry(rootfs.RegistryOf(name))
	options.Platform, options.Limits, options.Progress = platform, b.Limits, b.detail
	b.Log("Using the image " + name)
	image, pinned, err := rootfs.Inspect(ctx, name, options)
	if err != nil {
		return nil, err
	}
	return &plan.Image{ID: "image " + image.Digest, Config: image.ImageConfig, Load: func(ctx context.Context, tree *rootfs.Tree) error {
		return tree.ApplyImage(ctx, pinned, options)
	}}, nil
}

// checkContext finds, before any step is taken, one that needs what the context lacks.
func (b *build) checkContext(steps []plan.Step) error {
	for _, step := range steps {
		var needed []files.Selection
		if step.Run != nil {
			for _, m := range step.Run.Mounts {
				if m.Kind == plan.Bind && m.From == nil {
					needed = append(needed, selectionOf(m))
				}
			}
		} else if step.Copy.From == nil {
			for _, source := range step.Copy.Sources {
				needed = append(needed, source.Selection)
			}
		}
		for _, selection := range needed {
			if _, err := selection.Select(b.context); errors.Is(err, fs.ErrNotExist) {
				return api.Errorf(api.CodeInvalidRequest, "%s: %v in the context; check the name, and .dockerignore", step.Where, err)
			} else if err != nil {
				return api.Errorf(api.CodeInvalidRequest, "%s: %v", step.Where, err)
			}
		}
	}
	return nil
}

func selectionOf(m plan.Mount) files.Selection {
	return files.Selection{Pattern: m.Source, Literal: true}
}

// pick selects from a stage, or with nil from the context.
func (b *build) pick(ctx context.Context, from *plan.Stage, selection files.Selection) ([]files.Item, error) {
	tree := b.context
	if from != nil {
		var err error
		if tree, err = b.tree(ctx, b.stages[from]); err != nil {
			return nil, err
		}
	}
	items, err := selection.Select(tree)
	for i := range items {
		items[i].Unowned = from == nil
	}
	return items, err
}

// digest stands for what pick returns. A stage's is remembered, to spare unpacking it.
func (b *build) digest(ctx context.Context, from *plan.Stage, selection files.Selection) (string, error) {
	compute := func() (string, error) {
		items, err := b.pick(ctx, from, selection)
		if err != nil {
			return "", err
		}
		return files.Digest(ctx, items)
	}
	if from == nil {
		return compute()
	}
	key := stepcache.Key("digest", b.stages[from].id, selection)
	memo := b.lookUp(key)
	if memo == nil {
		digest, err := compute()
		if err != nil {
			return "", err
		}
		if memo, err = b.store(key, func(w io.Writer) error {
			_, err := io.WriteString(w, digest)
			return err
		}, nil); err != nil {
			return "", err
		}
	}
	defer memo.Close()
	return memo.Digest(), nil // the digest of a digest serves as well
}

// download returns a URL's content, which lasts until temporary is run, and its digest.
func (b *build) download(ctx context.Context, source plan.Source, temporary *undo.Stack) (item files.Item, digest string, err error) {
	if err := b.Admit(); err != nil {
		return item, "", err
	}
	request, err := http.NewRequestWithContext(ctx, http.MethodGet, source.URL, nil)
	if err != nil {
		return item, "", err
	}
	host := request.URL.Host // the rest may be a secret
	request.Header.Set("User-Agent", "kiln")
	response, err := b.HTTP.Do(request)
	if e, ok := errors.AsType[*url.Error](err); ok && errors.Is(err, fs.ErrPermission) {
		return item, "", api.Errorf(api.CodeForbidden, "the egress policy keeps the node from %s, or from where that leads: %v", host, e.Err)
	} else if ok {
		return item, "", fmt.Errorf("fetch from %s: %w", host, e.Err)
	}
	defer response.Body.Close()
	if response.StatusCode != http.StatusOK {
		return item, "", fmt.Errorf("%s answered %d %s", host, response.StatusCode, http.StatusText(response.StatusCode))
	}
	f, err := sparse.Scratch(b.Dir)
	if err != nil {
		return item, "", err
	}
	temporary.Push(func() { _ = f.Close() })
	sum := sha256.New()
	size, err := io.Copy(&boundedWriter{w: io.MultiWriter(f, sum), limit: b.maxSize()}, response.Body)
	switch digest = fmt.Sprintf("sha256:%x", sum.Sum(nil)); {
	case err != nil:
		return item, "", fmt.Errorf("fetch from %s: %w", host, err)
	case source.Checksum != "" && digest != source.Checksum:
		return item, "", fmt.Errorf("what %s sent has the checksum %s, not %s", host, digest, source.Checksum)
	}
	modified, err := http.ParseTime(response.Header.Get("Last-Modified"))
	if err != nil {
		modified = time.Unix(0, 0)
	}
	return single(source.Name, f, &rootfs.File{Mode: 0o600, Size: size, ModTime: modified}), digest, nil
}

// single makes an item of one regular file.
func single(name string, content io.ReaderAt, f *rootfs.File) files.Item {
	f.Type = tar.TypeReg
	return files.Item{Name: name, File: f, Open: func(*rootfs.File) io.Reader { return io.NewSectionReader(content, 0, f.Size) }}
}
