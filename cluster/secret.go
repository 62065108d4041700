package cluster

import (
	"bytes"
	"crypto/hkdf"
	"crypto/sha256"
	"errors"
	"fmt"
	"net/http"
	"slices"

	"github.com/hashicorp/memberlist"
)

const (
	minSecret       = 16
	maxSecrets      = 3
	fingerprintSize = 3
)

// A keyset is all that follows from a list of secrets. It never changes.
type keyset struct {
	secrets      []string
	fingerprints string // end to end
	trust
	// transport's connections were made under these keys, and retire with them.
	transport *http.Transport
}

func checkSecrets(secrets []string) error {
	switch {
	case len(secrets) == 0:
		return errors.New("a fleet needs a secret; make one with `openssl rand -hex 32`, and give it to every node")
	case len(secrets) > maxSecrets:
		return fmt.Errorf("there are %d secrets, and a node takes at most %d; remove those that are retired", len(secrets), maxSecrets)
	case slices.ContainsFunc(secrets, func(s string) bool { return len(s) < minSecret }):
		return fmt.Errorf("a fleet's secret has at least %d characters; make one with `openssl rand -hex 32`", minSecret)
	}
	return nil
}

func (c *Cluster) newKeyset(secrets []string) (*keyset, error) {
	if err := checkSecrets(secrets); err != nil {
		return nil, err
	}
	trust, err := newTrust(c.config.ID, derive(secrets, "authority"))
	keys := &keyset{secrets: slices.Clone(secrets), trust: trust, transport: c.newTransport()}
	for _, key := range derive(secrets, "fingerprint") {
		keys.fingerprints += string(key[:fingerprintSize])
	}
	return keys, err
}

// derive gives 32 bytes of each secret.
func derive(secrets []string, purpose string) (keys [][]byte) {
	for _, secret := range secrets {
		key, err := hkdf.Key(sha256.New, []byte(secret), []byte("kiln cluster 1"), purpose, 32)
		if err != nil {
			panic(err) // only for a length that SHA-256 cannot give
		}
		keys = append(keys, key)
	}
	return keys
}

// Keys returns a key of 32 bytes for each secret, the one in use first. Each purpose
// has keys of its own, which are the same on every node.
func (c *Cluster) Keys(purpose string) [][]byte {
	keys, _ := Keys(c.keys.Load().secrets, purpose) // which have been checked
	return keys
}

// Keys is Cluster.Keys for a node that has secrets, and may have no fleet yet.
func Keys(secrets []string, purpose string) ([][]byte, error) {
	return derive(secrets, "for "+purpose), checkSecrets(secrets)
}

// SetSecrets replaces Config.Secrets, for gossip and calls alike. A fleet changes its
// secret with no outage in three rounds, each finished on every node before the next:
// old and new, then new and old, then new alone.
func (c *Cluster) SetSecrets(secrets []string) error {
	c.rotating.Lock()
	defer c.rotating.Unlock()
	old := c.keys.Load()
	if slices.Equal(old.secrets, secrets) {
		return nil
	}
	next, err := c.newKeyset(secrets)
	if err != nil {
		return err
	}
	if err := setKeys(c.ring, derive(secrets, "gossip")); err != nil {
		return err
	}
	c.keys.Store(next)
	old.transport.CloseIdleConnections()
	c.log.Info("the fleet's secrets have changed", "fingerprints", splitFingerprints(next.fingerprints))
	c.view.announce()
	c.Refresh()
	return nil
}

// splitFingerprints splits fingerprints that stand end to end.
func splitFingerprints(fingerprints string) (each []string) {
	for one := range slices.Chunk([]byte(fingerprints), fingerprintSize) {
		each = append(each, fmt.Sprintf("%x", one))
	}
	return each
}

// setKeys never leaves the ring empty, which would mean no encryption.
func setKeys(ring *memberlist.Keyring, keys [][]byte) (err error) {
	for _, key := range keys {
		err = errors.Join(err, ring.AddKey(key))
	}
	err = errors.Join(err, ring.UseKey(keys[0]))
	// From the end, since RemoveKey shifts the rest under those who are reading them.
	for _, held := range slices.Backward(slices.Clone(ring.GetKeys())) {
		if !slices.ContainsFunc(keys, func(key []byte) bool { return bytes.Equal(key, held) }) {
			err = errors.Join(err, ring.RemoveKey(held))
		}
	}
	return err
}
