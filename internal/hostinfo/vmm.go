package hostinfo

import (
	"cmp"
	"context"
	"debug/elf"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"time"

	"github.com/kilnvm/kiln/internal/cache"
)

// FirecrackerVersion is the release that Kiln is tested with and downloads.
const FirecrackerVersion = "v1.16.1"

// ErrNoFirecracker means that no Firecracker was named and none was found.
var ErrNoFirecracker = errors.New("no Firecracker is installed")

// Firecracker is an installed VMM and its jailer.
type Firecracker struct {
	// Path and Jailer are absolute.
	Path, Jailer string
	// Version is that of both programs, as in "v1.16.1".
	Version string
	// Static is false for a build that needs shared libraries, which the jail
	// does not have.
	Static bool
}

var formatPattern = regexp.MustCompile(`^v\d+\.\d+\.\d+`)

// SnapshotFormat returns the format that it writes, as in "v10.0.0".
func (fc Firecracker) SnapshotFormat() (string, error) {
	output, err := exec.Command(fc.Path, "--snapshot-version").Output()
	format := string(formatPattern.Find(output))
	if format == "" {
		return "", fmt.Errorf("%s --snapshot-version printed %q (%v)", fc.Path, output, err) //nolint:errorlint // err may be nil
	}
	return format, nil
}

// FirecrackerDir is where the pinned release is kept in the cache.
func FirecrackerDir() (string, error) { return cache.Path("", "firecracker", FirecrackerVersion) }

// FindFirecracker returns the Firecracker at path. If path is empty it takes
// the first of KILN_FIRECRACKER, the pinned release in the cache, and PATH. A
// jailer of the same version must lie beside it.
func FindFirecracker(path string) (Firecracker, error) {
	path = cmp.Or(path, os.Getenv("KILN_FIRECRACKER"), cachedFirecracker())
	found, err := exec.LookPath(cmp.Or(path, "firecracker"))
	if err != nil && path == "" {
		return Firecracker{}, fmt.Errorf("%w: run `kiln doctor --fix`, or set KILN_FIRECRACKER", ErrNoFirecracker)
	}
	if err != nil {
		return Firecracker{}, fmt.Errorf("find Firecracker: %w", err)
	}
	if found, err = filepath.Abs(found); err != nil {
		return Firecracker{}, err
	}

	fc := Firecracker{Path: found, Static: IsStatic(found)}
	if fc.Version, err = programVersion(found, firecrackerBanner, "Firecracker"); err != nil {
		return Firecracker{}, err
	}
	if fc.Jailer = jailerBeside(found); fc.Jailer == "" {
		return Firecracker{}, fmt.Errorf("no jailer beside %s: put the one from Firecracker %s in the same folder", found, fc.Version)
	}
	version, err := programVersion(fc.Jailer, jailerBanner, "Firecracker's jailer")
	if err != nil {
		return Firecracker{}, err
	}
	if version != fc.Version {
		return Firecracker{}, fmt.Errorf("%s is %s but %s is %s: take both from one release", found, fc.Version, fc.Jailer, version)
	}
	return fc, nil
}

func cachedFirecracker() string {
	dir, err := FirecrackerDir()
	if err != nil {
		return ""
	}
	path := filepath.Join(dir, "firecracker")
	if _, err := os.Stat(path); err != nil {
		return ""
	}
	return path
}

// jailerBeside pairs firecracker-v1.16.1-x86_64 with jailer-v1.16.1-x86_64 or
// with jailer, beside the path or beside what it links to.
func jailerBeside(path string) string {
	target, _ := filepath.EvalSymlinks(path)
	for _, path := range []string{path, cmp.Or(target, path)} {
		dir, name := filepath.Split(path)
		for _, jailer := range []string{"jailer" + strings.TrimPrefix(name, "firecracker"), "jailer"} {
			if found, err := exec.LookPath(dir + jailer); err == nil {
				return found
			}
		}
	}
	return ""
}

// FindQEMU returns the emulator on PATH and its version, as in "7.2.19".
func FindQEMU() (path, version string, err error) {
	if path, err = exec.LookPath("qemu-system-x86_64"); err != nil {
		return "", "", errors.New("qemu-system-x86_64 is not installed: run `kiln doctor --fix`, or `apt-get install qemu-system-x86`")
	}
	if version, err = programVersion(path, qemuBanner, "QEMU"); err != nil {
		return "", "", err
	}
	return path, version, nil
}

var (
	firecrackerBanner = regexp.MustCompile(`(?m)^Firecracker (v\d\S*)`)
	jailerBanner      = regexp.MustCompile(`(?m)^Jailer (v\d\S*)`)
	qemuBanner        = regexp.MustCompile(`(?m)^QEMU emulator version (\d[\d.]*)`)
)

func programVersion(path string, banner *regexp.Regexp, what string) (string, error) {
	ctx, cancel := context.WithTimeout(context.Background(), 30*time.Second)
	defer cancel()
	cmd := exec.CommandContext(ctx, path, "--version")
	cmd.WaitDelay = time.Second
	out, err := cmd.CombinedOutput()
	if m := banner.FindSubmatch(out); m != nil {
		return string(m[1]), nil
	}
	first, _, _ := strings.Cut(string(out), "\n")
	if err != nil {
		return "", fmt.Errorf("%s does not run as %s: %w: %.200q", path, what, err, first)
	}
	return "", fmt.Errorf("%s is not %s: --version printed %.200q", path, what, first)
}

// IsStatic reports whether path is a program that needs no dynamic loader.
func IsStatic(path string) bool {
	f, err := elf.Open(path)
	if err != nil {
		return false
	}
	defer f.Close()
	return !slices.ContainsFunc(f.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP })
}
