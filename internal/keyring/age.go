package keyring

import (
	"context"
	"fmt"
	"strings"

	"filippo.io/age"

	"github.com/kilnvm/kiln/internal/textfile"
)

// identities are the keys of an age identity file, in its order.
type identities []*Key

// FromFile derives a tenant's keys from an age identity file. There is at least one,
// and the first is the one to write with.
func FromFile(path, tenant string) ([]*Key, error) { return readIdentities(tenant, path) }

func readIdentities(tenant, path string) (identities, error) {
	text, err := textfile.Read(path)
	if err != nil {
		return nil, fmt.Errorf("the key is missing: %w; restore the file, or make a new one with age-keygen", err)
	}
	var keys identities
	for i, line := range strings.Split(string(text), "\n") {
		line = strings.TrimSpace(line)
		if line == "" || line[0] == '#' {
			continue
		}
		// The parser's error is dropped because it can quote the line.
		if _, err := age.ParseIdentities(strings.NewReader(line)); err != nil {
			return nil, fmt.Errorf("line %d of %s is not an age identity; it must be an AGE-SECRET-KEY line from age-keygen, not a recipient, a plug-in's or a file with a passphrase", i+1, path)
		}
		keys = append(keys, newKey("age", tenant, []byte(line)))
	}
	if len(keys) == 0 {
		return nil, fmt.Errorf("the key is missing: %s has no identity; make one with age-keygen", path)
	}
	return keys, nil
}

func (keys identities) key(_ context.Context, id string) (*Key, error) {
	for _, key := range keys {
		if id == "" || id == key.id {
			return key, nil
		}
	}
	return nil, wrongKey(id)
}
