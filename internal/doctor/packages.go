package doctor

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"

	"github.com/kilnvm/kiln/internal/hostinfo"
)

// A Need is something that a user wants to do on this host.
type Need string

// The needs that Fix can meet.
const (
	NeedRun         Need = "run"            // run a node
	NeedBase        Need = "base"           // build the default image
	NeedKernel      Need = "kernel"         // compile the tuned kernel
	NeedTest        Need = "test"           // make test
	NeedTestAll     Need = "test-all"       // make test-all
	NeedLab         Need = "lab"            // make test-lab
	NeedTestHost    Need = "test-appliance" // make test-appliance
	NeedTestInstall Need = "test-install"   // make test-install
	NeedLint        Need = "lint"           // make lint
	NeedFirecracker Need = "firecracker"    // have the pinned release, even without KVM
)

const qemuPackage = "qemu-system-x86"

// needs lists what each need takes: other needs, and keys of provides. NeedRun
// also takes QEMU on a host where Firecracker cannot run.
var needs = map[Need]struct {
	includes []Need
	packages []string
}{
	NeedRun:         {packages: []string{"ca-certificates", "e2fsprogs"}},
	NeedBase:        {packages: []string{"ca-certificates", "fakeroot", "mmdebstrap", "uidmap"}},
	NeedKernel:      {packages: []string{"bc", "bison", "flex", "gcc", "libc6-dev", "libelf-dev", "make", "xz-utils"}},
	NeedTest:        {includes: []Need{NeedRun, NeedBase}, packages: []string{qemuPackage, "busybox-static", "libcap2-bin", "musl", "python3", "xfsprogs", "xz-utils"}},
	NeedTestAll:     {includes: []Need{NeedTest, NeedLab}, packages: []string{"attr", "buildah", "bzip2", "chromium", "docker-registry", "gcc", "git", "jq", "libc6-dev", "openssh-client", "podman", "rsync", "runc", "umoci"}},
	NeedLab:         {includes: []Need{NeedRun, NeedBase}, packages: []string{qemuPackage, "xfsprogs"}},
	NeedTestHost:    {includes: []Need{NeedBase, NeedKernel}, packages: []string{"busybox-static", "efitools", "fdisk", "genisoimage", "openssl", "sbsigntool", "swtpm", "zstd"}},
	NeedTestInstall: {includes: []Need{NeedTest, NeedLab}, packages: []string{"genisoimage", "openssh-client", "packer", "qemu-utils"}},
	NeedLint:        {packages: []string{"shellcheck"}},
	NeedFirecracker: {},
}

// provides says how to tell that a Debian package, or its like from elsewhere,
// is there. For a package that is not listed, dpkg is asked.
var provides = map[string]func() bool{
	"attr":            program("setfattr"),
	"bc":              program("bc"),
	"bison":           program("bison"),
	"buildah":         program("buildah"),
	"busybox-static":  staticProgram("busybox"),
	"bzip2":           program("bzip2"),
	"ca-certificates": file("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt"),
	"chromium":        program("chromium"),
	"docker-registry": program("docker-registry"),
	"e2fsprogs":       program("mke2fs"),
	"fakeroot":        unlessRoot(program("fakeroot")),
	"flex":            program("flex"),
	"gcc":             program("gcc"),
	"git":             program("git"),
	"openssh-client":  program("ssh"),
	"podman":          program("podman"),
	"rsync":           program("rsync"),
	"runc":            program("runc"),
	"jq":              program("jq"),
	"libc6-dev":       file("/usr/include/stdio.h"),
	"libcap2-bin":     program("setcap"),
	"libelf-dev":      file("/usr/include/gelf.h"),
	"make":            program("make"),
	"mmdebstrap":      program("mmdebstrap"),
	"musl":            file("/lib/ld-musl-*.so.1"),
	"packer":          program("packer"),
	"python3":         program("python3"),
	qemuPackage:       program("qemu-system-x86_64"),
	"shellcheck":      program("shellcheck"),
	"swtpm":           program("swtpm"),
	"uidmap":          unlessRoot(program("newuidmap")),
	"umoci":           program("umoci"),
	"xfsprogs":        program("mkfs.xfs"),
	"xz-utils":        program("xz"),
}

// Require returns an error with the apt-get line if a package for the need is
// missing. It installs nothing.
func Require(need Need) error {
	wanted, err := packagesFor(need)
	if err != nil {
		return err
	}
	if absent := missing(wanted); len(absent) > 0 {
		return fmt.Errorf("packages are missing; install them with: %s", installLine(absent))
	}
	return nil
}

// packagesFor returns the packages of the needs and of all that they include.
func packagesFor(wanted ...Need) ([]string, error) {
	var packages []string
	for _, need := range expand(wanted) {
		entry, ok := needs[need]
		if !ok {
			return nil, fmt.Errorf("unknown need %q; choose from %v", need, slices.Sorted(maps.Keys(needs)))
		}
		packages = append(packages, entry.packages...)
	}
	return packages, nil
}

func expand(wanted []Need) []Need {
	all := slices.Clone(wanted)
	for _, need := range wanted {
		all = append(all, expand(needs[need].includes)...)
	}
	return all
}

// missing returns those of the packages that are not there, sorted.
func missing(packages []string) []string {
	return slices.DeleteFunc(slices.Compact(slices.Sorted(slices.Values(packages))), installed)
}

func installed(name string) bool {
	if present, ok := provides[name]; ok {
		return present()
	}
	status, _ := exec.Command("dpkg-query", "--show", "--showformat=${db:Status-Status}", name).Output()
	return string(status) == "installed"
}

// installLine is the command that a user would type.
func installLine(packages []string) string {
	line := "apt-get install -y --no-install-recommends " + strings.Join(packages, " ")
	if os.Geteuid() != 0 {
		line = "sudo " + line
	}
	return line
}

// findProgram also looks in sbin, which is not on an ordinary user's PATH.
func findProgram(name string) string {
	for _, candidate := range []string{name, "/usr/sbin/" + name, "/sbin/" + name} {
		if path, err := exec.LookPath(candidate); err == nil {
			return path
		}
	}
	return ""
}

func program(name string) func() bool {
	return func() bool { return findProgram(name) != "" }
}

func staticProgram(name string) func() bool {
	return func() bool { return hostinfo.IsStatic(findProgram(name)) }
}

func file(patterns ...string) func() bool {
	return func() bool {
		return slices.ContainsFunc(patterns, func(pattern string) bool {
			found, _ := filepath.Glob(pattern)
			return len(found) > 0
		})
	}
}

// unlessRoot marks a package that root can do without.
func unlessRoot(present func() bool) func() bool {
	return func() bool { return os.Geteuid() == 0 || present() }
}
