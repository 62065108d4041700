package hostsetup

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/netip"
	"os"
	"path/filepath"
	"strings"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/textfile"
)

// Apply sets the host up at boot, with the newer of the config that Find found and
// the saved one. With no valid config the host gets DHCP and no node.
func (h *Host) Apply(ctx context.Context) error {
	var boot found
	if err := h.load(foundFile, &boot); err != nil {
		return err
	}
	current, err := h.saved()
	text := h.read(hostconfig.BootFile)
	switch isNew := text != "" && digest(text) != current.Boot && current.Format <= savedFormat; {
	case isNew && current.Migrated && err == nil && h.releaseOnTrial():
		// Whoever drives the update must find the host as it was.
		boot.Fault = boot.Source + " has changed, and waits for the next boot, since this one is an update's trial"
	case isNew:
		if _, fault := h.parse(boot.Source, text); fault != nil {
			boot.Fault = fault.Error()
			break
		}
		current = saved{Source: boot.Source, Config: string(textfile.Decode([]byte(text))), Boot: digest(text)}
		// A full disk is no reason to leave the host without its network.
		if err = h.save(current); err != nil {
			boot.Fault, err = fmt.Sprintf("cannot save the config: %v", err), nil
		}
	}
	if err == nil {
		if err := h.saveMigration(current); err != nil {
			boot.Fault = cmp.Or(boot.Fault, fmt.Sprintf("cannot save the config: %v", err))
		}
	}
	var config *hostconfig.Config
	status := api.HostConfig{Fault: boot.Fault}
	switch {
	case err != nil:
	case current.Config == "" && boot.Fault == "":
		err = errNoConfig
	case current.Config != "":
		config, err = h.parse("the saved config", current.Config)
	}
	if err != nil {
		status.Fault = err.Error()
	}
	if config != nil {
		if err := h.noteReach(config); err != nil {
			status.Fault = cmp.Or(status.Fault, err.Error())
		}
		status.Source, status.SHA256, status.Warnings = current.Source, digest(current.Config), h.warnings(current, config)
	}
	return h.applyConfig(ctx, config, status, false)
}

// applyConfig sets the host up for a config, which may be nil, and records status. With wait,
// it fails if the node does not start.
func (h *Host) applyConfig(ctx context.Context, config *hostconfig.Config, status api.HostConfig, wait bool) error {
	var (
		networks   hostconfig.Networks
		encryption *api.HostEncryption
	)
	if config != nil {
		networks = config.Networks
	}
	err := h.setUpNetwork(ctx, networks)
	leased := config != nil && len(config.Network.Addresses) == 0
	if leased && (config.Hostname == "" || config.TLS == hostconfig.TLS{}) {
		h.awaitAddress(ctx) // the name or the certificate depends on the lease
	}
	name := h.hostname(config)
	err = errors.Join(err, h.SetHostname(name))
	if config != nil {
		names := []string{name}
		if leased {
			names = append(names, leasedAddresses()...)
		}
		// Without its certificate the node refuses to start, and the rest is still worth having.
		var noCertificate, notSealed error
		config, noCertificate = h.withCertificate(*config, names...)
		status.Fingerprint = fingerprint(config.TLS)
		encryption, notSealed = h.sealData(ctx, config)
		err = errors.Join(err, noCertificate, notSealed, h.setUpServices(ctx, config, wait))
	}
	if err != nil {
		status.Fault = cmp.Or(status.Fault, err.Error())
	}
	return errors.Join(err, h.store(statusFile, Status{Config: status, Hostname: name, URL: localURL(config), Encryption: encryption}))
}

// setUpNetwork restarts networkd if its files change.
func (h *Host) setUpNetwork(ctx context.Context, networks hostconfig.Networks) error {
	if networks.HasBond() {
		h.awaitDevices(ctx)
	}
	var links []string
	definitions, _ := filepath.Glob(h.path(hostconfig.NetworkFiles + ".netdev"))
	for _, file := range definitions {
		content, _ := os.ReadFile(file)
		links = append(links, variable(string(content), "Name"))
	}
	changed, err := h.sync(networks.Files(hostconfig.Identify(h.Root)), hostconfig.NetworkFiles)
	if !changed {
		return err
	}
	// networkd neither changes nor removes the links that it has made.
	for _, link := range links {
		err = errors.Join(err, h.RemoveLink(link))
	}
	return errors.Join(err, h.systemctl(ctx, "restart", "systemd-networkd.service"))
}

// setUpServices writes a config's other files, and restarts only what reads one that has changed.
func (h *Host) setUpServices(ctx context.Context, config *hostconfig.Config, wait bool) error {
	files, err := config.Render([]byte(h.read(DefaultsFile)))
	if err != nil {
		return err
	}
	var failures []error
	do := func(err error) { failures = append(failures, err) }
	changed := func(patterns ...string) bool {
		changed, err := h.sync(files, patterns...)
		do(err)
		return changed
	}
	if changed(hostconfig.TimeFile) {
		do(h.systemctl(ctx, "--no-block", "try-restart", "systemd-timesyncd.service"))
	}
	if changed(hostconfig.SSHKeysFile) {
		verb := "stop"
		if files[hostconfig.SSHKeysFile] != "" {
			verb = "start"
		}
		do(h.systemctl(ctx, "--no-block", verb, "ssh.service"))
	}
	if changed(hostconfig.MirrorsFile) {
		do(h.systemctl(ctx, "--no-block", "restart", mirrorsUnit))
	}
	restart := []string{"--no-block", "restart", "kiln.service"}
	if wait {
		restart = restart[1:]
	}
	socket := changed(hostconfig.SocketFile)
	if socket {
		do(h.systemctl(ctx, "daemon-reload"))
		restart = append(restart, "kiln.socket")
	}
	// At boot there is no node yet, and systemd starts it next.
	first := h.read(hostconfig.NodeFile) == ""
	// The node reads its certificate at each handshake, so one for the same key needs no restart.
	changed(hostconfig.CertificateFile)
	if node := changed(hostconfig.NodeFile, hostconfig.FilesDir+"/*", hostconfig.KeyFile); first && socket {
		do(h.systemctl(ctx, "--no-block", "restart", "kiln.socket"))
	} else if !first && (node || socket) {
		if err := h.systemctl(ctx, restart...); err != nil {
			do(fmt.Errorf("the node did not start: %s", cmp.Or(h.nodeError(ctx), err.Error())))
		}
	}
	return errors.Join(failures...)
}

func (h *Host) hostname(config *hostconfig.Config) string {
	machine := hostconfig.Identify(h.Root)
	if config != nil && config.Hostname != "" {
		return machine.Expand(config.Hostname)
	}
	if config != nil && len(config.Network.Addresses) == 0 {
		leases, _ := filepath.Glob(h.path("/run/systemd/netif/leases/*"))
		for _, lease := range leases {
			content, _ := os.ReadFile(lease)
			if name := variable(string(content), "HOSTNAME"); hostconfig.IsHostname(name) {
				return name
			}
		}
	}
	return machine.Expand("kiln-{serial}")
}

// variable finds a value in a file of NAME=VALUE lines.
func variable(content, name string) string {
	for line := range strings.Lines(content) {
		if value, ok := strings.CutPrefix(strings.TrimSpace(line), name+"="); ok {
			return strings.Trim(value, `"`)
		}
	}
	return ""
}

func localURL(config *hostconfig.Config) string {
	if config == nil {
		return ""
	}
	sockets, _ := config.Sockets()
	socket := sockets[0]
	if socket.Addr().IsUnspecified() {
		socket = netip.AddrPortFrom(netip.AddrFrom4([4]byte{127, 0, 0, 1}), socket.Port())
	}
	if config.TLS.Key != "" {
		return "https://" + socket.String()
	}
	return "http://" + socket.String()
}
