// Package systemd holds the units that run a node. The Debian package, the tarball
// and the appliance all install these files; docs/hosts.md explains them.
package systemd

import (
	"embed"
	"io/fs"
)

//go:embed units appliance
var files embed.FS

// The trees to copy into /usr/lib/systemd/system.
var (
	// Units is for every host.
	Units = tree("units")
	// Appliance is what the appliance adds: it configures the host at boot.
	Appliance = tree("appliance")
)

// The units to enable, of each tree.
var (
	Enabled            = []string{"kiln.socket", "kiln.service"}
	EnabledOnAppliance = []string{"kiln-host-config.service", "kiln-host-apply.service", "kiln-host-console.service"}
)

func tree(name string) fs.FS {
	sub, err := fs.Sub(files, name)
	if err != nil {
		panic(err)
	}
	return sub
}
