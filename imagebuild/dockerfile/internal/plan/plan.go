// Package plan turns a Dockerfile into the steps that change files. BuildKit's own
// packages parse and expand it. No instruction's meaning depends on what a step does,
// so every fault of the text is found here, before any work.
package plan

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"runtime"
	"slices"
	"strconv"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"
	"github.com/moby/buildkit/frontend/dockerfile/parser"
	"github.com/moby/buildkit/frontend/dockerfile/shell"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/rootfs"
)

// Limits of one Dockerfile.
const (
	maxText      = 1 << 20
	maxSteps     = 1000 // stages and images count too
	maxVariables = 4096
)

// Platform is the only one whose programs a build can run.
const Platform = "linux/" + runtime.GOARCH

// An Image is what a stage can start from.
type Image struct {
	// ID changes whenever the files do.
	ID     string
	Config api.ImageConfig
	Load   func(context.Context, *rootfs.Tree) error
}

// A Resolver finds the image that FROM or --from names.
type Resolver func(name, platform string) (*Image, error)

// A Stage is a file tree: that of its Parent or its Image, or an empty one, changed by
// its steps.
type Stage struct {
	Parent *Stage
	Image  *Image
	Steps  []Step
	Config api.ImageConfig

	platform  string
	variables variables // ENV and ARG
	hasCmd    bool      // of its own
}

// A File is a parsed Dockerfile.
type File struct {
	api.Dockerfile
	stages  []instructions.Stage
	target  int
	globals variables
	lexer   *shell.Lex
	budget  int // bytes that the plan may still take
}

// Parse finds the faults that need no image to be found.
func Parse(source api.Dockerfile) (*File, error) {
	f := &File{Dockerfile: source, budget: maxPlan}
	f.Name = cmp.Or(f.Name, "Dockerfile")
	switch {
	case len(f.Text) > maxText:
		return nil, api.Errorf(api.CodeTooLarge, "%s is larger than the limit of 1 MiB", f.Name)
	case strings.Contains(f.Text, "\x00"):
		return nil, refuse("%s is not text, or is UTF-16; save it as UTF-8", f.Name)
	case f.Platform != "" && normalPlatform(f.Platform) != Platform:
		return nil, refuse("this node builds for %s, not %.100q; use a node of that platform", Platform, f.Platform)
	}
	// BuildKit would keep the carriage returns of a heredoc, on which a shell chokes.
	tree, err := parser.Parse(strings.NewReader(strings.ReplaceAll(f.Text, "\r\n", "\n")))
	if err != nil {
		return nil, f.located(err)
	}
	f.lexer = shell.NewLex(tree.EscapeToken)
	var args []instructions.ArgCommand
	if f.stages, args, err = instructions.Parse(tree.AST, nil); err != nil {
		return nil, f.located(err)
	}
	if f.target = len(f.stages) - 1; f.target < 0 {
		return nil, refuse("%s has no FROM", f.Name)
	}
	if f.Target != "" {
		var found bool
		if f.target, found = instructions.HasStage(f.stages, f.Target); !found {
			return nil, refuse("%s has no stage named %.100q; name one with FROM IMAGE AS NAME", f.Name, f.Target)
		}
	}
	f.globals = variables{"TARGETSTAGE": cmp.Or(f.stages[f.target].Name, "default")}
	for _, side := range []string{"BUILD", "TARGET"} {
		maps.Copy(f.globals, variables{side + "PLATFORM": Platform, side + "OS": "linux", side + "ARCH": runtime.GOARCH, side + "VARIANT": ""})
	}
	for _, arg := range args {
		if err := f.declare(f.globals, &arg); err != nil {
			return nil, f.at(arg.Location(), err)
		}
	}
	return f, nil
}

func refuse(format string, args ...any) error {
	return api.Errorf(api.CodeInvalidRequest, format, args...)
}

func (f *File) where(location []parser.Range) string {
	if len(location) == 0 || location[0].Start.Line == 0 {
		return f.Name
	}
	return f.Name + ":" + strconv.Itoa(location[0].Start.Line)
}

// A lineError already names its line.
type lineError struct{ error }

func (p lineError) Unwrap() error { return p.error }

// A lookupError is a Resolver's, and no fault of the text.
type lookupError struct{ error }

func (f *File) at(location []parser.Range, err error) error {
	if _, done := errors.AsType[lineError](err); done {
		return err
	}
	if lookup, ok := errors.AsType[lookupError](err); ok {
		return lineError{fmt.Errorf("%s: %w", f.where(location), lookup.error)}
	}
	return lineError{refuse("%s: %.1000v", f.where(location), err)}
}

// located words an error of BuildKit's as all others are worded.
func (f *File) located(err error) error {
	if e, ok := errors.AsType[*parser.LocationError](err); ok && len(e.Locations) > 0 {
		return f.at(e.Locations[0], e)
	}
	return f.at(nil, err)
}

// normalPlatform drops the variant that every processor has, and knows uname's names.
func normalPlatform(platform string) string {
	platform = strings.NewReplacer("x86_64", "amd64", "aarch64", "arm64").Replace(strings.ToLower(platform))
	if !strings.Contains(platform, "/") {
		platform = "linux/" + platform
	}
	return strings.NewReplacer("amd64/v1", "amd64", "arm64/v8", "arm64").Replace(platform)
}

// Images lists the names that are no stage's, and so may be a registry's.
func (f *File) Images() []string {
	names := map[string]bool{}
	for _, stage := range f.stages {
		base, _ := f.expand(stage.BaseName, f.globals)
		names[base] = true
		for _, command := range stage.Commands {
			switch c := command.(type) {
			case *instructions.CopyCommand:
				names[c.From] = true
			case *instructions.RunCommand:
				for _, m := range instructions.GetMounts(c) {
					names[m.From] = true
				}
			}
		}
	}
	return slices.DeleteFunc(slices.Sorted(maps.Keys(names)), func(name string) bool {
		_, isStage := instructions.HasStage(f.stages, name)
		_, err := strconv.Atoi(name)
		return isStage || err == nil || name == "" || name == "scratch"
	})
}

// Plan returns the stages that the target needs, each after those that it needs, and
// the target last. It uses the file up.
func (f *File) Plan(resolve Resolver) ([]*Stage, error) {
	p := &planner{File: f, resolve: resolve, planned: map[int]*Stage{}, images: map[[2]string]*Stage{}}
	target, err := p.stage(f.target)
	if err != nil {
		return nil, err
	}
	if target.platform != Platform {
		return nil, f.at(f.stages[f.target].Location, fmt.Errorf("the last stage is for %s, but this node runs %s", target.platform, Platform))
	}
	return p.order, nil
}

type planner struct {
	*File
	resolve Resolver
	planned map[int]*Stage
	images  map[[2]string]*Stage // by name and platform
	order   []*Stage
	steps   int
}

// count charges for a stage or a step, which holds a copy of s's variables and settings.
func (p *planner) count(s *Stage) error {
	if p.steps++; p.steps > maxSteps {
		return fmt.Errorf("a build can have up to %d stages and steps", maxSteps)
	}
	const slot = 32
	return p.spend(slot * (len(s.variables) + len(s.Config.Env) + len(s.Config.Labels) + len(s.Config.ExposedPorts) + len(s.Config.Volumes)))
}

func (p *planner) stage(index int) (*Stage, error) {
	if s := p.planned[index]; s != nil {
		return s, nil
	}
	text := &p.stages[index]
	s, triggers, err := p.from(index)
	if err != nil {
		return nil, p.at(text.Location, err)
	}
	for _, trigger := range triggers {
		command, err := parseTrigger(trigger)
		if err == nil {
			err = p.follow(s, index, command, Step{Where: p.where(text.Location), Text: "ONBUILD " + summary(trigger)})
		}
		if err != nil {
			return nil, p.at(text.Location, fmt.Errorf("the image's ONBUILD %s: %w", summary(trigger), err))
		}
	}
	s.hasCmd = false
	for _, command := range text.Commands {
		if err := p.follow(s, index, command, Step{Where: p.where(command.Location()), Text: summary(fmt.Sprint(command))}); err != nil {
			return nil, p.at(command.Location(), err)
		}
	}
	p.planned[index], p.order = s, append(p.order, s)
	return s, nil
}

func parseTrigger(trigger string) (instructions.Command, error) {
	tree, err := parser.Parse(strings.NewReader(trigger))
	if err != nil {
		return nil, err
	}
	if len(tree.AST.Children) != 1 {
		return nil, errors.New("it is not one instruction")
	}
	return instructions.ParseCommand(tree.AST.Children[0])
}

// summary fits an instruction on a line.
func summary(text string) string {
	const width = 160
	if runes := []rune(strings.Join(strings.Fields(text), " ")); len(runes) > width {
		return string(runes[:width]) + "..."
	}
	return strings.Join(strings.Fields(text), " ")
}

const defaultPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"

// from starts a stage, and returns the ONBUILD instructions that it must follow first.
func (p *planner) from(index int) (s *Stage, triggers []string, err error) {
	text := &p.stages[index]
	name, err := p.expand(text.BaseName, p.globals)
	platform, platformErr := p.expand(text.Platform, p.globals)
	if err := cmp.Or(err, platformErr); err != nil {
		return nil, nil, err
	}
	if name == "" {
		return nil, nil, fmt.Errorf("%s is empty; declare its variables with ARG before the first FROM", text.BaseName)
	}
	var parent *Stage
	if earlier, ok := instructions.HasStage(p.stages[:index], name); ok {
		parent, err = p.stage(earlier)
	} else {
		parent, err = p.image(name, normalPlatform(cmp.Or(platform, Platform)))
	}
	if err != nil {
		return nil, nil, err
	}
	s = &Stage{Parent: parent, Config: parent.Config, platform: parent.platform, variables: maps.Clone(parent.variables)}
	c := &s.Config
	c.Env, c.Labels, c.ExposedPorts, c.Volumes = slices.Clone(c.Env), maps.Clone(c.Labels), maps.Clone(c.ExposedPorts), maps.Clone(c.Volumes)
	if _, ok := s.variables["PATH"]; !ok {
		s.setEnv("PATH", defaultPath)
	}
	triggers, c.OnBuild = c.OnBuild, nil
	return s, triggers, p.count(s)
}

func (p *planner) image(name, platform string) (*Stage, error) {
	if s := p.images[[2]string{name, platform}]; s != nil {
		return s, nil
	}
	if rootfs.IsLocal(name) {
		return nil, fmt.Errorf("a Dockerfile cannot name the local image %s; make a template of it with --image, and name that", name)
	}
	s := &Stage{platform: platform, variables: variables{}}
	if name != "scratch" {
		var err error
		if s.Image, err = p.resolve(name, platform); err != nil {
			return nil, lookupError{err}
		}
		s.Config = s.Image.Config
		config, err := json.Marshal(s.Config)
		if err := cmp.Or(err, p.spend(len(config))); err != nil {
			return nil, err
		}
	}
	for _, variable := range s.Config.Env {
		key, value, _ := strings.Cut(variable, "=")
		s.variables[key] = value
	}
	p.images[[2]string{name, platform}], p.order = s, append(p.order, s)
	return s, p.count(s)
}

// source finds what --from names, for a step of the stage at index. Nil is the context.
func (p *planner) source(name string, index int) (*Stage, error) {
	if name == "" {
		return nil, nil
	}
	if strings.Contains(name, "$") {
		return nil, fmt.Errorf("--from takes no variables; add `FROM %s AS NAME` above, and use NAME", name)
	}
	other, isStage := instructions.HasStage(p.stages, name)
	if number, err := strconv.Atoi(name); err == nil {
		other, isStage = number, true
	}
	switch {
	case !isStage:
		return p.image(name, Platform)
	case other < 0 || other >= index:
		return nil, fmt.Errorf("--from=%s must name an earlier stage", name)
	}
	return p.stage(other)
}
