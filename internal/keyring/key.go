package keyring

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/hkdf"
	"crypto/hmac"
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"hash"
)

// ClearID is the ID of the key of tenants that have none. That key adds a
// checksum against accidents, and neither hides nor authenticates.
const ClearID = "none"

var clearKey = &Key{id: ClearID}

var errOpen = errors.New("its content does not match its name and checksum")

// A Key seals objects and names chunks.
type Key struct {
	id   string
	root []byte // nil in the clear
}

// newKey binds a secret to one tenant, so that tenants may share a secret and
// still share no key.
func newKey(kind, tenant string, secret []byte) *Key {
	k := &Key{root: must(hkdf.Extract(sha256.New, secret, []byte("kiln store 1 "+tenant)))}
	k.id = kind + ":" + hex.EncodeToString(k.derive("id")[:8])
	return k
}

func (k *Key) derive(purpose string) []byte {
	return must(hkdf.Expand(sha256.New, k.root, purpose, 32))
}

// must is for calls that fail only on key sizes, which are fixed here.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// ID is a public fingerprint by which Keyring.Find finds the key again.
func (k *Key) ID() string { return k.id }

// String keeps the secret out of logs.
func (k *Key) String() string { return k.id }

// NewHash returns the hash that names chunks: HMAC-SHA-256, or SHA-256 in the clear.
func (k *Key) NewHash() hash.Hash {
	if k.root == nil {
		return sha256.New()
	}
	return hmac.New(sha256.New, k.derive("chunks"))
}

// aead gives each object name an AES-256-GCM key of its own, which binds the
// content to the name and keeps random nonces far from their limit.
func (k *Key) aead(name string) cipher.AEAD {
	return must(cipher.NewGCMWithRandomNonce(must(aes.NewCipher(k.derive("object " + name)))))
}

const checksumSize = 16

func checksum(name string, label, content []byte) []byte {
	h := sha256.New()
	_, _ = fmt.Fprintf(h, "%q %d ", name, len(label))
	h.Write(label)
	h.Write(content)
	return h.Sum(nil)[:checksumSize]
}

// Seal appends content to dst in a form that opens only with the same key, object
// name and label. The label is authenticated but not included.
func (k *Key) Seal(dst []byte, name string, label, content []byte) []byte {
	if k.root == nil {
		return append(append(dst, content...), checksum(name, label, content)...)
	}
	return k.aead(name).Seal(dst, nil, content, label)
}

// Open reverses Seal. The result may share memory with sealed.
func (k *Key) Open(name string, label, sealed []byte) ([]byte, error) {
	if k.root == nil {
		n := len(sealed) - checksumSize
		if n < 0 || !bytes.Equal(sealed[n:], checksum(name, label, sealed[:n])) {
			return nil, errOpen
		}
		return sealed[:n], nil
	}
	content, err := k.aead(name).Open(nil, nil, sealed, label)
	if err != nil {
		return nil, errOpen
	}
	return content, nil
}
