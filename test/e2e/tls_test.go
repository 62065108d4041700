package e2e

import (
	"crypto/ed25519"
	"crypto/rand"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"net"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

// selfSigned adds its certificate to roots.
func selfSigned(t testing.TB, name string, roots *x509.CertPool) (certificate, key []byte) {
	public, private, err := ed25519.GenerateKey(nil)
	check(t, err)
	model := &x509.Certificate{DNSNames: []string{name}, IPAddresses: []net.IP{{127, 0, 0, 1}}, NotBefore: time.Now(), NotAfter: time.Now().Add(time.Hour)}
	model.Subject.CommonName = name
	certificate = pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: must(x509.CreateCertificate(rand.Reader, model, model, public, private))(t)})
	roots.AppendCertsFromPEM(certificate)
	return certificate, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: must(x509.MarshalPKCS8PrivateKey(private))(t)})
}

func (n *testNode) startWithTLS(t testing.TB, roots *x509.CertPool) (certificateFile, keyFile string) {
	certificateFile, keyFile = filepath.Join(n.dir, "cert.pem"), filepath.Join(n.dir, "key.pem")
	certificate, key := selfSigned(t, "first", roots)
	check(t, os.WriteFile(certificateFile, certificate, 0o600))
	check(t, os.WriteFile(keyFile, key, 0o600))
	n.config += "[tls]\ncertificate = '" + certificateFile + "'\nkey = '" + keyFile + "'\n"
	n.start(t)
	trusting := &http.Client{Transport: &http.Transport{TLSClientConfig: &tls.Config{RootCAs: roots}}}
	n.Client = must(api.NewClient(n.url, n.key, api.WithHTTPClient(trusting)))(t)
	return certificateFile, keyFile
}

func TestTheAPIsCertificateReloads(t *testing.T) {
	n := newNode(t, "")
	roots := x509.NewCertPool()
	served := func() string {
		conn := must(tls.Dial("tcp", strings.TrimPrefix(n.url, "https://"), &tls.Config{RootCAs: roots}))(t)
		defer conn.Close()
		return conn.ConnectionState().PeerCertificates[0].DNSNames[0]
	}

	certificateFile, keyFile := n.startWithTLS(t, roots)
	defer n.stop(syscall.SIGTERM)
	equal(t, "the certificate", served(), "first")

	certificate, key := selfSigned(t, "second", roots)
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
