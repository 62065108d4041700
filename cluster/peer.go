package cluster

import (
	"context"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"crypto/x509/pkix"
	"errors"
	"fmt"
	"net"
	"net/http"
	"time"
)

// ErrUnreachable means that no connection to a member could be made, so that nothing
// was sent to it.
var ErrUnreachable = errors.New("cannot be reached")

const dialTimeout = 3 * time.Second

// trust is a node's certificate, and the authorities whose certificates it takes. Each
// secret is the seed of one authority, so whoever has a secret can be any node.
type trust struct {
	certificate tls.Certificate
	roots       *x509.CertPool
	issuers     map[string]bool // the roots' names
}

func newTrust(id string, seeds [][]byte) (trust, error) {
	t := trust{roots: x509.NewCertPool(), issuers: map[string]bool{}}
	// A certificate lasts as long as its secret, whatever a host's clock says.
	from, until := time.Unix(0, 0), time.Date(9999, 1, 1, 0, 0, 0, 0, time.UTC)
	for i, seed := range seeds {
		signer := ed25519.NewKeyFromSeed(seed)
		root := &x509.Certificate{
			Subject: pkix.Name{CommonName: fmt.Sprintf("Kiln fleet %.16x", signer.Public())}, NotBefore: from, NotAfter: until,
			IsCA: true, BasicConstraintsValid: true, KeyUsage: x509.KeyUsageCertSign,
		}
		root, err := issue(root, root, signer, signer)
		if err != nil {
			return t, err
		}
		t.roots.AddCert(root)
		t.issuers[root.Subject.CommonName] = true
		if i > 0 {
			continue
		}
		_, key, err := ed25519.GenerateKey(nil)
		if err != nil {
			return t, err
		}
		leaf, err := issue(&x509.Certificate{
			Subject: pkix.Name{CommonName: id}, DNSNames: []string{hostOf(id)}, NotBefore: from, NotAfter: until,
			KeyUsage: x509.KeyUsageDigitalSignature, ExtKeyUsage: []x509.ExtKeyUsage{x509.ExtKeyUsageServerAuth, x509.ExtKeyUsageClientAuth},
		}, root, key, signer)
		if err != nil {
			return t, err
		}
		t.certificate = tls.Certificate{Certificate: [][]byte{leaf.Raw}, PrivateKey: key, Leaf: leaf}
	}
	return t, nil
}

func issue(template, parent *x509.Certificate, key, signer ed25519.PrivateKey) (*x509.Certificate, error) {
	der, err := x509.CreateCertificate(rand.Reader, template, parent, key.Public(), signer)
	if err != nil {
		return nil, fmt.Errorf("make the node's certificate: %w", err)
	}
	return x509.ParseCertificate(der)
}

func hostOf(id string) string { return id + ".node.kiln.internal" }

// ServerTLS returns the settings for the listener on Config.PeerPort. It takes only
// members of the fleet, and follows SetSecrets.
func (c *Cluster) ServerTLS() *tls.Config {
	return &tls.Config{MinVersion: tls.VersionTLS13, GetConfigForClient: func(*tls.ClientHelloInfo) (*tls.Config, error) {
		keys := c.keys.Load()
		return &tls.Config{
			MinVersion: tls.VersionTLS13, Certificates: []tls.Certificate{keys.certificate}, SessionTicketsDisabled: true,
			ClientAuth: tls.RequireAndVerifyClientCert, ClientCAs: keys.roots,
		}, nil
	}}
}

// Peer returns the member that sent a request to a listener with ServerTLS. ok is false
// for any other request, and once the secret behind its connection has been retired.
func (c *Cluster) Peer(r *http.Request) (id string, ok bool) {
	if r.TLS == nil || len(r.TLS.VerifiedChains) == 0 {
		return "", false
	}
	leaf := r.TLS.VerifiedChains[0][0]
	if !c.keys.Load().issuers[leaf.Issuer.CommonName] {
		return "", false
	}
	return leaf.Subject.CommonName, true
}

// Dial connects to a member's listener for peers, whatever gossip believes of its
// liveness. Every error is ErrUnreachable.
func (c *Cluster) Dial(ctx context.Context, id string) (net.Conn, error) {
	m, ok := c.view.member(id)
	if !ok {
		return nil, fmt.Errorf("the node %.40q %w: %w", id, ErrUnreachable, ErrUnknown)
	}
	keys := c.keys.Load()
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	plain, err := c.dial(ctx, "tcp", m.PeerAddress)
	if err == nil {
		conn := tls.Client(plain, &tls.Config{
			MinVersion: tls.VersionTLS13, ServerName: hostOf(id), RootCAs: keys.roots, Certificates: []tls.Certificate{keys.certificate},
		})
		if err = conn.HandshakeContext(ctx); err == nil {
			return conn, nil
		}
		_ = plain.Close()
	}
	return nil, fmt.Errorf("the node %s %w: %w", id, ErrUnreachable, err)
}

// Transport carries requests for https://ID/PATH to the member with that id. It speaks
// HTTP/1.1, so that a connection can be upgraded.
func (c *Cluster) Transport() http.RoundTripper { return transport{c} }

type transport struct{ c *Cluster }

func (t transport) RoundTrip(r *http.Request) (*http.Response, error) {
	return t.c.keys.Load().transport.RoundTrip(r)
}

func (c *Cluster) newTransport() *http.Transport {
	dial := func(ctx context.Context, _, address string) (net.Conn, error) {
		id, _, _ := net.SplitHostPort(address)
		return c.Dial(ctx, id)
	}
	return &http.Transport{
		DialTLSContext: dial, DialContext: dial, // no scheme leads outside the fleet, or round TLS
		DisableCompression: true, MaxIdleConns: 1024, MaxIdleConnsPerHost: 64, IdleConnTimeout: 90 * time.Second,
	}
}
