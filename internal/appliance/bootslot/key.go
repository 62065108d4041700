package bootslot

import (
	"crypto/ed25519"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"

	"github.com/kilnvm/kiln/internal/textfile"
)

// ReadPrivateKey reads a signing key in OpenSSL's form.
func ReadPrivateKey(path string) (ed25519.PrivateKey, error) {
	return readKey[ed25519.PrivateKey](path, x509.ParsePKCS8PrivateKey, "private key without a password; `openssl genpkey -algorithm ed25519` makes one")
}

// ReadPublicKey reads the public half of a signing key in OpenSSL's form.
func ReadPublicKey(path string) (ed25519.PublicKey, error) {
	return readKey[ed25519.PublicKey](path, x509.ParsePKIXPublicKey, "public key; `openssl pkey -pubout` prints that of a signing key")
}

func readKey[Key any](path string, parse func([]byte) (any, error), wanted string) (key Key, err error) {
	text, err := textfile.Read(path)
	if err != nil {
		return key, fmt.Errorf("read a key: %w", err)
	}
	if block, _ := pem.Decode(text); block != nil {
		parsed, _ := parse(block.Bytes)
		if key, ok := parsed.(Key); ok {
			return key, nil
		}
	}
	return key, fmt.Errorf("%s holds no Ed25519 %s", path, wanted)
}

// EncodePrivateKey is the reverse of ReadPrivateKey.
func EncodePrivateKey(key ed25519.PrivateKey) []byte {
	der, _ := x509.MarshalPKCS8PrivateKey(key) // fails only for other kinds of key
	return pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})
}

// EncodePublicKey is the reverse of ReadPublicKey.
func EncodePublicKey(key ed25519.PublicKey) []byte {
	der, _ := x509.MarshalPKIXPublicKey(key) // as above
	return pem.EncodeToMemory(&pem.Block{Type: "PUBLIC KEY", Bytes: der})
}

func (s *Slots) trustedKeys() ([]ed25519.PublicKey, error) {
	dir := filepath.Join(s.root, KeyDir)
	files, err := os.ReadDir(dir)
	if err != nil {
		return nil, err
	}
	keys := make([]ed25519.PublicKey, len(files))
	for i, f := range files {
		if keys[i], err = ReadPublicKey(filepath.Join(dir, f.Name())); err != nil {
			return nil, err
		}
	}
	return keys, nil
}
