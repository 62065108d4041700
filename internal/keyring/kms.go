package keyring

import (
	"context"
	"errors"
	"fmt"
	"strconv"
	"strings"
)

// A KMS holds a key that wraps data keys, and never gives that key out. What it wraps opens
// only with the same label, and nobody can wrap without asking it.
type KMS interface {
	// Wrap uses the key's latest version, whose number is above zero and above all earlier ones.
	Wrap(ctx context.Context, label, secret []byte) (wrapped string, version int, err error)
	Unwrap(ctx context.Context, label []byte, wrapped string, version int) ([]byte, error)
}

// Each error of a KMS matches one of these. Only the first is no verdict on the key.
var (
	ErrUnreachable = errors.New("the key is unreachable")
	ErrRefused     = errors.New("the key is refused")
	ErrUnusable    = errors.New("the key is missing or unusable")
)

// The kinds of KMS. One starts the ID of each data key, each ciphertext, and their object's name.
const (
	vaultKind = "vault"
	cloudKind = "kms"
)

// joinVersion gives the form of a stored ciphertext, which is also that of Vault's answers.
func joinVersion(kind string, version int, rest string) string {
	return fmt.Sprintf("%s:v%d:%s", kind, version, rest)
}

// splitVersion undoes joinVersion. Its version is zero for a text of another form.
func splitVersion(s string) (kind string, version int, rest string) {
	kind, s, _ = strings.Cut(s, ":v")
	number, rest, _ := strings.Cut(s, ":")
	if version, err := strconv.Atoi(number); err == nil && version > 0 {
		return kind, version, rest
	}
	return "", 0, ""
}

func versionOf(s string) int {
	_, version, _ := splitVersion(s)
	return version
}
