package hostsetup

import (
	"crypto/tls"
	"crypto/x509"
	"net/http"
	"os"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
)

// served is the certificate that the node was given.
func (m *machine) served() *x509.Certificate {
	m.t.Helper()
	m.want(m.read(hostconfig.NodeFile), hostconfig.CertificateFile, hostconfig.KeyFile)
	pair, err := tls.LoadX509KeyPair(m.path(hostconfig.CertificateFile), m.path(hostconfig.KeyFile))
	m.check(err)
	return pair.Leaf
}

func TestAHostMakesItsOwnCertificate(t *testing.T) {
	m := newMachine(t)
	m.check(m.write(esp, named("first")))
	status := m.boot("")
	first := m.served()
	if status.URL != "https://127.0.0.1:7070" || status.Config.Fingerprint != api.Fingerprint(first) || status.Config.Warnings != nil {
		t.Errorf("the status is %+v", status)
	}
	m.want(Console{m.Machine}.summary(t.Context(), noNode), "Fingerprint: "+api.Fingerprint(first)+"\n")
	if info, err := os.Stat(m.path(keyFile)); err != nil || info.Mode().Perm() != 0o600 {
		t.Errorf("the key's file: %v, %v", info, err)
	}
	if m.boot(""); !m.served().Equal(first) {
		t.Error("a reboot changed the certificate")
	}

	m.check(m.write(esp, named("second")+"node.ingress.domain = '*.Sbx.Test.'\n[network]\ninterfaces = ['eno1']\naddresses = ['192.0.2.7/24']"))
	m.boot("")
	second, roots := m.served(), x509.NewCertPool()
	if api.Fingerprint(second) != api.Fingerprint(first) {
		t.Error("new names changed the fingerprint")
	}
	roots.AddCert(second)
	for _, name := range []string{"second", "192.0.2.7", "127.0.0.1", "8000-id.sbx.test"} {
		if _, err := second.Verify(x509.VerifyOptions{DNSName: name, Roots: roots}); err != nil || second.IsCA {
			t.Errorf("for %s: %v", name, err)
		}
	}

	// Nobody could log in to mend it.
	m.check(m.write(keyFile, "damaged"))
	if status := m.boot(""); status.Config.Fingerprint != api.Fingerprint(m.served()) || status.Config.Fingerprint == api.Fingerprint(first) {
		t.Errorf("after the key was damaged: %+v", status)
	}
}

func TestPlainHTTPIsAskedForByName(t *testing.T) {
	m := newMachine(t)
	m.check(m.write(esp, named("proxied")+"tls.plain_http = true"))
	if status := m.boot(""); !strings.HasPrefix(status.URL, "http:") || status.Config.Fingerprint != "" || status.Config.Warnings != nil {
		t.Errorf("the status is %+v", status)
	}
	m.want(m.read(hostconfig.NodeFile), "plain_http = true")
}

// noNode is a client that dials nothing.
var noNode = &http.Client{Transport: http.NewFileTransport(http.Dir(os.DevNull))}
