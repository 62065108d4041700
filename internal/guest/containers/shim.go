// Package containers gives the containers that Docker and podman run in a sandbox the
// tenant's CA. Docker has no setting for that, so the agent stands in front of the OCI
// runtime: it is started under the runtime's name, changes the container, and becomes the runtime.
package containers

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"syscall"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

var runtimes = []string{"runc", "crun"}

// firstInPath is where Docker finds runc before the real one.
const firstInPath = "/usr/local/sbin"

const (
	podmanFile = "/etc/containers/containers.conf.d/00-kiln-ca.conf"
	podmanText = "[engine.runtimes]\ncrun = [\"" + protocol.AgentDir + "/crun\"]\nrunc = [\"" + protocol.AgentDir + "/runc\"]\n"
)

// realRuntime returns "" if it is not installed.
func realRuntime(name string) string {
	for _, dir := range []string{"/usr/local/bin", "/usr/sbin", "/usr/bin"} {
		if _, err := os.Stat(filepath.Join(dir, name)); err == nil {
			return filepath.Join(dir, name)
		}
	}
	return ""
}

// Intercept stands in front of the runtimes that have been installed since it was last called.
func Intercept() error {
	var errs []error
	for _, name := range runtimes {
		shim := filepath.Join(protocol.AgentDir, name)
		if realRuntime(name) == "" || os.Symlink(protocol.AgentPath, shim) != nil {
			continue
		}
		errs = append(errs, os.MkdirAll(firstInPath, 0o755), os.MkdirAll(filepath.Dir(podmanFile), 0o755))
		if err := os.Symlink(shim, filepath.Join(firstInPath, name)); !errors.Is(err, os.ErrExist) {
			errs = append(errs, err)
		}
		if _, err := os.Lstat(podmanFile); err != nil {
			errs = append(errs, os.WriteFile(podmanFile, []byte(podmanText), 0o644))
		}
	}
	return errors.Join(errs...)
}

// IsRuntime reports whether this program was started in a runtime's place.
func IsRuntime(argv0 string) bool { return slices.Contains(runtimes, filepath.Base(argv0)) }

// Main returns only if it cannot become the runtime.
func Main() error {
	name := filepath.Base(os.Args[0])
	if err := prepare(os.Args[1:]); err != nil {
		fmt.Fprintf(os.Stderr, "kiln: the container may not trust the tenant's CA: %v\n", err)
	}
	program := realRuntime(name)
	return fmt.Errorf("run %s: %w", name, syscall.Exec(program, append([]string{program}, os.Args[1:]...), os.Environ()))
}
