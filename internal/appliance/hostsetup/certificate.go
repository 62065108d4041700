package hostsetup

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"encoding/pem"
	"fmt"
	"math/big"
	"net"
	"net/netip"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
)

const (
	// keyFile holds the key of the host's own certificates, which is what clients pin.
	keyFile = "/var/lib/kiln/host-key.pem"
	// lockedKeyFile stands in for it while the data disk is locked.
	lockedKeyFile = "/run/kiln/locked-key.pem"
)

// keyIn returns the key in a file, which it makes if there is none that can be read.
func (h *Host) keyIn(file string) (key *ecdsa.PrivateKey, text string, err error) {
	text = h.read(file)
	if block, _ := pem.Decode([]byte(text)); block != nil {
		if key, err = x509.ParseECPrivateKey(block.Bytes); err == nil {
			return key, text, nil
		}
	}
	if key, err = ecdsa.GenerateKey(elliptic.P256(), rand.Reader); err != nil {
		return nil, "", err
	}
	der, err := x509.MarshalECPrivateKey(key)
	if err != nil {
		return nil, "", err
	}
	text = string(pem.EncodeToMemory(&pem.Block{Type: "EC PRIVATE KEY", Bytes: der}))
	if err := h.write(file, text); err != nil {
		return nil, "", fmt.Errorf("save the key of the host's certificate: %w", err)
	}
	return key, text, nil
}

// certificateOf signs a certificate for loopback and some names and addresses. The same
// ones give the same bytes, so a copy that a client trusts stays good from boot to boot.
func (h *Host) certificateOf(file string, names ...string) (hostconfig.TLS, error) {
	key, keyText, err := h.keyIn(file)
	if err != nil {
		return hostconfig.TLS{}, err
	}
	names = slices.Compact(slices.Sorted(slices.Values(append([]string{"localhost", "127.0.0.1", "::1"}, names...))))
	serial := sha256.Sum256(fmt.Append(nil, keyText, names))
	model := &x509.Certificate{
		SerialNumber: new(big.Int).SetBytes(serial[:16]), Subject: pkix.Name{CommonName: fmt.Sprintf("Kiln host %x", serial[:4])},
		// The host's clock may be wrong, and nobody is there to renew.
		NotBefore: time.Unix(0, 0), NotAfter: time.Date(9999, 12, 31, 23, 59, 59, 0, time.UTC),
		KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth}, BasicConstraintsValid: true,
	}
	for _, name := range names {
		if ip := net.ParseIP(name); ip != nil {
			model.IPAddresses = append(model.IPAddresses, ip)
		} else {
			model.DNSNames = append(model.DNSNames, name)
		}
	}
	// With no source of randomness, ECDSA signs as RFC 6979 says.
	der, err := x509.CreateCertificate(nil, model, model, key.Public(), key)
	return hostconfig.TLS{Certificate: string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: der})), Key: keyText}, err
}

// withCertificate returns a config that has the host's own certificate, if it needs one. That is
// for the names in the config, and for more.
func (h *Host) withCertificate(config hostconfig.Config, more ...string) (_ *hostconfig.Config, err error) {
	if config.TLS == (hostconfig.TLS{}) {
		config.TLS, err = h.certificateOf(keyFile, append(config.Names(), more...)...)
	}
	return &config, err
}

// leasedAddresses leaves out IPv6, whose addresses come at no set time.
func leasedAddresses() (list []string) {
	for _, address := range Addresses() {
		if subnet, err := netip.ParsePrefix(address); err == nil && subnet.Addr().Is4() {
			list = append(list, subnet.Addr().String())
		}
	}
	return list
}

// fingerprint is empty without a certificate.
func fingerprint(files hostconfig.TLS) string {
	pair, err := tls.X509KeyPair([]byte(files.Certificate), []byte(files.Key))
	if err != nil {
		return ""
	}
	return api.Fingerprint(pair.Leaf)
}
