package state

import (
	"os"
	"reflect"
	"slices"
	"strings"
	"testing"
	"time"
)

// fields lists the JSON paths and kinds of all that is in a value of type t.
func fields(path string, t reflect.Type) (all []string) {
	switch kind := t.Kind(); {
	case kind == reflect.Pointer:
		return fields(path, t.Elem())
	case kind == reflect.Slice || kind == reflect.Map:
		return fields(path+"[]", t.Elem())
	case kind != reflect.Struct || t == reflect.TypeFor[time.Time]():
		return []string{path + " " + kind.String()}
	}
	for field := range t.Fields() {
		if name, _, _ := strings.Cut(field.Tag.Get("json"), ","); field.Anonymous && name == "" {
			all = append(all, fields(path, field.Type)...)
		} else if name != "-" {
			all = append(all, fields(path+"."+name, field.Type)...)
		}
	}
	return all
}

// A record shares some types with the API. A change to one of those must not slip into what
// is stored.
func TestStoredFields(t *testing.T) {
	const list = "testdata/sandbox-fields.txt"
	content, err := os.ReadFile(list)
	if err != nil {
		t.Fatal(err)
	}
	stored, now := strings.Split(strings.TrimSpace(string(content)), "\n"), fields("", reflect.TypeFor[Sandbox]())
	for _, field := range stored {
		if !slices.Contains(now, field) {
			t.Errorf("%s is in records that users have stored, and would no longer be read", field)
		}
	}
	for _, field := range now {
		if !slices.Contains(stored, field) {
			t.Errorf("%s would be stored; if that is meant, add it to %s", field, list)
		}
	}
}
