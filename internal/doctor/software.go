package doctor

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/hostinfo"
)

func checkFirecracker(fc hostinfo.Firecracker, err error) Finding {
	const download = "run `kiln doctor --fix` on a host with KVM, or point KILN_FIRECRACKER at an official release"
	found := fmt.Sprintf("%s and its jailer at %s", fc.Version, fc.Path)
	switch {
	case errors.Is(err, hostinfo.ErrNoFirecracker):
		return warn("not installed", emulated, download)
	case err != nil:
		return warn(err.Error(), emulated, download)
	case !fc.Static:
		return warn(found+", dynamically linked", "it cannot start inside the jail", download)
	case fc.Version != hostinfo.FirecrackerVersion:
		return warn(found, "Kiln is tested with "+hostinfo.FirecrackerVersion+", and snapshots may not move between versions", download)
	}
	return ok(found)
}

func checkQEMU(usesFirecracker bool) Finding {
	path, version, err := hostinfo.FindQEMU()
	switch {
	case err == nil:
		return ok(version + " at " + path)
	case usesFirecracker:
		return ok("not needed, since Firecracker can run")
	}
	found := err.Error()
	if !installed(qemuPackage) {
		found = "not installed"
	}
	return fail(found, "Firecracker cannot run here either, so no guest can", installLine([]string{qemuPackage}))
}

func checkPackages() Finding {
	if _, err := bootslot.Open(); err == nil && Require(NeedRun) == nil {
		return ok("all there for a node; the appliance brings the default image")
	}
	all, _ := packagesFor(NeedRun, NeedBase)
	absent := missing(all)
	found := "missing " + strings.Join(absent, ", ")
	switch {
	case len(absent) == 0:
		return ok("all there for a node and the default image")
	case Require(NeedRun) != nil:
		return fail(found, "a node cannot run without them", installLine(absent))
	}
	return warn(found, "`kiln template base` cannot build the default image", installLine(absent))
}

func checkKernel(configured, tuned string) Finding {
	if configured != "" {
		if _, err := os.Stat(configured); err != nil {
			return fail(err.Error(), "no template can be baked", "correct the setting kernel, or remove it")
		}
		return ok(configured + ", as configured")
	}
	if tuned == "" {
		return warn("the tuned kernel has not been built",
			"templates get Debian's cloud kernel, which boots more slowly and leaves a sandbox less of its memory", "kiln kernel build")
	}
	return ok("tuned, " + tuned)
}

func checkGuest() Finding {
	self, err := os.Executable()
	if err != nil {
		return warn("cannot find the running program: "+err.Error(), "the node may not find kiln-guest", "mount /proc")
	}
	return checkGuestAt(filepath.Join(filepath.Dir(self), "kiln-guest"))
}

func checkGuestAt(path string) Finding {
	const cost, remedy = "no template can be baked", "run `make build`, and keep kiln and kiln-guest in one folder"
	if _, err := os.Stat(path); err != nil {
		return fail(path+" is missing", cost, remedy)
	}
	if !hostinfo.IsStatic(path) {
		return fail(path+" is not a static program", cost, remedy)
	}
	return ok(path)
}
