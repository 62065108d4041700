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

// aead cannot fail, since a Key has the length for AES.
func (w wrapper) aead() cipher.AEAD {
	block, _ := aes.NewCipher(w.key[:])
	aead, _ := cipher.NewGCMWithRandomNonce(block)
	return aead
}

func (w wrapper) Wrap(fileKey []byte) ([]*age.Stanza, error) {
	return []*age.Stanza{{Type: stanzaType, Body: w.aead().Seal(nil, nil, fileKey, w.recipe)}}, nil
}

func (w wrapper) Unwrap(stanzas []*age.Stanza) ([]byte, error) {
	if len(stanzas) == 1 && stanzas[0].Type == stanzaType {
		if fileKey, err := w.aead().Open(nil, nil, stanzas[0].Body, w.recipe); err == nil {
			return fileKey, nil
		}
	}
	return nil, invalid("its snapshot was not sealed with its recipe and disk, so one of them has been altered")
}
