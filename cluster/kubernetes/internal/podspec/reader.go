package podspec

import (
	"maps"
	"slices"
	"strings"

	"k8s.io/apimachinery/pkg/runtime"
	"k8s.io/apimachinery/pkg/util/validation/field"

	"github.com/kilnvm/kiln/cluster/kubernetes/internal/report"
)

// A reader gathers the refusals of one spec.
type reader struct {
	refused []string
}

// take returns a field's value, and marks the field as honoured.
func take[T any](field *T) T {
	value := *field
	*field = *new(T)
	return value
}

// allow marks an optional field as honoured if it has one value.
func allow[T comparable](field **T, value T) {
	if *field != nil && **field == value {
		*field = nil
	}
}

func (r *reader) refuse(path *field.Path, why string) {
	r.refused = append(r.refused, path.String()+" ("+why+")")
}

// refuseRest refuses each field of a struct that is still set.
func (r *reader) refuseRest(path *field.Path, rest any) {
	fields, err := runtime.DefaultUnstructuredConverter.ToUnstructured(rest)
	if err != nil {
		r.refuse(path, err.Error())
	}
	r.refuseFields(path, fields)
}

func (r *reader) refuseFields(path *field.Path, fields map[string]any) {
	for _, name := range slices.Sorted(maps.Keys(fields)) {
		// A struct or a required field is written even when it is not set.
		if inner, ok := fields[name].(map[string]any); ok && len(inner) > 0 {
			r.refuseFields(path.Child(name), inner)
		} else if !ok && fields[name] != nil && fields[name] != "" {
			r.refused = append(r.refused, path.Child(name).String())
		}
	}
}

func (r *reader) err() error {
	if r.refused == nil {
		return nil
	}
	return report.Invalid("Kiln cannot honour these; remove or change them: %s", strings.Join(r.refused, "; "))
}
