// Package auth makes and checks API keys.
package auth

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"regexp"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/credential"
	"github.com/kilnvm/kiln/internal/durable"
	"github.com/kilnvm/kiln/internal/textfile"
	"github.com/kilnvm/kiln/node/internal/state"
)

// The names of the keys that the node looks after.
const (
	adminKeyName      = "admin"
	configuredKeyName = "configured"
)

var hashPattern = regexp.MustCompile(`^[0-9a-fA-F]{64}$`)

// IsHash reports whether text could be the hash of a key.
func IsHash(text string) bool { return hashPattern.MatchString(text) }

// Hash is what is stored of a key. With 160 random bits, a plain hash is enough.
func Hash(key string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(key))) }

// NewKey returns a new secret, and the start of its record.
func NewKey() (string, state.Key) {
	secret := credential.APIKey.New()
	return secret, state.Key{Hash: Hash(secret)}
}

// IsAdminKey reports whether a key is the one that EnsureAdminKey looks after.
func IsAdminKey(key *state.Key) bool { return key.Operator && key.Name == adminKeyName }

// IsConfiguredKey reports whether a key is the one that EnsureConfiguredKey looks after.
func IsConfiguredKey(key *state.Key) bool { return key.Operator && key.Name == configuredKeyName }

// Check finds the key that a caller has shown. find returns nil for an unknown hash.
func Check(find func(hash string) (*state.Key, error), key string) (*state.Key, error) {
	found, err := find(Hash(key))
	// A configured hash could be that of a guessable word.
	if err == nil && (found == nil || !credential.APIKey.Is(key)) {
		return nil, api.Errorf(api.CodeUnauthorized, "the API key is missing, unknown or revoked; send `Authorization: Bearer KEY` or set KILN_API_KEY (the operator's key is admin.key in the node's data folder)")
	}
	return found, err
}

// ReadKeyFile returns the key in a file, however an editor has saved it.
func ReadKeyFile(path string) (string, error) {
	content, err := textfile.Read(path)
	if err != nil {
		return "", err
	}
	key := strings.TrimSpace(string(content))
	if !credential.APIKey.Is(key) {
		return "", fmt.Errorf("%s does not hold a key (e2b_ and 40 hexadecimal digits); delete it and the node makes a new one", path)
	}
	return key, nil
}

// EnsureAdminKey makes the key in the file at path the operator's, and revokes the
// one that was there before. With no such file it writes a new key.
func EnsureAdminKey(db *state.DB, path string) error {
	key, err := ReadKeyFile(path)
	if errors.Is(err, fs.ErrNotExist) {
		key, _ = NewKey()
		err = durable.WriteFile(path, []byte(key+"\n"), 0o600)
	}
	if err != nil {
		return err
	}
	return ensure(db, adminKeyName, Hash(key))
}

// EnsureConfiguredKey makes the key with the given hash an operator's, and revokes the
// one that was configured before. An empty hash only revokes.
func EnsureConfiguredKey(db *state.DB, keyHash string) error {
	return ensure(db, configuredKeyName, strings.ToLower(keyHash))
}

func ensure(db *state.DB, name, keyHash string) error {
	keys, err := db.Keys()
	if err != nil {
		return err
	}
	known := false
	for _, other := range keys {
		if other.Hash == keyHash {
			// A key that was made through the API is taken over, so that it cannot be revoked.
			known = IsAdminKey(other) || other.Operator && other.Name == name
		} else if other.Operator && other.Name == name {
			if err := db.DeleteKey(other.Hash); err != nil {
				return err
			}
		}
	}
	if known || keyHash == "" {
		return nil
	}
	return db.PutKey(state.Key{Hash: keyHash, Name: name, Tenant: state.DefaultTenant, Operator: true, CreatedAt: time.Now().UTC()})
}
