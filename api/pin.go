package api

import (
	"cmp"
	"context"
	"crypto/sha256"
	"crypto/tls"
	"crypto/x509"
	"encoding/hex"
	"errors"
	"fmt"
	"net/http"
	"net/http/httptrace"
	"slices"
	"strings"
)

// Fingerprint names a certificate's key: it is the SHA-256 of the DER form of the public
// key, in hexadecimal. A certificate that is issued again for the same key keeps it.
func Fingerprint(certificate *x509.Certificate) string {
	sum := sha256.Sum256(certificate.RawSubjectPublicKeyInfo)
	return hex.EncodeToString(sum[:])
}

// WithFingerprint trusts a node if its certificate has this Fingerprint, whatever its
// names, dates and signer, and trusts no other. Given several times, it trusts each.
// Colons and upper case are allowed. The URL must begin with https, and the transport of
// WithHTTPClient, if any, must be an *http.Transport.
func WithFingerprint(fingerprint string) Option {
	return func(c *Client) {
		c.pins = append(c.pins, strings.ToLower(strings.ReplaceAll(strings.TrimSpace(fingerprint), ":", "")))
	}
}

var errOtherKey = errors.New("that is not the fingerprint that was pinned")

// pin gives the client a transport that holds every connection to c.pins.
func (c *Client) pin() error {
	for _, pin := range c.pins {
		if sum, err := hex.DecodeString(pin); err != nil || len(sum) != sha256.Size {
			return errors.New("a fingerprint is 64 hexadecimal digits, as an appliance's console shows it")
		}
	}
	if !strings.HasPrefix(c.base, "https:") {
		return fmt.Errorf("a fingerprint protects nothing at %s, which has no TLS; use an https URL", c.base)
	}
	usual := cmp.Or(c.http.Transport, http.DefaultTransport)
	transport, ok := usual.(*http.Transport)
	if !ok || transport.DialTLSContext != nil || transport.DialTLS != nil { //nolint:staticcheck // either would skip the check
		return errors.New("a fingerprint needs an *http.Transport that makes its own TLS connections")
	}
	transport = transport.Clone()
	if transport.TLSClientConfig == nil {
		transport.TLSClientConfig = &tls.Config{}
	}
	// The handshake still proves that the node has the certificate's private key.
	transport.TLSClientConfig.InsecureSkipVerify = true
	transport.TLSClientConfig.VerifyConnection = func(state tls.ConnectionState) error {
		found := Fingerprint(state.PeerCertificates[0])
		if slices.Contains(c.pins, found) {
			return nil
		}
		return &tls.CertificateVerificationError{UnverifiedCertificates: state.PeerCertificates, Err: fmt.Errorf("it has %s, and %w", found, errOtherKey)}
	}
	c.http.Transport = transport
	return nil
}

// Certificate returns the certificate that the node serves, once the client has found it
// trustworthy. It is nil if the node serves plain HTTP.
func (c *Client) Certificate(ctx context.Context) (certificate *x509.Certificate, err error) {
	trace := &httptrace.ClientTrace{GotConn: func(info httptrace.GotConnInfo) {
		if conn, ok := info.Conn.(*tls.Conn); ok && strings.HasPrefix(c.base, "https:") {
			certificate = conn.ConnectionState().PeerCertificates[0]
		}
	}}
	if _, err := c.Node(httptrace.WithClientTrace(ctx, trace)); err != nil {
		return nil, err
	}
	return certificate, nil
}
