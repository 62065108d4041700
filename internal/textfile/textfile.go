// Package textfile reads files that a person has saved with an editor.
package textfile

import (
	"crypto/x509"
	"fmt"
	"os"

	"golang.org/x/text/encoding/unicode"
	"golang.org/x/text/transform"
)

// Decode returns UTF-8 with no byte order mark. Content that has no mark stays as it is.
func Decode(content []byte) []byte {
	text, _, _ := transform.Bytes(unicode.BOMOverride(transform.Nop), content) // damaged UTF-16 becomes U+FFFD
	return text
}

// Read is [os.ReadFile] and then [Decode].
func Read(path string) ([]byte, error) {
	content, err := os.ReadFile(path)
	return Decode(content), err
}

// Roots returns the system's certificate authorities and those of a PEM file. With no
// file it returns nil, which to crypto/tls means the system's.
func Roots(path string) (*x509.CertPool, error) {
	if path == "" {
		return nil, nil
	}
	roots, err := x509.SystemCertPool()
	if err != nil {
		roots = x509.NewCertPool()
	}
	return roots, AddRoots(roots, path)
}

// AddRoots adds the certificates of a PEM file, which must have at least one.
func AddRoots(roots *x509.CertPool, path string) error {
	pem, err := Read(path)
	if err == nil && !roots.AppendCertsFromPEM(pem) {
		return fmt.Errorf("%s holds no PEM certificate", path)
	}
	return err
}
