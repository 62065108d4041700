// Package files does what COPY and ADD do, between trees that are in memory: it picks
// files from one, and writes the layer that puts them into another. Links lead only
// to somewhere else in their own tree.
package files

import (
	"archive/tar"
	"context"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"path"
	"strings"

	"github.com/moby/patternmatcher"

	"github.com/kilnvm/kiln/rootfs"
)

// A Selection is one source of a COPY.
type Selection struct {
	// Pattern is a path, with wildcards unless Literal.
	Pattern string
	Literal bool
	// Parents keeps the folders that lead to a file, from the top or from a "/./".
	Parents bool
	Exclude []string
}

// An Item is a file or folder to copy.
type Item struct {
	Name string
	File *rootfs.File
	Open func(*rootfs.File) io.Reader
	// Unowned makes all of it root's.
	Unowned bool

	include, exclude *patternmatcher.PatternMatcher // either may be nil
}

// Check says what is wrong with the patterns.
func (s Selection) Check() error {
	_, err := patternmatcher.New(s.Exclude)
	if err == nil {
		_, err = path.Match(s.Pattern, "")
	}
	if err != nil {
		return fmt.Errorf("%q, or what it excludes, is no valid pattern: %w", s.Pattern, err)
	}
	return nil
}

func hasWildcards(pattern string) bool { return strings.ContainsAny(pattern, "*?[") }

// Select returns what the selection names in tree. Only a wildcard may name nothing;
// otherwise the error matches fs.ErrNotExist.
func (s Selection) Select(tree *rootfs.Tree) (items []Item, err error) {
	v := view{root: tree.Root()}
	item := Item{Open: tree.Open}
	if len(s.Exclude) > 0 {
		if item.exclude, err = patternmatcher.New(s.Exclude); err != nil {
			return nil, err
		}
	}
	pattern := path.Clean("/" + s.Pattern)
	names := []string{pattern}
	if !s.Literal && hasWildcards(pattern) {
		names = nil
	} else if _, f, err := v.resolve(pattern); err != nil || f == nil {
		return nil, errors.Join(err, missing(s.Pattern))
	}
	if s.Parents {
		top, below, ok := strings.Cut(s.Pattern, "/./")
		if !ok {
			top, below = "", s.Pattern
		}
		if pattern, below = path.Clean("/"+top), path.Clean("/" + below)[1:]; below != "" {
			if item.include, err = patternmatcher.New([]string{below}); err != nil {
				return nil, err
			}
		}
		names = nil
	}
	if names == nil {
		if names, err = v.glob(pattern); err != nil {
			return nil, err
		}
	}
	for _, name := range names {
		if _, item.File, err = v.resolve(name); err != nil {
			return nil, err
		} else if item.File == nil {
			return nil, missing(name)
		}
		if item.Name = path.Base(name); isDir(item.File) || !matches(item.exclude, item.Name) {
			items = append(items, item)
		}
	}
	return items, nil
}

type missing string

func (m missing) Error() string      { return fmt.Sprintf("there is no %.200q", string(m)) }
func (missing) Is(target error) bool { return target == fs.ErrNotExist }

func isDir(f *rootfs.File) bool { return f != nil && f.Type == tar.TypeDir }

func matches(m *patternmatcher.PatternMatcher, name string) bool {
	if m == nil {
		return false
	}
	matched, _ := m.MatchesOrParentMatches(name)
	return matched
}

// walk visits what is to be copied of a folder, each folder before its contents, by
// names relative to the item. A file is visited under the empty name.
func (it Item) walk(visit func(name string, f *rootfs.File) error) error {
	if !isDir(it.File) {
		return visit("", it.File)
	}
	var below func(dir string, f *rootfs.File, reveal func() error) error
	below = func(dir string, f *rootfs.File, reveal func() error) error {
		for _, base := range f.Names() {
			name, child, shown := path.Join(dir, base), f.Child(base), false
			// A folder that is not wanted itself comes along once something in it is.
			show := func() error {
				if shown {
					return nil
				}
				if err := reveal(); err != nil {
					return err
				}
				shown = true
				return visit(name, child)
			}
			var err error
			if (it.include == nil || matches(it.include, name)) && !matches(it.exclude, name) {
				err = show()
			}
			if err == nil && isDir(child) {
				err = below(name, child, show)
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	return below("", it.File, func() error { return nil })
}

// Digest stands for all that is copied of the items, but for their times.
func Digest(ctx context.Context, items []Item) (string, error) {
	sum, buffer := sha256.New(), make([]byte, 64<<10)
	for _, it := range items {
		seen := map[*rootfs.File]string{}
		fmt.Fprintf(sum, "item %q %c\n", it.Name, it.File.Type)
		err := it.walk(func(name string, f *rootfs.File) error {
			if first, ok := seen[f]; ok {
				fmt.Fprintf(sum, "link %q %q\n", name, first)
				return nil
			}
			seen[f] = name
			h := it.header(name, f)
			fmt.Fprintf(sum, "%q %c %o %d:%d %d:%d %q %q %d\n", name, f.Type, f.Mode, h.Uid, h.Gid, f.Major, f.Minor, f.Target, f.Xattrs, f.Size)
			if f.Holes != nil {
				fmt.Fprintln(sum, f.Holes.Data)
			}
			if f.Size > 0 {
				if _, err := io.CopyBuffer(sum, f.Data(it.Open(f)), buffer); err != nil {
					return err
				}
			}
			return ctx.Err()
		})
		if err != nil {
			return "", err
		}
	}
	return fmt.Sprintf("%x", sum.Sum(nil)), nil
}
