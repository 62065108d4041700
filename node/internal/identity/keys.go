package identity

import (
	"crypto/ecdsa"
	"crypto/elliptic"
	"crypto/rand"
	"encoding/json"
	"slices"
	"time"

	"github.com/go-jose/go-jose/v4"
)

const algorithm = jose.ES256

// retiredFor outlasts a token, also one from a node that was slow to hear of the rotation.
const retiredFor = time.Hour

// A keySet never changes. Its next key is published a whole rotation ahead, so that a verifier
// with a cached or an exported copy of the keys knows each before its first token.
type keySet struct {
	Current jose.JSONWebKey `json:"current"`
	Since   time.Time       `json:"since"`
	Next    jose.JSONWebKey `json:"next"`
	Retired []retiredKey    `json:"retired,omitempty"`
}

type retiredKey struct {
	Key   jose.JSONWebKey `json:"key"` // only the public half
	Until time.Time       `json:"until"`
}

func newKey() jose.JSONWebKey {
	private, _ := ecdsa.GenerateKey(elliptic.P256(), rand.Reader) // which cannot fail
	return jose.JSONWebKey{Key: private, KeyID: rand.Text(), Algorithm: string(algorithm), Use: "sig"}
}

func newKeySet(now time.Time) *keySet {
	return &keySet{Current: newKey(), Since: now.UTC(), Next: newKey()}
}

func (s *keySet) rotated(now time.Time) *keySet {
	retired := append(s.retiredAt(now), retiredKey{s.Current.Public(), now.UTC().Add(retiredFor)})
	return &keySet{Current: s.Next, Since: now.UTC(), Next: newKey(), Retired: retired}
}

// retiredAt lists those that are still published.
func (s *keySet) retiredAt(now time.Time) []retiredKey {
	return slices.DeleteFunc(slices.Clone(s.Retired), func(k retiredKey) bool { return !now.Before(k.Until) })
}

func (s *keySet) encode() []byte {
	content, _ := json.Marshal(s) // its keys are all of a kind that encodes
	return content
}

func decodeKeySet(content []byte) (*keySet, error) {
	s := &keySet{}
	return s, json.Unmarshal(content, s)
}
