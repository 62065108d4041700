// Package transfer moves things between this machine and a node: files to and from
// sandboxes and volumes, by the rules of `docker cp`, and images for templates.
package transfer

import (
	"bufio"
	"bytes"
	"cmp"
	"compress/gzip"
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"strings"

	"github.com/kilnvm/kiln/api"
)

// Place is one side of a copy.
type Place struct {
	Sandbox string // or volume; empty for this machine
	Path    string // as written, since its ending matters
}

func (p Place) String() string {
	if p.Sandbox == "" {
		return p.Path
	}
	return p.Sandbox + ":" + p.Path
}

// wantsFolder reports whether the path is written so that it can only be a folder's.
func (p Place) wantsFolder() bool { return strings.HasSuffix(p.Path, "/") || p.WantsContents() }

// WantsContents reports whether the path has no name of its own to be copied under.
func (p Place) WantsContents() bool {
	base := path.Base(p.Path)
	return base == "." || base == ".." || base == "/"
}

// ParsePlaces reads a source and a destination, of which exactly one is ID:PATH.
// A relative path in a sandbox starts at its working folder.
func ParsePlaces(source, destination string) (from, to Place, err error) {
	return parsePlaces(source, destination, "sandbox, written ID:PATH", "sandboxes, use: kiln cp A:PATH - | kiln cp - B:DIR")
}

// ParseVolumePlaces is ParsePlaces for NAME:PATH.
func ParseVolumePlaces(source, destination string) (from, to Place, err error) {
	return parsePlaces(source, destination, "volume, written NAME:PATH", "volumes, use: kiln volume cp A:PATH - | kiln volume cp - B:DIR")
}

func parsePlaces(source, destination, one, between string) (from, to Place, err error) {
	from, to = parsePlace(source), parsePlace(destination)
	switch {
	case from.Path == "" || to.Path == "":
		err = errors.New("a path is empty")
	case from.Sandbox == "" && to.Sandbox == "":
		err = errors.New("one side must be in a " + one)
	case from.Sandbox != "" && to.Sandbox != "":
		err = errors.New("one side must be local; between " + between)
	}
	return from, to, err
}

func parsePlace(text string) Place {
	sandbox, inside, ok := strings.Cut(text, ":")
	if !ok || sandbox == "" || strings.ContainsAny(sandbox, "/.") {
		return Place{Path: text}
	}
	return Place{Sandbox: sandbox, Path: inside}
}

// Options adjust Copy.
type Options struct {
	FollowLink bool   // in the source's last element
	User       string // in the sandbox; empty for the image's
	In         io.Reader
	Out        io.Writer    // In and Out stand for the path "-"
	Warn       func(string) // hears of each file that is left out
}

// Copy copies a file or a tree between two places that ParsePlaces returned.
func Copy(ctx context.Context, c *api.Client, from, to Place, o Options) error {
	id := cmp.Or(from.Sandbox, to.Sandbox)
	return remote{sandboxFiles{c, id, api.AsUser(o.User)}, id}.copy(ctx, from, to, o)
}

// CopyVolume is Copy for places that ParseVolumePlaces returned.
func CopyVolume(ctx context.Context, c *api.Client, from, to Place, o Options) error {
	name := cmp.Or(from.Sandbox, to.Sandbox)
	return remote{volumeFiles{c, name, api.AsUser(o.User)}, name}.copy(ctx, from, to, o)
}

func (s remote) copy(ctx context.Context, from, to Place, o Options) error {
	switch {
	case from.Sandbox != "":
		return s.download(ctx, from, to, o)
	case from.Path == "-":
		return s.uploadStream(ctx, o.In, to)
	}
	return s.upload(ctx, from, to, o)
}

// kind is what stands at a path.
type kind int

const (
	missing kind = iota
	folder
	other
)

func kindOf(isFolder bool) kind {
	if isFolder {
		return folder
	}
	return other
}

// plan applies the rules. It returns the name that the source takes inside the
// destination ("." for a folder's contents), or "" if it takes the destination's place.
func plan(from Place, source kind, to Place, destination kind) (inside string, err error) {
	switch {
	case source != folder && from.wantsFolder():
		return "", fmt.Errorf("%s is not a folder", from)
	case destination == folder && from.WantsContents():
		return ".", nil
	case destination == folder:
		return path.Base(from.Path), nil
	case destination == other && source == folder:
		return "", fmt.Errorf("cannot copy the folder %s onto the file %s", from, to)
	case destination == other && to.wantsFolder():
		return "", fmt.Errorf("%s is not a folder", to)
	case source != folder && to.wantsFolder():
		return "", noFolder(to)
	}
	return "", nil
}

func noFolder(p Place) error { return fmt.Errorf("the folder %s does not exist; make it first", p) }

// A remote is the side of a copy that is not this machine.
type remote struct {
	files
	id string
}

// stat returns what is at name and, if follow led there through links, its real name.
func (s remote) stat(ctx context.Context, name string, follow bool) (string, kind, error) {
	const maxLinks = 40
	name = path.Clean(name)
	for range maxLinks {
		target, isFolder, err := s.lstat(ctx, name)
		switch {
		case api.CodeOf(err) == api.CodeFileNotFound:
			return name, missing, nil
		case err != nil:
			return "", missing, err
		case target == "":
			return name, kindOf(isFolder), nil
		case !follow:
			return name, other, nil
		case path.IsAbs(target):
			name = path.Clean(target)
		default:
			name = path.Join(path.Dir(name), target)
		}
	}
	return "", missing, fmt.Errorf("%s:%s leads through too many symbolic links", s.id, name)
}

func (s remote) download(ctx context.Context, from, to Place, o Options) error {
	source, sourceKind, err := s.stat(ctx, from.Path, o.FollowLink || from.wantsFolder())
	if err != nil {
		return err
	}
	if sourceKind == missing {
		return fmt.Errorf("%s does not exist", from)
	}
	// The tar stream is like a folder that exists. A local link counts only if it
	// leads to a folder; any other is replaced, as an earlier copy may have made it.
	destinationKind := folder
	if to.Path != "-" {
		info, err := os.Stat(filepath.Clean(to.Path))
		if destinationKind = missing; err == nil {
			destinationKind = kindOf(info.IsDir())
		} else if !errors.Is(err, fs.ErrNotExist) {
			return err
		}
	}
	dir := to.Path
	name, err := plan(from, sourceKind, to, destinationKind)
	if err != nil {
		return err
	}
	if name == "" {
		dir, name = filepath.Dir(filepath.Clean(to.Path)), filepath.Base(filepath.Clean(to.Path))
		if _, err := os.Stat(dir); errors.Is(err, fs.ErrNotExist) {
			return noFolder(Place{Path: dir})
		}
	}
	archive, err := s.readArchive(ctx, source)
	if err != nil {
		return err
	}
	defer archive.Close()
	if to.Path == "-" {
		err = repack(o.Out, archive, name)
	} else {
		err = unpack(archive, dir, name, o.Warn)
	}
	if err != nil {
		return fmt.Errorf("copy %s: %w", from, err)
	}
	return nil
}

func (s remote) upload(ctx context.Context, from, to Place, o Options) (err error) {
	source := from.Path
	if o.FollowLink || from.wantsFolder() {
		if source, err = filepath.EvalSymlinks(source); err != nil {
			return fmt.Errorf("copy %s: %w", from, err)
		}
	}
	info, err := os.Lstat(source)
	if err != nil {
		return err
	}
	dir, destinationKind, err := s.stat(ctx, to.Path, true)
	if err != nil {
		return err
	}
	name, err := plan(from, kindOf(info.IsDir()), to, destinationKind)
	if err != nil {
		return err
	}
	if name == "" {
		name = path.Base(dir)
		if dir, err = s.folder(ctx, path.Dir(dir)); err != nil {
			return err
		}
	}
	return pipe(
		func(w io.Writer) error { return pack(w, source, name, o.Warn) },
		func(archive io.Reader) error { return s.writeArchive(ctx, dir, archive) })
}

func (s remote) uploadStream(ctx context.Context, in io.Reader, to Place) error {
	dir, err := s.folder(ctx, to.Path)
	if err != nil {
		return err
	}
	return s.writeArchive(ctx, dir, &gunzipped{in: bufio.NewReader(in)})
}

// folder returns the real name of a folder that must exist.
func (s remote) folder(ctx context.Context, name string) (string, error) {
	dir, found, err := s.stat(ctx, name, true)
	switch {
	case err != nil:
		return "", err
	case found == missing:
		return "", noFolder(Place{s.id, name})
	case found == other:
		return "", fmt.Errorf("%s is not a folder", Place{s.id, name})
	}
	return dir, nil
}

// gunzipped decompresses a stream if its first bytes say that it is gzip.
type gunzipped struct {
	in    *bufio.Reader
	plain io.Reader
}

func (g *gunzipped) Read(p []byte) (int, error) {
	if g.plain == nil {
		if magic, _ := g.in.Peek(2); !bytes.Equal(magic, []byte{0x1f, 0x8b}) {
			g.plain = g.in
		} else if plain, err := gzip.NewReader(g.in); err == nil {
			g.plain = plain
		} else {
			return 0, err
		}
	}
	return g.plain.Read(p)
}

// pipe has consume read what produce writes, and returns the error that came first.
func pipe(produce func(io.Writer) error, consume func(io.Reader) error) error {
	r, w := io.Pipe()
	produced := make(chan error, 1)
	go func() {
		buffered := bufio.NewWriterSize(w, 256<<10)
		err := produce(buffered)
		if err == nil {
			err = buffered.Flush()
		}
		produced <- err
		w.CloseWithError(err)
	}()
	err := consume(r)
	select {
	case failure := <-produced:
		return cmp.Or(failure, err)
	default:
		r.Close()
		<-produced
		return err
	}
}
