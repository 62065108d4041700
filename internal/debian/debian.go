// Package debian reads single packages from a Debian mirror. It needs neither
// root nor apt, so it works on any Linux host.
//
// Trust runs as it does in apt: the signed InRelease file lists the digest of
// the package index, which lists the digest of each package. Nothing is
// unpacked before its digest has been checked.
package debian

import (
	"bufio"
	"bytes"
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net/textproto"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"pault.ag/go/debian/version"

	"github.com/kilnvm/kiln/internal/debian/download"
	"github.com/kilnvm/kiln/internal/decompress"
)

const (
	// Suite is the Debian release that Kiln's kernels and default image come from.
	Suite = "trixie"
	// PublicMirror is used unless KILN_DEBIAN_MIRROR names another.
	PublicMirror = "https://deb.debian.org/debian"
)

// MirrorURL returns the URL of the mirror to use.
func MirrorURL() string {
	return strings.TrimRight(cmp.Or(strings.TrimSpace(os.Getenv("KILN_DEBIAN_MIRROR")), PublicMirror), "/")
}

// A Mirror serves the main component of Suite, for one architecture.
type Mirror struct {
	url      string
	scratch  string
	progress func(string)
	index    []byte
}

// Open fetches and verifies the mirror's package index for the Debian
// architecture arch. Downloads pass through the folder scratch and leave
// nothing in it. progress may be nil.
func Open(ctx context.Context, arch, scratch string, progress func(line string)) (*Mirror, error) {
	if progress == nil {
		progress = func(string) {}
	}
	m := &Mirror{url: MirrorURL(), scratch: scratch, progress: progress}
	if err := m.loadIndex(ctx, arch); err != nil {
		return nil, fmt.Errorf("read Debian's package index: %w; KILN_DEBIAN_MIRROR selects another mirror", err)
	}
	return m, nil
}

func (m *Mirror) loadIndex(ctx context.Context, arch string) error {
	dist := m.url + "/dists/" + Suite + "/"
	signed, err := download.Bytes(ctx, m.scratch, download.Request{URL: dist + "InRelease", MaxSize: 16 << 20, Progress: m.progress})
	if err != nil {
		return err
	}
	release, err := m.verifyRelease(signed)
	if err != nil {
		return err
	}
	name, req, err := findIndex(release, arch)
	if err != nil {
		return err
	}
	req.Progress = m.progress
	// An index's digest names it even while the mirror is being updated.
	req.URL = dist + path.Dir(name) + "/by-hash/SHA256/" + req.SHA256
	f, err := download.File(ctx, m.scratch, req)
	if errors.Is(err, download.ErrNotFound) {
		req.URL = dist + name
		f, err = download.File(ctx, m.scratch, req)
	}
	if err != nil {
		return err
	}
	defer f.Close()
	r, err := decompress.NewReader(f)
	if err != nil {
		return err
	}
	defer r.Close()
	index := bytes.NewBufferString("\n") // so that every field follows a newline
	if _, err := io.Copy(index, r); err != nil {
		return fmt.Errorf("unpack %s: %w", name, err)
	}
	m.index = index.Bytes()
	return nil
}

// findIndex looks up the package index in a release file. It prefers gzip,
// which is a third larger than xz and several times quicker to unpack.
func findIndex(release stanza, arch string) (string, download.Request, error) {
	for _, ext := range []string{".gz", ".xz"} {
		name := "main/binary-" + arch + "/Packages" + ext
		for f := range slices.Chunk(strings.Fields(release.Get("SHA256")), 3) {
			if len(f) == 3 && f[2] == name {
				size, err := strconv.ParseInt(f[1], 10, 64)
				return name, download.Request{SHA256: f[0], MaxSize: size}, err
			}
		}
	}
	return "", download.Request{}, fmt.Errorf("InRelease lists no package index for %s", arch)
}

// A Package is an entry of the index.
type Package struct {
	Name, Version string
	// Depends holds the name of each dependency, or of its first alternative.
	Depends []string
	// Filename, Size and SHA256 describe the .deb file.
	Filename string
	Size     int64
	SHA256   string
}

// Package returns the newest version of the named package.
func (m *Mirror) Package(name string) (Package, error) {
	var newest stanza
	var highest version.Version
	key := []byte("\nPackage: " + name + "\n")
	for rest := m.index; ; {
		i := bytes.Index(rest, key)
		if i < 0 {
			break
		}
		s := parseStanza(rest[i+1:])
		rest = rest[i+len(key):]
		if v, err := version.Parse(s.Get("Version")); err == nil && (newest == nil || version.Compare(v, highest) > 0) {
			newest, highest = s, v
		}
	}
	if newest == nil {
		return Package{}, fmt.Errorf("the mirror has no package %s in Debian %s", name, Suite)
	}
	p := Package{Name: name, Version: newest.Get("Version"), Filename: newest.Get("Filename"), SHA256: newest.Get("SHA256")}
	p.Size, _ = strconv.ParseInt(newest.Get("Size"), 10, 64)
	if p.Filename == "" || p.Size <= 0 || len(p.SHA256) != 64 {
		return Package{}, fmt.Errorf("the mirror's index lacks the file name, size or SHA-256 of %s", name)
	}
	for dep := range strings.SplitSeq(newest.Get("Depends"), ",") {
		if words := strings.Fields(dep); len(words) > 0 {
			p.Depends = append(p.Depends, words[0])
		}
	}
	return p, nil
}

// A stanza is one paragraph of a control file, which has the syntax of a mail header.
// Continuation lines are joined by spaces.
type stanza = textproto.MIMEHeader

// parseStanza returns the fields up to the first blank or malformed line. Callers check
// that those which they need are there.
func parseStanza(text []byte) stanza {
	fields, _ := textproto.NewReader(bufio.NewReader(bytes.NewReader(text))).ReadMIMEHeader()
	return fields
}
