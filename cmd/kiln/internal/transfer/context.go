package transfer

import (
	"archive/tar"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/moby/patternmatcher"
	"github.com/moby/patternmatcher/ignorefile"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/textfile"
)

// A Context is a folder to build from.
type Context struct {
	Dir string
	// File is the Dockerfile's path, "-" for standard input, or empty for the one in Dir.
	File string
}

// dockerfile returns the path and the text.
func (c Context) dockerfile(stdin io.Reader) (file, text string, err error) {
	if info, err := os.Stat(c.Dir); err != nil {
		return "", "", err
	} else if !info.IsDir() {
		return "", "", fmt.Errorf("%s is not a folder; give the context, and name a Dockerfile with -f", c.Dir)
	}
	for _, name := range []string{"Dockerfile", "dockerfile", "Containerfile"} {
		if _, err := os.Stat(filepath.Join(c.Dir, name)); err == nil && c.File == "" {
			c.File = filepath.Join(c.Dir, name)
		}
	}
	if c.File == "" {
		return "", "", fmt.Errorf("there is no Dockerfile in %s; name one with -f", c.Dir)
	}
	content, err := ReadSmall(c.File, stdin, 1<<20)
	return c.File, string(textfile.Decode(content)), err
}

// ReadSmall reads a file, or for "-" stdin, of up to limit bytes.
func ReadSmall(file string, stdin io.Reader, limit int64) ([]byte, error) {
	if file != "-" {
		f, err := os.Open(file)
		if err != nil {
			return nil, err
		}
		defer f.Close()
		stdin = f
	}
	content, err := io.ReadAll(io.LimitReader(stdin, limit+1))
	if int64(len(content)) > limit {
		return nil, fmt.Errorf("%s is larger than the limit of %d KiB", file, limit>>10)
	}
	return content, err
}

// ignored reads the Dockerfile's own list of what to leave out, or else the folder's.
func (c Context) ignored(dockerfile string) (*patternmatcher.PatternMatcher, error) {
	for _, file := range []string{dockerfile + ".dockerignore", filepath.Join(c.Dir, ".dockerignore")} {
		content, err := textfile.Read(file)
		if errors.Is(err, fs.ErrNotExist) {
			continue
		} else if err != nil {
			return nil, err
		}
		// No pattern would match, and so all that was meant to stay here would be sent.
		if slices.Contains(content, 0) {
			return nil, fmt.Errorf("%s is not text, or is UTF-16; save it as UTF-8", file)
		}
		patterns, err := ignorefile.ReadAll(strings.NewReader(string(content)))
		var matcher *patternmatcher.PatternMatcher
		if err == nil {
			matcher, err = patternmatcher.New(patterns)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", file, err)
		}
		return matcher, nil
	}
	return patternmatcher.New(nil)
}

// pack writes the folder's contents, but for what is ignored.
func (c Context) pack(w io.Writer, ignored *patternmatcher.PatternMatcher) error {
	p := packer{archive: tar.NewWriter(w), linked: map[inode]string{}, xattrs: true}
	// An ignored folder is sent after all, once something in it is.
	var held []string
	var walk func(dir string) error
	walk = func(dir string) error {
		entries, err := os.ReadDir(filepath.Join(c.Dir, dir))
		if err != nil {
			return fmt.Errorf("%w; make it readable, or list it in .dockerignore", err)
		}
		for _, entry := range entries {
			name := path.Join(dir, entry.Name())
			skip, err := ignored.MatchesOrParentMatches(name)
			if err != nil {
				return fmt.Errorf(".dockerignore: %w", err)
			}
			if entry.Type()&^(fs.ModeDir|fs.ModeSymlink) != 0 || skip && (!entry.IsDir() || !mayHoldException(ignored, name)) {
				continue
			}
			if held = append(held, name); !skip {
				for _, name := range held {
					if err := p.add(filepath.Join(c.Dir, name), name); err != nil {
						return err
					}
				}
				held = nil
			}
			if entry.IsDir() {
				if err := walk(name); err != nil {
					return err
				}
				held = held[:max(len(held)-1, 0)]
			}
		}
		return nil
	}
	if err := walk(""); err != nil {
		return err
	}
	return p.archive.Close()
}

// mayHoldException reports whether a pattern with "!" could match something in dir.
func mayHoldException(ignored *patternmatcher.PatternMatcher, dir string) bool {
	return slices.ContainsFunc(ignored.Patterns(), func(p *patternmatcher.Pattern) bool {
		fixed := p.String()
		if i := strings.IndexAny(fixed, `*?[\`); i >= 0 {
			fixed = fixed[:i]
			return p.Exclusion() && (strings.HasPrefix(fixed, dir+"/") || strings.HasPrefix(dir+"/", fixed))
		}
		return p.Exclusion() && strings.HasPrefix(fixed, dir+"/")
	})
}

// imageXattrs returns a file's capabilities and user attributes, as PAX records. The
// others, such as SELinux labels, belong to this machine.
func imageXattrs(file string) (records map[string]string) {
	size, _ := unix.Llistxattr(file, nil)
	if size <= 0 {
		return nil
	}
	records, buffer := map[string]string{}, make([]byte, 64<<10)
	size, _ = unix.Llistxattr(file, buffer)
	for name := range strings.SplitSeq(string(buffer[:max(size, 0)]), "\x00") {
		if name != "security.capability" && !strings.HasPrefix(name, "user.") || strings.Contains(name, "=") {
			continue
		}
		if size, err := unix.Lgetxattr(file, name, buffer); err == nil {
			records["SCHILY.xattr."+name] = string(buffer[:size])
		}
	}
	return records
}
