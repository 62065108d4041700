package chunkstore

import (
	"bytes"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"

	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/store"
)

// An envelope is the form of every object but a pack: a line with a checksum, a
// line of JSON that anyone may read, and a sealed body that authenticates the JSON.
// The checksum lets a reader with no key tell damage from a different key.
type envelope struct {
	object string
	header []byte
	sealed []byte
}

// A stamp starts every envelope's JSON.
type stamp struct {
	Format int `json:"format"`
	// Key is the ID of the key that sealed the body, if there is a body.
	Key string `json:"key,omitempty"`
}

func envelopeSum(object string, rest []byte) []byte {
	h := sha256.New()
	h.Write([]byte(object + "\n"))
	h.Write(rest)
	return fmt.Appendf(nil, "kiln %x", h.Sum(nil))
}

// wrap encodes an envelope. With a nil key it has no body.
func wrap(object string, header any, key *keyring.Key, body []byte) []byte {
	line, err := json.Marshal(header)
	if err != nil {
		panic(err) // headers hold only strings and integers
	}
	rest := append(bytes.Clone(line), '\n')
	if key != nil {
		rest = key.Seal(rest, object, line, body)
	}
	return append(append(envelopeSum(object, rest), '\n'), rest...)
}

// errNewer marks an object that is whole, but that this version cannot read.
var errNewer = errors.New("upgrade Kiln")

// unwrap decodes an envelope's JSON into header. Nothing is authentic until open.
func unwrap(object string, data []byte, header any) (envelope, error) {
	sum, rest, _ := bytes.Cut(data, []byte("\n"))
	if !bytes.Equal(sum, envelopeSum(object, rest)) {
		return envelope{}, damaged(object, errors.New("its content does not match its name and checksum"))
	}
	line, sealed, _ := bytes.Cut(rest, []byte("\n"))
	var s stamp
	if json.Unmarshal(line, &s) == nil && s.Format > format {
		return envelope{}, fmt.Errorf("%s has format %d and this Kiln reads up to %d; %w", object, s.Format, format, errNewer)
	}
	if err := json.Unmarshal(line, header); err != nil {
		return envelope{}, damaged(object, err)
	}
	return envelope{object, line, sealed}, nil
}

func (e envelope) open(key *keyring.Key) ([]byte, error) {
	body, err := key.Open(e.object, e.header, e.sealed)
	if err != nil {
		return nil, damaged(e.object, err)
	}
	return body, nil
}

// swap is a conditional write that recognises its own content, which is what it
// meets when a reply was lost and the request repeated.
func (cs *Store) swap(ctx context.Context, object string, data []byte, from store.Version) (store.Version, error) {
	version, err := cs.store.PutIf(ctx, object, data, from)
	if !errors.Is(err, store.ErrConflict) {
		return version, err
	}
	current, version, getErr := cs.store.Get(ctx, object)
	if getErr != nil && !errors.Is(getErr, store.ErrNotFound) {
		return store.Absent, getErr
	}
	if !bytes.Equal(current, data) {
		return store.Absent, err
	}
	return version, nil
}
