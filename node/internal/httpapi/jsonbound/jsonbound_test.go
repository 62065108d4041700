package jsonbound

import (
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestCheck(t *testing.T) {
	list := func(count int) string { return "[" + strings.Repeat("0,", count-1) + "0]" }
	nest := func(depth int) string { return strings.Repeat(`{"a":`, depth) + "0" + strings.Repeat("}", depth) }
	for name, c := range map[string]struct {
		text string
		want api.Code
	}{
		"the most values":            {list(maxValues), ""},
		"one more":                   {list(maxValues + 1), api.CodeTooLarge},
		"the greatest depth":         {nest(maxDepth), ""},
		"one deeper":                 {nest(maxDepth + 1), api.CodeTooLarge},
		"depth side by side":         {"[" + nest(maxDepth-1) + "," + nest(maxDepth-1) + "]", ""},
		"JSON inside a string":       {`"\"` + strings.Repeat("[,", maxValues) + `"`, ""},
		"values after a backslash":   {`["\\",` + list(maxValues) + "]", api.CodeTooLarge},
		"a backslash at the end":     {`"\`, ""},
		"the most bytes":             {strings.Repeat(" ", MaxBytes), ""},
		"one byte more":              {strings.Repeat(" ", MaxBytes+1), api.CodeTooLarge},
		"brackets that never closed": {strings.Repeat("[", 1<<20), api.CodeTooLarge},
	} {
		if err := Check([]byte(c.text)); api.CodeOf(err) != c.want {
			t.Errorf("%s: got %v, want the code %q", name, err, c.want)
		}
	}
}
