// Package jsonbound holds a client's JSON to a size, a number of values and a depth. Size
// alone is not enough: three bytes can stand for a whole map, and for an error about it.
package jsonbound

import "github.com/kilnvm/kiln/api"

// MaxBytes is the size of the largest request.
const MaxBytes = 4 << 20

const (
	maxValues = 65_536
	maxDepth  = 32
)

// Check refuses a text that is past a limit. It allocates nothing, and leaves syntax to
// the decoder.
func Check(text []byte) error {
	if len(text) > MaxBytes {
		return api.Errorf(api.CodeTooLarge, "a request is at most %d MiB; send large data as a file", MaxBytes>>20)
	}
	values, depth, quoted := 0, 0, false
	for i := 0; i < len(text); i++ {
		switch c := text[i]; {
		case c == '"':
			quoted = !quoted
		case quoted && c == '\\':
			i++
		case quoted:
		case c == ',':
			values++
		case c == '[' || c == '{':
			values++
			depth++
		case c == ']' || c == '}':
			depth--
		}
		if values > maxValues || depth > maxDepth {
			return api.Errorf(api.CodeTooLarge, "a request has at most %d values, nested %d deep; send large data as a file", maxValues, maxDepth)
		}
	}
	return nil
}
