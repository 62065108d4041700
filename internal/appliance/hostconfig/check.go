package hostconfig

import (
	"cmp"
	"crypto/sha256"
	"crypto/tls"
	"errors"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strings"

	"golang.org/x/crypto/ssh"

	"github.com/kilnvm/kiln/internal/credential"
)

var (
	digestPattern   = regexp.MustCompile(`^[0-9a-fA-F]{64}$`)
	fileNamePattern = regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._-]{0,99}$`)
	dnsNamePattern  = regexp.MustCompile(`^(?i)[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?(\.[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?)*$`)
)

// IsHostname reports whether Linux and DNS both take name.
func IsHostname(name string) bool { return len(name) <= 64 && dnsNamePattern.MatchString(name) }

// check quotes no value that could be a secret, since its errors reach the console.
func (c *Config) check() error {
	return cmp.Or(c.checkNames(), c.checkAccess(), c.Networks.check(), c.checkDisks(), c.checkNode())
}

func (c *Config) checkNames() error {
	longest := Machine{Serial: strings.Repeat("0", longestSerial), MACs: []string{"00:00:00:00:00:00"}}
	if c.Hostname != "" && !IsHostname(longest.Expand(c.Hostname)) {
		return fmt.Errorf("hostname: %.80q is not a host name; use letters, digits, hyphens, {serial} and {mac}, 64 characters at most with %d for {serial}",
			c.Hostname, longestSerial)
	}
	for _, server := range c.TimeServers {
		if ip, err := netip.ParseAddr(server); (err != nil || ip.Zone() != "") && !dnsNamePattern.MatchString(server) {
			return fmt.Errorf("time_servers: %.80q is neither a host name nor an address", server)
		}
	}
	for name := range c.Files {
		if !fileNamePattern.MatchString(name) {
			return fmt.Errorf("files: %.80q cannot name a file; use letters, digits, dots, hyphens and underscores", name)
		}
	}
	return nil
}

func (c *Config) checkAccess() error {
	const remedy = "; `kiln host new-key` makes a key and this line"
	switch hash := strings.ToLower(c.OperatorKeySHA256); {
	case hash == "":
		return errors.New("operator_key_sha256 is missing, so nobody could use the host" + remedy)
	case strings.HasPrefix(hash, string(credential.APIKey)):
		return errors.New("operator_key_sha256 holds a key, not its hash" + remedy)
	case !digestPattern.MatchString(hash):
		return errors.New("operator_key_sha256 is not 64 hexadecimal digits" + remedy)
	case hash == fmt.Sprintf("%x", sha256.Sum256(nil)):
		return errors.New("operator_key_sha256 is the hash of an empty key" + remedy)
	}
	for i, key := range c.SSHKeys {
		if _, _, _, _, err := ssh.ParseAuthorizedKey([]byte(key)); err != nil || strings.ContainsAny(strings.TrimSpace(key), "\r\n") {
			return fmt.Errorf("ssh_keys: entry %d is not one public key; paste the line from a file such as id_ed25519.pub", i+1)
		}
	}
	if c.TLS.Certificate != "" || c.TLS.Key != "" {
		if _, err := tls.X509KeyPair([]byte(c.TLS.Certificate), []byte(c.TLS.Key)); err != nil {
			return fmt.Errorf(`tls.certificate and tls.key must be the PEM text of a pair, each between """ marks (%w)`, err)
		}
	}
	return nil
}

func (c *Config) checkNode() error {
	for _, fixed := range [][2]string{
		{"data_dir", "the data partition holds the node's state"},
		{"vmm", "an appliance runs only Firecracker"},
		{"appliance", "the host sets it"},
		{"tls", "write [tls] instead"},
		{"operator_key_sha256", "write it at the top of the file"},
	} {
		for key := range c.Node {
			if strings.EqualFold(key, fixed[0]) { // as the node's decoder compares them
				return fmt.Errorf("node.%s cannot be set: %s", key, fixed[1])
			}
		}
	}
	if _, err := c.Sockets(); err != nil {
		return err
	}
	return c.checkFilesOf("node", c.Node)
}

// checkFilesOf looks for settings that name a file which [files] lacks.
func (c *Config) checkFilesOf(key string, value any) error {
	switch value := value.(type) {
	case string:
		name, ours := strings.CutPrefix(value, FilesDir+"/")
		if _, ok := c.Files[name]; ours && !ok {
			return fmt.Errorf("%s names %.200q, but [files] has no %.100q", key, value, name)
		}
	case map[string]any:
		for _, name := range slices.Sorted(maps.Keys(value)) {
			if err := c.checkFilesOf(key+"."+name, value[name]); err != nil {
				return err
			}
		}
	}
	return nil
}
