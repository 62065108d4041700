// Package credential gives Kiln's keys and tokens their one form: a prefix and 160 bits
// in hexadecimal. Whatever must keep them from a guest or a log knows them by it.
package credential

import (
	"crypto/rand"
	"fmt"
	"regexp"
	"strings"
)

// A Kind is the prefix of a credential.
type Kind string

// An API key has the one prefix that every E2B SDK accepts.
const (
	APIKey     Kind = "e2b_"
	PortToken  Kind = "kit_"
	AgentToken Kind = "kat_"
)

// Any matches a credential of any kind, anywhere in a text.
var Any = regexp.MustCompile(string("(" + APIKey + "|" + PortToken + "|" + AgentToken + ")[0-9a-f]{40}"))

// New returns a random credential.
func (k Kind) New() string {
	var bits [32]byte
	rand.Read(bits[:])
	return k.From(bits)
}

// From returns the credential that a digest stands for.
func (k Kind) From(digest [32]byte) string { return fmt.Sprintf("%s%.20x", k, digest) }

// Is reports whether text is a credential of this kind, and nothing more.
func (k Kind) Is(text string) bool {
	return strings.HasPrefix(text, string(k)) && Any.FindString(text) == text
}
