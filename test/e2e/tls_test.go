package e2e

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"
)

func TestTheAPIsCertificateReloads(t *testing.T) {
	n := newNode(t, "")
	certificateFile, keyFile := filepath.Join(n.dir, "cert.pem"), filepath.Join(n.dir, "key.pem")
	roots := x509.NewCertPool()
	issue := func(name string) (certificate, key []byte) {
		public, private, err := ed25519.GenerateKey(nil)
		check(t, err)
		model := &x509.Certificate{DNSNames: []string{name}, IPAddresses: []net.IP{{127, 0, 0, 1}}, NotAfter: time.Now().Add(time.Hour)}
		certificate = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: must(x509.CreateCertificate(rand.Reader, model, model, public, private))(t)})
		roots.AppendCertsFromPEM(certificate)
		return certificate, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(private))(t)})
	}
	served := func() string {
		conn := must(tls.Dial("tcp", strings.TrimPrefix(n.url, "https://"), &tls.Config{RootCAs: roots}))(t)
		defer conn.Close()
		return conn.ConnectionState().PeerCertificates[0].DNSNames[0]
	}

	certificate, key := issue("first")
	check(t, os.WriteFile(certificateFile, certificate, 0o600))
	check(t, os.WriteFile(keyFile, key, 0o600))
	n.config += "[tls]\ncertificate = '" + certificateFile + "'\nkey = '" + keyFile + "'\n"
	n.start(t)
	defer n.stop(syscall.SIGTERM)
	equal(t, "the certificate", served(), "first")

	certificate, key = issue("second")
	check(t, os.WriteFile(certificateFile, certificate, 0o600))
	equal(t, "the certificate while only half is renewed", served(), "first")
	check(t, os.WriteFile(keyFile, key, 0o600))
	equal(t, "the renewed certificate", served(), "second")

	// The CLI finds the local node, and trusts it, by the data folder alone.
	status := n.command(t.Context(), "status")
	status.Env = append(status.Env, "KILN_URL=", "KILN_API_KEY=", "KILN_DATA_DIR="+n.dataDir)
	output, err := status.CombinedOutput()
	if err != nil {
		t.Errorf("kiln status: %v\n%s", err, output)
	}
}
