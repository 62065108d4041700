// Package recovery seals a disk's recovery key to an operator's age keys, and opens it again.
package recovery

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"strings"

	"filippo.io/age"
	"filippo.io/age/armor"
)

// MaxRecipients keeps a sealed key small enough for the disk's header, which for a moment has two.
const MaxRecipients = 8

// NewKey returns an operator's secret key, and its public one.
func NewKey() (identity, recipient string, err error) {
	key, err := age.GenerateX25519Identity()
	if err != nil {
		return "", "", err
	}
	return key.String(), key.Recipient().String(), nil
}

// Check refuses what Seal would. It quotes no entry, which may be a secret key by mistake.
func Check(recipients []string) error {
	_, err := parse(recipients)
	return err
}

func parse(recipients []string) (parsed []age.Recipient, err error) {
	if len(recipients) > MaxRecipients {
		return nil, fmt.Errorf("there are %d keys, and a disk has room for %d", len(recipients), MaxRecipients)
	}
	for i, text := range recipients {
		recipient, err := age.ParseX25519Recipient(strings.TrimSpace(text))
		if err != nil {
			return nil, fmt.Errorf("entry %d is not a public key of age, like age1…; `kiln host new-recovery-key` makes one", i+1)
		}
		parsed = append(parsed, recipient)
	}
	return parsed, nil
}

// Seal returns an armoured age file, which any one of the recipients can open.
func Seal(key string, recipients []string) (string, error) {
	parsed, err := parse(recipients)
	if err != nil {
		return "", err
	}
	var sealed strings.Builder
	text := armor.NewWriter(&sealed)
	plain, err := age.Encrypt(text, parsed...)
	if err != nil {
		return "", err
	}
	_, err = io.WriteString(plain, key)
	err = errors.Join(err, plain.Close(), text.Close())
	return sealed.String(), err
}

// Open reverses Seal, with the content of a file of secret keys.
func Open(sealed string, identityFile []byte) (string, error) {
	var keys bytes.Buffer
	for line := range bytes.Lines(identityFile) {
		keys.Write(bytes.TrimSpace(line))
		keys.WriteByte('\n')
	}
	identities, err := age.ParseIdentities(&keys)
	if err != nil {
		return "", errors.New("it is not a secret key of age; give the file that `kiln host new-recovery-key` wrote")
	}
	plain, err := age.Decrypt(armor.NewReader(strings.NewReader(sealed)), identities...)
	if err != nil {
		return "", fmt.Errorf("it is not among the disk's recovery_recipients: %w", err)
	}
	key, err := io.ReadAll(io.LimitReader(plain, 1024))
	return string(key), err
}
