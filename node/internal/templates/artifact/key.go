package artifact

import (
	"crypto/aes"
	"crypto/cipher"
	"crypto/sha256"
	"fmt"

	"filippo.io/age"
)

// A Key seals one tenant's snapshots.
type Key [32]byte

// ID tells keys apart, and gives nothing of one away.
func (k Key) ID() string {
	return fmt.Sprintf("%.16x", sha256.Sum256(append([]byte("kiln parcel key 1 "), k[:]...)))
}

// wrapper is an age recipient and identity with a symmetric key. Unlike with age's public
// keys, only who can open a file can have made it.
type wrapper struct {
	key    Key
	recipe []byte
}

const stanzaType = "kiln-template-1"

func (w wrapper) aead() (cipher.AEAD, error) {
	block, err := aes.NewCipher(w.key[:])
	if err != nil {
		return nil, err
	}
	return cipher.NewGCMWithRandomNonce(block)
}

func (w wrapper) Wrap(fileKey []byte) ([]*age.Stanza, error) {
	aead, err := w.aead()
	if err != nil {
		return nil, err
	}
	return []*age.Stanza{{Type: stanzaType, Body: aead.Seal(nil, nil, fileKey, w.recipe)}}, nil
}

func (w wrapper) Unwrap(stanzas []*age.Stanza) ([]byte, error) {
	aead, err := w.aead()
	if err != nil {
		return nil, err
	}
	if len(stanzas) == 1 && stanzas[0].Type == stanzaType {
		if fileKey, err := aead.Open(nil, nil, stanzas[0].Body, w.recipe); err == nil {
			return fileKey, nil
		}
	}
	return nil, invalid("its snapshot was not sealed with its recipe and disk, so one of them has been altered")
}
