// Package ids makes the ids of nodes, sandboxes and snapshots. They use only
// [a-z0-9], so that one fits in a DNS label beside a port.
package ids

import (
	"crypto/rand"
	"regexp"
	"strings"
)

const (
	nodeLength   = 6
	randomLength = 20 // 100 bits
)

// Node returns the id of a new node.
func Node() string { return random(nodeLength) }

// New returns an unguessable id that ends in the id of the node that made it. The
// random part comes first, so that short prefixes tell ids apart.
func New(node string) string { return random(randomLength) + node }

func random(length int) string { return strings.ToLower(rand.Text()[:length]) }

var pattern = regexp.MustCompile(`^[a-z0-9]{26}$`)

// Valid reports whether text has the form of New's result.
func Valid(text string) bool { return pattern.MatchString(text) }

// Birth returns the id of the node that made a valid id.
func Birth(id string) string { return id[randomLength:] }
