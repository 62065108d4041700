package bootslot

import (
	"archive/tar"
	"crypto/ed25519"
	"crypto/sha256"
	"encoding/hex"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"regexp"
	"slices"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/hostinfo"
)

// A bundle is a tar archive of these members, in this order, so that a host can
// judge it from its first kilobytes and needs no room for the rest.
const (
	manifestMember  = "manifest.json"
	signatureMember = "manifest.sig" // Ed25519, of the manifest's bytes
	kernelMember    = "boot.efi"     // the unified kernel image
	rootMember      = "root.img"     // erofs, and then its verity tree

	bundleFormat = 1
	maxManifest  = 64 << 10
)

// A Release describes what is in a slot or a bundle.
type Release struct {
	Version string `json:"version"`
	// StateFormat is the format of the node's database.
	StateFormat int `json:"state_format"`
	// Firecracker, SnapshotFormat and HostKernel are as a platform has them.
	Firecracker    string `json:"firecracker"`
	SnapshotFormat string `json:"snapshot_format"`
	HostKernel     string `json:"host_kernel"`
	GuestKernel    string `json:"guest_kernel"`
	RootHash       string `json:"root_hash"`
	// Sentinel says that it leaves a snapshot for the next release's trial, and restores the last
	// one's in its own.
	Sentinel bool `json:"sentinel,omitempty"`
}

// Restores reports whether a host that goes from one release to another stays only if the memory
// that it has saved restores. Without a sentinel, that is known only of the same series of kernel.
func (r Release) Restores(from Release) bool {
	return r.HostKernel == from.HostKernel || r.Sentinel && from.Sentinel && hostinfo.OlderSeries(from.HostKernel, r.HostKernel)
}

var versionPattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._+~-]{0,63}$`)

// CheckVersion refuses a version that cannot stand in a file name, a boot entry
// and os-release.
func CheckVersion(version string) error {
	if !versionPattern.MatchString(version) {
		return fmt.Errorf("%q is not a version; use up to 64 letters, digits and . _ + ~ -, such as 2026.3", version)
	}
	return nil
}

type manifest struct {
	Format  int     `json:"format"`
	Release Release `json:"release"`
	Kernel  part    `json:"kernel"`
	Root    part    `json:"root"`
}

type part struct {
	Size   int64  `json:"size"`
	SHA256 string `json:"sha256"`
}

// WriteBundle writes the signed bundle of a unified kernel image and its root,
// which are given as paths.
func WriteBundle(w io.Writer, key ed25519.PrivateKey, r Release, kernel, root string) (err error) {
	m := manifest{Format: bundleFormat, Release: r}
	if m.Kernel, err = copyFile(io.Discard, kernel); err != nil {
		return err
	}
	if m.Root, err = copyFile(io.Discard, root); err != nil {
		return err
	}
	text, err := json.MarshalIndent(m, "", "  ")
	if err != nil {
		return err
	}
	archive := tar.NewWriter(w)
	for _, member := range []struct {
		name    string
		size    int64
		content []byte
		path    string
	}{
		{name: manifestMember, size: int64(len(text)), content: text},
		{name: signatureMember, size: ed25519.SignatureSize, content: ed25519.Sign(key, text)},
		{name: kernelMember, size: m.Kernel.Size, path: kernel},
		{name: rootMember, size: m.Root.Size, path: root},
	} {
		if err := archive.WriteHeader(&tar.Header{Name: member.name, Mode: 0o644, Size: member.size}); err != nil {
			return err
		}
		if member.path == "" {
			_, err = archive.Write(member.content)
		} else {
			_, err = copyFile(archive, member.path)
		}
		if err != nil {
			return err
		}
	}
	return archive.Close()
}

func copyFile(w io.Writer, path string) (part, error) {
	f, err := os.Open(path)
	if err != nil {
		return part{}, err
	}
	defer f.Close()
	return copyHashing(w, f)
}

func copyHashing(w io.Writer, r io.Reader) (part, error) {
	sum := sha256.New()
	size, err := io.CopyBuffer(io.MultiWriter(w, sum), struct{ io.Reader }{r}, make([]byte, 1<<20))
	return part{Size: size, SHA256: hex.EncodeToString(sum.Sum(nil))}, err
}

// A bundle is a stream whose manifest has been verified.
type bundle struct {
	manifest
	archive *tar.Reader
}

func refuse(format string, args ...any) error {
	return api.Errorf(api.CodeInvalidRequest, format, args...)
}

func openBundle(r io.Reader, keys []ed25519.PublicKey) (*bundle, error) {
	b := &bundle{archive: tar.NewReader(r)}
	text, err := b.readSmall(manifestMember)
	if err != nil {
		return nil, err
	}
	signature, err := b.readSmall(signatureMember)
	if err != nil {
		return nil, err
	}
	if !slices.ContainsFunc(keys, func(key ed25519.PublicKey) bool { return ed25519.Verify(key, text, signature) }) {
		return nil, refuse("the bundle's signature is not from a key that this host trusts; build it with the signing key of the running image")
	}
	if err := b.parse(text); err != nil {
		return nil, err
	}
	return b, nil
}

// Describe returns the release that a bundle says it holds. Only a host can tell
// whether it is signed.
func Describe(r io.Reader) (Release, error) {
	b := &bundle{archive: tar.NewReader(r)}
	text, err := b.readSmall(manifestMember)
	if err == nil {
		err = b.parse(text)
	}
	return b.Release, err
}

func (b *bundle) parse(text []byte) error {
	if err := json.Unmarshal(text, &b.manifest); err != nil || b.Format != bundleFormat {
		return refuse("the bundle has format %d and this host reads format %d; update to an earlier release first", b.Format, bundleFormat)
	}
	if err := CheckVersion(b.Release.Version); err != nil {
		return refuse("the bundle's manifest: %v", err)
	}
	return nil
}

func (b *bundle) readSmall(name string) ([]byte, error) {
	if s, err := b.archive.Next(); err == nil && s.Name == name && s.Size <= maxManifest {
		if content, err := io.ReadAll(b.archive); err == nil {
			return content, nil
		}
	}
	return nil, refuse("this is not an update bundle; give the .bundle file that `kiln host build` wrote")
}

// extract copies the next member to w, and then says whether it was the signed one.
func (b *bundle) extract(w io.Writer, name string, want part) error {
	var got part
	s, err := b.archive.Next()
	if err == nil && s.Name == name && s.Size == want.Size {
		got, err = copyHashing(w, b.archive)
	}
	switch {
	case errors.Is(err, io.EOF), errors.Is(err, io.ErrUnexpectedEOF):
		return refuse("the bundle is cut short in %s; copy it again", name)
	case err != nil && !errors.Is(err, tar.ErrHeader):
		return fmt.Errorf("copy %s: %w", name, err)
	case got != want:
		return refuse("the bundle's %s is damaged; copy the bundle again", name)
	}
	return nil
}
