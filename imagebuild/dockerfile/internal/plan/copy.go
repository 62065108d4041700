package plan

import (
	"cmp"
	"errors"
	"fmt"
	"net/url"
	"path"
	"regexp"
	"strings"

	"github.com/moby/buildkit/frontend/dockerfile/instructions"

	"github.com/kilnvm/kiln/imagebuild/dockerfile/internal/files"
)

// A Step is an instruction that changes files. It has either Copy or Run.
type Step struct {
	Where string // FILE:LINE
	Text  string
	Copy  *Copy
	Run   *Run
}

// A Copy is a COPY or an ADD. With no source, it is the making of a WORKDIR.
type Copy struct {
	// From has the paths among the sources. Nil is the context.
	From    *Stage `json:"-"`
	Sources []Source
	// Dest is absolute. A final slash makes it a folder.
	Dest         string
	Chown, Chmod string
}

// A Source has a path, a URL, or a heredoc's content.
type Source struct {
	files.Selection
	URL, Checksum string
	Content       *string
	// Name is the file's, for a URL or a heredoc.
	Name string
	// Unpack replaces an archive with its contents.
	Unpack bool
}

func newCopy(s *Stage, c instructions.SourcesAndDest, chown, chmod string) (*Copy, error) {
	step := &Copy{Dest: s.absolute(c.DestPath), Chown: chown, Chmod: chmod}
	if _, last := path.Split(c.DestPath); last == "" || last == "." {
		step.Dest += "/"
	}
	for _, heredoc := range c.SourceContents {
		step.Sources = append(step.Sources, Source{Content: &heredoc.Data, Name: path.Base(heredoc.Path)})
	}
	_, err := files.ParseMode(chmod)
	return step, err
}

var (
	webURL = regexp.MustCompile(`^https?://`)
	gitURL = regexp.MustCompile(`^(git://|ssh://|git@[^/]+:|https?://[^?#]*\.git([?#]|$))`)
	sha256 = regexp.MustCompile(`^sha256:[0-9a-f]{64}$`)
)

// copy treats --link as the hint that it is: every COPY is a layer of its own anyway.
func (p *planner) copy(s *Stage, index int, c *instructions.CopyCommand) (*Copy, error) {
	step, err := newCopy(s, c.SourcesAndDest, c.Chown, c.Chmod)
	if err != nil {
		return nil, err
	}
	for _, name := range c.SourcePaths {
		if webURL.MatchString(name) {
			return nil, errors.New("COPY cannot fetch a URL; use ADD")
		}
		source := Source{Selection: files.Selection{Pattern: name, Parents: c.Parents, Exclude: c.ExcludePatterns}}
		if err := source.Check(); err != nil {
			return nil, err
		}
		step.Sources = append(step.Sources, source)
	}
	step.From, err = p.source(c.From, index)
	return step, err
}

func add(s *Stage, c *instructions.AddCommand) (*Copy, error) {
	step, err := newCopy(s, c.SourcesAndDest, c.Chown, c.Chmod)
	if err != nil {
		return nil, err
	}
	for _, name := range c.SourcePaths {
		source := Source{Checksum: c.Checksum}
		switch {
		case gitURL.MatchString(name):
			return nil, errors.New("ADD of a Git repository is not supported; use RUN git clone")
		case c.Checksum != "" && (len(c.SourcePaths) > 1 || !webURL.MatchString(name) || !sha256.MatchString(c.Checksum)):
			return nil, errors.New("--checksum takes sha256: and 64 hexadecimal digits, and is for a single URL")
		case webURL.MatchString(name):
			u, err := url.Parse(name)
			if err != nil {
				return nil, fmt.Errorf("a URL is malformed: %w", errors.Unwrap(err))
			}
			source.URL, source.Name = name, cmp.Or(strings.Trim(path.Base(path.Clean("/"+u.Path)), "/"), "__unnamed__")
		default:
			source.Selection, source.Unpack = files.Selection{Pattern: name, Exclude: c.ExcludePatterns}, true
			if err := source.Check(); err != nil {
				return nil, err
			}
		}
		if c.Unpack != nil {
			source.Unpack = *c.Unpack
		}
		step.Sources = append(step.Sources, source)
	}
	return step, nil
}
