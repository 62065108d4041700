package trust

import (
	"bytes"
	"crypto/ed25519"
	"crypto/rand"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"testing"

	keystore "github.com/pavlo-v-chernykh/keystore-go/v4"
	"software.sslmate.com/src/go-pkcs12"
)

func newAuthority(t *testing.T, name string) (*x509.Certificate, string) {
	public, private, _ := ed25519.GenerateKey(nil)
	self := &x509.Certificate{IsCA: true, BasicConstraintsValid: true}
	self.Subject.CommonName = name
	raw, err := x509.CreateCertificate(rand.Reader, self, self, public, private)
	check(t, err)
	parsed, err := x509.ParseCertificate(raw)
	check(t, err)
	return parsed, string(pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: raw}))
}

func TestEachRuntimeOfJavaKeepsItsRootsAndGetsOneCA(t *testing.T) {
	root := t.TempDir()
	own, _ := newAuthority(t, "own")
	content, err := pkcs12.Passwordless.EncodeTrustStore([]*x509.Certificate{own}, "")
	check(t, err)
	stores := []string{"opt/jdk/lib", "usr/lib/jvm/8/jre/lib", "named/lib", "home/me/on-path/lib"}
	for _, dir := range stores {
		check(t, write(filepath.Join(root, dir, "security/cacerts"), string(content), 0o644))
	}
	var java Java
	for _, name := range []string{"first", "second"} {
		ca, certificate := newAuthority(t, name)
		check(t, java.Update(root, certificate, []string{"JAVA_HOME=/named", "PATH=/usr/bin:/home/me/on-path/bin"}))
		for _, dir := range stores {
			content, err := os.ReadFile(filepath.Join(root, dir, "security/cacerts"))
			check(t, err)
			store := keystore.New(keystore.WithOrderedAliases())
			check(t, store.Load(bytes.NewReader(content), []byte(javaPassword)))
			var got [][]byte
			for _, alias := range store.Aliases() {
				entry, _ := store.GetTrustedCertificateEntry(alias)
				got = append(got, entry.Certificate.Content)
			}
			if !slices.EqualFunc(got, [][]byte{ca.Raw, own.Raw}, bytes.Equal) {
				t.Errorf("%s has %q after the %s CA", dir, store.Aliases(), name)
			}
		}
	}
}

func TestFirefoxKeepsTheImagesPolicies(t *testing.T) {
	root := t.TempDir()
	file := filepath.Join(root, firefoxPolicy)
	check(t, write(file, "\ufeff"+`{"policies": {"DisableTelemetry": true, "Certificates": {"Install": ["own.crt"]}}}`, 0o644))
	for range 2 {
		check(t, pointBrowsers(root))
		wantFile(t, file, fmt.Sprintf(`{"policies":{"Certificates":{"Install":["own.crt",%q]},"DisableTelemetry":true}}`, filepath.Join(root, caFile)))
	}
}
