package files

import (
	"archive/tar"
	"fmt"
	"path"
	"strings"

	"github.com/kilnvm/kiln/rootfs"
)

// Linux's limit, and ours.
const (
	maxLinks   = 40
	maxMatches = 100_000
)

// A view is a tree as it will be once a layer that is being written has been applied.
type view struct {
	root    *rootfs.File
	written map[string]*rootfs.File // by absolute paths that lead through no link
}

// at returns what is at a path that leads through no link, or nil.
func (v view) at(name string) *rootfs.File {
	if f, ok := v.written[name]; ok {
		return f
	}
	f := v.root
	for part := range strings.SplitSeq(name, "/") {
		if part != "" && f != nil {
			f = f.Child(part)
		}
	}
	return f
}

// resolve follows all the links in a path, and returns where they lead and what is there.
func (v view) resolve(name string) (string, *rootfs.File, error) {
	reached, rest := "/", strings.Split(name, "/")
	for links := 0; len(rest) > 0; {
		next := path.Join(reached, rest[0])
		rest = rest[1:]
		if f := v.at(next); f == nil || f.Type != tar.TypeSymlink {
			reached = next
		} else if links, rest = links+1, append(strings.Split(f.Target, "/"), rest...); path.IsAbs(f.Target) {
			reached = "/"
		}
		if links > maxLinks || len(reached) > 4095 {
			return "", nil, fmt.Errorf("%.200q is too long, or leads through a loop of symbolic links", name)
		}
	}
	return reached, v.at(reached), nil
}

// glob returns the paths that match an absolute pattern, in order.
func (v view) glob(pattern string) ([]string, error) {
	found := []string{"/"}
	for part := range strings.FieldsFuncSeq(pattern, func(r rune) bool { return r == '/' }) {
		var next []string
		for _, name := range found {
			_, dir, err := v.resolve(name)
			if err != nil || !isDir(dir) {
				continue
			}
			for _, child := range dir.Names() {
				if matched, _ := path.Match(part, child); matched {
					next = append(next, path.Join(name, child))
				}
			}
			if len(next) > maxMatches {
				return nil, fmt.Errorf("%.200q matches more than %d files; copy their folder instead", pattern, maxMatches)
			}
		}
		found = next
	}
	return found, nil
}
