package hostconfig

import (
	"cmp"
	"encoding/json"
	"fmt"
	"net/netip"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/pelletier/go-toml/v2"

	"github.com/kilnvm/kiln/internal/appliance/hostdisk"
)

// Where the rest of what Render makes is read.
const (
	NodeFile        = "/run/kiln/node.toml"
	FilesDir        = "/run/kiln/files"
	CertificateFile = "/run/kiln/tls/certificate.pem"
	KeyFile         = "/run/kiln/tls/key.pem"
	SSHKeysFile     = "/run/kiln/authorized_keys"
	SocketFile      = "/run/systemd/system/kiln.socket.d/listen.conf"
	TimeFile        = "/run/systemd/timesyncd.conf.d/kiln.conf"
	// MirrorsFile has a hostdisk.Data, on a host with mirrors to look after.
	MirrorsFile = "/run/kiln/mirrors.json"
)

// defaultListen is also the address of the appliance's kiln.socket.
const defaultListen = ":7070"

// Render returns every file that the config stands for but networkd's, by its path. nodeDefaults is
// the image's own config for the node.
func (c *Config) Render(nodeDefaults []byte) (map[string]string, error) {
	node, err := c.nodeFile(nodeDefaults)
	if err != nil {
		return nil, err
	}
	files := map[string]string{NodeFile: string(node)}
	if c.Data.RAID == hostdisk.Mirror || c.System.Mirror != "" {
		disks, err := json.Marshal(c.Disks())
		if err != nil {
			return nil, err
		}
		files[MirrorsFile] = string(disks)
	}
	for name, content := range c.Files {
		files[path.Join(FilesDir, name)] = content
	}
	if c.TLS.Certificate != "" {
		files[CertificateFile], files[KeyFile] = c.TLS.Certificate, c.TLS.Key
	}
	if len(c.SSHKeys) > 0 {
		files[SSHKeysFile] = lines("", c.SSHKeys)
	}
	if len(c.TimeServers) > 0 {
		files[TimeFile] = "[Time]\nNTP=" + strings.Join(c.TimeServers, " ") + "\n"
	}
	sockets, err := c.Sockets()
	var streams []string
	for _, socket := range sockets {
		if socket.Addr().IsUnspecified() {
			streams = append(streams, strconv.Itoa(int(socket.Port())))
		} else {
			streams = append(streams, socket.String())
		}
	}
	if !slices.Equal(streams, []string{defaultListen[1:]}) {
		files[SocketFile] = "[Socket]\nListenStream=\n" + lines("ListenStream=", streams)
	}
	return files, err
}

func (c *Config) nodeFile(defaults []byte) ([]byte, error) {
	var image map[string]any
	if err := toml.Unmarshal(defaults, &image); err != nil {
		return nil, fmt.Errorf("the image's defaults for the node: %w", err)
	}
	node := merge(merge(image, map[string]any{"listen": defaultListen}), c.Node)
	node["appliance"], node["operator_key_sha256"] = true, strings.ToLower(c.OperatorKeySHA256)
	if c.TLS.Certificate != "" {
		node["tls"] = map[string]any{"certificate": CertificateFile, "key": KeyFile}
	} else if c.TLS.PlainHTTP {
		node["tls"] = map[string]any{"plain_http": true}
	}
	return toml.Marshal(node)
}

// Names lists the static addresses, and the pattern of the names of sandboxes' ports.
func (c *Config) Names() (names []string) {
	names = c.staticAddresses()
	if domain := strings.Trim(strings.ToLower(c.settings().Ingress.Domain), "*."); domain != "" {
		names = append(names, "*."+domain)
	}
	return names
}

// OperatorPort is the port that takes operators' keys.
func (c *Config) OperatorPort() uint16 {
	sockets, _ := c.Sockets()
	if operator, _ := c.Node["operator_listen"].(string); operator != "" {
		return sockets[1].Port()
	}
	return sockets[0].Port()
}

// Sockets lists the addresses on which the node listens, the API's first.
func (c *Config) Sockets() (sockets []netip.AddrPort, err error) {
	ingress, _ := c.Node["ingress"].(map[string]any)
	listen, _ := c.Node["listen"].(string)
	operator, _ := c.Node["operator_listen"].(string)
	ports, _ := ingress["listen"].(string)
	for _, setting := range [][2]string{{"listen", cmp.Or(listen, defaultListen)}, {"operator_listen", operator}, {"ingress.listen", ports}} {
		key, address := setting[0], setting[1]
		if address == "" {
			continue
		}
		if strings.HasPrefix(address, ":") {
			address = "0.0.0.0" + address
		}
		socket, err := netip.ParseAddrPort(address)
		if err != nil || socket.Port() == 0 || socket.Addr().Zone() != "" {
			return nil, fmt.Errorf(`node.%s: %.80q is not an IP address and a port; write one like "192.0.2.10:7070" or ":7070"`, key, setting[1])
		}
		if slices.ContainsFunc(sockets, func(other netip.AddrPort) bool {
			return other == socket || other.Port() == socket.Port() && (other.Addr().IsUnspecified() || socket.Addr().IsUnspecified())
		}) {
			return nil, fmt.Errorf("node.%s: another of the node's addresses has port %d", key, socket.Port())
		}
		sockets = append(sockets, socket)
	}
	return sockets, nil
}
