// Package host builds the appliance: a disk image that makes a server a Kiln host,
// the bundle that updates such a host, and the files that install one over the
// network. docs/appliance.md is the manual.
package host

import (
	"cmp"
	"context"
	"crypto/ed25519"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/doctor"
	"github.com/kilnvm/kiln/internal/hostinfo"
)

// An Output is one of the things that Build writes.
type Output string

// The outputs.
const (
	Raw        Output = "raw"        // kiln.raw
	Compressed Output = "compressed" // kiln.raw.zst
	Bundle     Output = "bundle"     // kiln.bundle
	Netboot    Output = "netboot"    // netboot/
)

var allOutputs = []Output{Raw, Compressed, Bundle, Netboot}

// Options say what goes into an image. Dir, Version and SigningKey are required.
type Options struct {
	// Dir gets the outputs, in place of those of an earlier build.
	Dir string
	// Only limits the outputs. Empty means all.
	Only    []Output
	Version string
	// SectorSize is that of the disks for which the raw image is: 512, the default, or 4096.
	SectorSize int64

	// SigningKey is the file of the Ed25519 key that signs the bundle. The image
	// accepts updates from it, and from the public keys in the files TrustedKeys.
	SigningKey  string
	TrustedKeys []string
	// SecureBootKey and SecureBootCertificate are PEM files with which to sign
	// the boot loader and the kernel.
	SecureBootKey, SecureBootCertificate string

	// Packages are further packages of Debian.
	Packages []string
	// Files is a folder to lay over the root.
	Files string
	// Cmdline is added to the kernel's command line.
	Cmdline string
	// Config is a host config to put on the ESP.
	Config string

	// Programs is the folder of kiln and kiln-guest. Empty means this program's.
	Programs string
	// Firecracker is the VMM's path. Empty means the one that a node would find,
	// or else the official release.
	Firecracker string
	// EarlierFirecrackers are the paths of further releases, for the snapshots that they made.
	EarlierFirecrackers []string
	// BaseImage is the image of the template base. Empty means the default one.
	BaseImage string

	// CacheDir keeps Debian's trees. It defaults to KILN_CACHE_DIR, or else kiln
	// in the user's cache.
	CacheDir string
	// Progress, if not nil, is told of each slow step.
	Progress func(line string)
}

// Build writes the outputs, a list of packages and SHA256SUMS, and returns the
// root's hash. It needs root, but no loop device.
func Build(ctx context.Context, o Options) (rootHash string, err error) {
	if o.Progress == nil {
		o.Progress = func(string) {}
	}
	if len(o.Only) == 0 {
		o.Only = allOutputs
	}
	o.SectorSize = cmp.Or(o.SectorSize, 512)
	b := &build{Options: o}
	if err := cmp.Or(b.check(), b.readInputs(), checkBuilder()); err != nil {
		return "", err
	}
	if err := b.findParts(ctx); err != nil {
		return "", err
	}
	if b.trees, err = openTrees(ctx, b.CacheDir, b.Packages, b.Progress); err != nil {
		return "", fmt.Errorf("build Debian: %w", err)
	}
	defer b.trees.close()
	if err := b.assemble(ctx); err != nil {
		return "", fmt.Errorf("assemble the root: %w", err)
	}
	if err := b.pack(ctx); err != nil {
		return "", fmt.Errorf("pack the root: %w", err)
	}
	return b.release.RootHash, b.writeOutputs(ctx)
}

// A build is one run of Build. Each step fills in what the next ones need.
type build struct {
	Options

	key        ed25519.PrivateKey
	trusted    []ed25519.PublicKey
	secureBoot map[string][]byte // files for recipe/pack
	config     []byte

	firecracker hostinfo.Firecracker
	earlier     []hostinfo.Firecracker
	guestKernel string // its folder in the cache
	release     bootslot.Release
	trees       *trees
}

var packageName = regexp.MustCompile(`^[a-z0-9][a-z0-9.+-]+$`)

func (b *build) check() error {
	if b.Dir == "" {
		return errors.New("name a folder for the outputs")
	}
	for _, output := range b.Only {
		if !slices.Contains(allOutputs, output) {
			return fmt.Errorf("there is no output %q; choose from %v", output, allOutputs)
		}
	}
	if b.SectorSize != 512 && b.SectorSize != 4096 {
		return fmt.Errorf("a disk's sectors have 512 or 4096 bytes, not %d; `lsblk -o NAME,LOG-SEC` shows which", b.SectorSize)
	}
	for _, name := range b.Packages {
		if !packageName.MatchString(name) || strings.HasSuffix(name, ".deb") {
			return fmt.Errorf("%q is not the name of a Debian package; unpack one of your own into the folder of files", name)
		}
	}
	if strings.ContainsFunc(b.Cmdline, func(r rune) bool { return r < ' ' || r > '~' }) || len(b.Cmdline) > 1024 {
		return errors.New("the kernel's command line must be one line of up to 1024 ASCII characters")
	}
	if info, err := os.Stat(b.Files); b.Files != "" && (err != nil || !info.IsDir()) {
		return fmt.Errorf("%s is not a folder; lay the files out in one as they go in the root", b.Files)
	}
	return bootslot.CheckVersion(b.Version)
}

func checkBuilder() error {
	switch {
	case runtime.GOARCH != "amd64":
		return errors.New("the appliance is for x86-64, and is built on such a host")
	case os.Geteuid() != 0:
		return errors.New("building the appliance takes root, to run Debian's tools in a chroot; use sudo")
	}
	return doctor.Require(doctor.NeedBase)
}

// work returns a path in the build's scratch folder.
func (b *build) work(name string) string { return filepath.Join(b.trees.work, name) }
