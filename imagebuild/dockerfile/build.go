package dockerfile

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/files"
	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/plan"
	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/stepcache"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/rootfs"
)

const (
	// maxTrees bounds the stages that are unpacked at once. A step needs two.
	maxTrees = 4
	// maxConfig bounds the JSON of the result's configuration.
	maxConfig = 1 << 20
)

type build struct {
	Options
	file    api.Dockerfile
	context *rootfs.Tree
	stages  map[*plan.Stage]*stage
	// unpacked are the stages that have a tree, the most recently used last.
	unpacked []*stage
	session  *session        // nil while the machine is stopped
	stored   map[string]bool // the keys of what it has added to the cache
	undo     undo.Stack
}

// A stage is as far as its steps have got.
type stage struct {
	*plan.Stage
	// id stands for the files: those of image, if any, under the layers.
	id     string
	image  *plan.Image
	layers []*stepcache.Entry
	tree   *rootfs.Tree // made only when needed
}

// load gives an empty tree the stage's files.
func (s *stage) load(ctx context.Context, tree *rootfs.Tree) (err error) {
	if s.image != nil {
		err = s.image.Load(ctx, tree)
	}
	for _, layer := range s.layers {
		if err == nil {
			err = layer.Read(func(r io.Reader) error { return tree.Apply(ctx, r) })
		}
	}
	return err
}

func (b *build) close() {
	for _, s := range b.unpacked {
		_ = s.tree.Close()
	}
	b.unpacked = nil
	b.undo.Run()
	if len(b.stored) > 0 {
		b.Cache.entries.Trim(b.Cache.entries.Limit())
	}
}

// detail logs a line that belongs to the step above it.
func (b *build) detail(line string) { b.Log("  " + line) }

func (b *build) run(ctx context.Context) (*stage, error) {
	f, err := plan.Parse(b.file)
	if err != nil {
		return nil, err
	}
	images := map[string]string{} // their ids, by name and platform
	order, err := f.Plan(func(name, platform string) (*plan.Image, error) {
		image, err := b.resolve(ctx, name, platform)
		if err == nil {
			images[name+" "+platform] = image.ID
		}
		return image, err
	})
	if err != nil {
		return nil, err
	}
	target := order[len(order)-1]
	if config, err := json.Marshal(target.Config); err != nil || len(config) > maxConfig {
		return nil, api.Errorf(api.CodeTooLarge, "the image's variables, labels and other settings take more than the limit of 1 MiB")
	}
	if err := b.readContext(ctx); err != nil {
		return nil, fmt.Errorf("the context: %w", err)
	}
	var steps []plan.Step
	for _, planned := range order {
		steps = append(steps, planned.Steps...)
	}
	if err := b.checkContext(steps); err != nil {
		return nil, err
	}
	if b.Resolved != nil {
		all, err := b.digest(ctx, nil, files.Selection{Pattern: "/", Literal: true})
		if err != nil {
			return nil, fmt.Errorf("the context: %w", err)
		}
		if err := b.Resolved(stepcache.Key(images, all)); err != nil {
			return nil, err
		}
	}
	done := 0
	for _, planned := range order {
		s := b.start(planned)
		for _, step := range s.Steps {
			done++
			if err = b.step(ctx, s, step, fmt.Sprintf("[%d/%d] %s: %s", done, len(steps), step.Where, step.Text)); err != nil {
				err = fmt.Errorf("%s: %s: %w", step.Where, step.Text, err)
				break
			}
		}
		if err := errors.Join(err, b.stopMachine(ctx)); err != nil {
			return nil, err
		}
	}
	return b.stages[target], nil
}

func (b *build) readContext(ctx context.Context) (err error) {
	if b.context, err = rootfs.NewTree(b.Dir, b.Limits); err != nil {
		return err
	}
	b.undo.Push(func() { _ = b.context.Close() })
	if b.Context == nil {
		return nil
	}
	return files.Unpack(ctx, b.context, b.Context)
}

func (b *build) start(planned *plan.Stage) *stage {
	s := &stage{Stage: planned, image: planned.Image}
	if parent := b.stages[planned.Parent]; parent != nil {
		s.id, s.image, s.layers = parent.id, parent.image, slices.Clone(parent.layers)
	} else if s.image != nil {
		s.id = s.image.ID
	}
	b.stages[planned] = s
	return s
}

// tree returns a stage's files. They stay at hand until those of a few others are asked for.
func (b *build) tree(ctx context.Context, s *stage) (*rootfs.Tree, error) {
	if s.tree == nil {
		if err := b.Admit(); err != nil {
			return nil, err
		}
		tree, err := rootfs.NewTree(b.Dir, b.Limits)
		if err != nil {
			return nil, err
		}
		if err := s.load(ctx, tree); err != nil {
			_ = tree.Close()
			return nil, err
		}
		s.tree = tree
	}
	b.unpacked = append(slices.DeleteFunc(b.unpacked, func(other *stage) bool { return other == s }), s)
	if oldest := b.unpacked[0]; len(b.unpacked) > maxTrees {
		_ = oldest.tree.Close()
		oldest.tree, b.unpacked = nil, b.unpacked[1:]
	}
	return s.tree, nil
}

// An action is a step that has looked at its inputs.
type action struct {
	// inputs is all that the step depends on, beside the stage's files.
	inputs []any
	// do writes the layer.
	do func(layer io.Writer) error
}

func (b *build) step(ctx context.Context, s *stage, step plan.Step, title string) (err error) {
	var a action
	var temporary undo.Stack
	defer temporary.Run()
	if step.Run != nil {
		a, err = b.prepareRun(ctx, s, step.Run)
	} else {
		a, err = b.prepareCopy(ctx, s, step.Copy, &temporary)
	}
	if err != nil {
		return err
	}
	key := stepcache.Key("step", s.id, a.inputs)
	layer := b.lookUp(key)
	if layer != nil {
		if b.Log(title + " (cached)"); s.tree != nil {
			err = layer.Read(func(r io.Reader) error { return s.tree.Apply(ctx, r) })
		}
	} else if err = b.Admit(); err == nil {
		b.Log(title)
		// Only a layer that the tree has taken is kept.
		layer, err = b.store(key, a.do, func(r io.Reader) error {
			tree, err := b.tree(ctx, s)
			if err != nil {
				return err
			}
			return tree.Apply(ctx, r)
		})
	}
	if layer != nil {
		b.undo.Push(layer.Close)
		// The next key follows from the layer and not from its key, since a step that is
		// run again may do something else.
		s.id, s.layers = stepcache.Key(s.id, layer.Digest()), append(s.layers, layer)
	}
	return err
}

// lookUp returns nil if the cache has no such entry that this build may use.
func (b *build) lookUp(key string) *stepcache.Entry {
	if b.file.NoCache && !b.stored[key] {
		return nil
	}
	return b.Cache.entries.Get(b.Tenant, key)
}

func (b *build) store(key string, fill func(io.Writer) error, accept func(io.Reader) error) (*stepcache.Entry, error) {
	b.stored[key] = true
	bounded := func(w io.Writer) error { return fill(&boundedWriter{w: w, limit: b.maxSize()}) }
	return b.Cache.entries.Put(b.Tenant, key, bounded, accept)
}
