package node

import (
	"crypto/tls"
	"encoding/json"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"strconv"

	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
)

// The files in the data folder by which local clients find the node.
const (
	adminKeyFile = "admin.key"
	addressFile  = "address.json"
)

type announcement struct {
	URL    string `json:"url"`
	CAFile string `json:"ca_file,omitempty"`
}

// Locate finds the node that uses a data folder, and the operator's key. If the
// node speaks TLS, caFile holds its certificate.
func Locate(dataDir string) (url, key, caFile string, err error) {
	content, err := os.ReadFile(filepath.Join(dataDir, addressFile))
	if err != nil {
		return "", "", "", err
	}
	var found announcement
	if err := json.Unmarshal(content, &found); err != nil {
		return "", "", "", fmt.Errorf("%s: %w", filepath.Join(dataDir, addressFile), err)
	}
	key, err = auth.ReadKeyFile(filepath.Join(dataDir, adminKeyFile))
	return found.URL, key, found.CAFile, err
}

// NewKey returns a new API key, and the hash by which Config.OperatorKeySHA256 names it.
func NewKey() (key, sha256 string) {
	key, record := auth.NewKey()
	return key, record.Hash
}

// announce writes the node's address for Locate, and returns it.
func announce(u *undo.Stack, config Config, address *net.TCPAddr, secure *tls.Config) (string, error) {
	scheme, host, caFile := "http", address.IP.String(), ""
	if address.IP.IsUnspecified() {
		host = "127.0.0.1"
	}
	if secure != nil {
		// A client must use a name that the certificate has.
		certificate, err := secure.GetCertificate(nil)
		if err != nil {
			return "", err
		}
		if leaf := certificate.Leaf; leaf.VerifyHostname(host) != nil && len(leaf.DNSNames) > 0 {
			host = leaf.DNSNames[0]
		}
		if caFile, err = filepath.Abs(config.TLS.Certificate); err != nil {
			return "", err
		}
		scheme = "https"
	}
	url := scheme + "://" + net.JoinHostPort(host, strconv.Itoa(address.Port))
	content, err := json.Marshal(announcement{url, caFile})
	if err != nil {
		return "", err
	}
	// On a full disk the node must still start, so that sandboxes can be deleted.
	path := filepath.Join(config.DataDir, addressFile)
	_ = os.WriteFile(path, content, 0o600)
	u.Push(func() { _ = os.Remove(path) })
	return url, nil
}
