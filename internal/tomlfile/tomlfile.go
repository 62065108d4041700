// Package tomlfile reads a TOML file that a person wrote, and says where it is wrong.
package tomlfile

import (
	"bytes"
	"errors"
	"fmt"
	"reflect"
	"slices"
	"strings"

	"github.com/agext/levenshtein"
	"github.com/pelletier/go-toml/v2"

	"github.com/kilnvm/kiln/internal/textfile"
)

// Decode fills in the struct that into points to. Its errors begin with name. One about an
// unknown key gives the nearest that is known, and ends with advice.
func Decode(name string, content []byte, into any, advice string) error {
	err := toml.NewDecoder(bytes.NewReader(textfile.Decode(content))).DisallowUnknownFields().Decode(into)
	if unknown, ok := errors.AsType[*toml.StrictMissingError](err); ok {
		line, _ := unknown.Errors[0].Position()
		key := unknown.Errors[0].Key()
		return fmt.Errorf("%s:%d: there is no key %.200q; the nearest is %.200q. %s", name, line, strings.Join(key, "."), nearest(key, reflect.TypeOf(into)), advice)
	}
	if fault, ok := errors.AsType[*toml.DecodeError](err); ok {
		line, _ := fault.Position()
		return fmt.Errorf("%s:%d: %s", name, line, strings.TrimPrefix(fault.Error(), "toml: "))
	}
	if err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	return nil
}

// nearest allows for a slip in the spelling, and for a key that is in the wrong table.
func nearest(key []string, t reflect.Type) string {
	distance := func(a, b string) int { return levenshtein.Distance(strings.ToLower(fmt.Sprintf("%.200s", a)), b, nil) }
	cost := func(known []string) int {
		const moved = 2
		whole := distance(strings.Join(key, "."), strings.Join(known, "."))
		return 100*min(whole, moved+2*distance(key[len(key)-1], known[len(known)-1])) + whole
	}
	return strings.Join(slices.MinFunc(keysOf(t, nil, key), func(a, b []string) int { return cost(a) - cost(b) }), ".")
}

// keysOf lists the keys below path. A table of the user's own naming is named as in written.
func keysOf(t reflect.Type, path, written []string) (keys [][]string) {
	switch t.Kind() {
	case reflect.Pointer:
		return keysOf(t.Elem(), path, written)
	case reflect.Map:
		name := "NAME"
		if len(path) < len(written)-1 {
			name = written[len(path)]
		}
		return keysOf(t.Elem(), append(slices.Clip(path), name), written)
	case reflect.Struct:
		for _, field := range reflect.VisibleFields(t) {
			if name := field.Tag.Get("toml"); name != "" && name != "-" {
				key := append(slices.Clip(path), name)
				keys = append(append(keys, key), keysOf(field.Type, key, written)...)
			}
		}
	}
	return keys
}
