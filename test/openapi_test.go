package test

import (
	"encoding/json"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/test/testenv"
)

// A document is as much of OpenAPI as the reference and the check of compatibility read.
type document struct {
	Paths      map[string]map[string]operation
	Components struct{ Schemas map[string]*schema }
}

type operation struct {
	ID          string `json:"operationId"`
	Scope       string `json:"x-kiln-scope"`
	Summary     string
	Parameters  []parameter
	RequestBody struct {
		Required bool
		Content  content
	}
	Responses map[string]struct{ Content content }
}

type parameter struct {
	Name, In, Description string
	Required              bool
	Schema                *schema
}

type content map[string]struct{ Schema *schema }

type schema struct {
	Ref                          string `json:"$ref"`
	Type                         any    // a name, or a list of names
	Format, Description, Pattern string
	Enum                         []any
	Required                     []string
	Properties                   map[string]*schema
	Items                        *schema
	AdditionalProperties         json.RawMessage

	Minimum, MinLength, MinItems                *float64
	Maximum, MaxLength, MaxItems, MaxProperties *float64
}

func readDocument(t *testing.T, file string) (d document) {
	text, err := os.ReadFile(file)
	if err == nil {
		err = json.Unmarshal(text, &d)
	}
	if err != nil {
		t.Fatal(err)
	}
	return d
}

func sortedKeys[V any](m map[string]V) []string { return slices.Sorted(maps.Keys(m)) }

// kind leaves out that a list may be null.
func (s *schema) kind() string {
	if names, ok := s.Type.([]any); ok {
		return fmt.Sprint(names[0])
	}
	return fmt.Sprint(s.Type)
}

// values returns the schema of a map's values, or nil.
func (s *schema) values() (values *schema) {
	if json.Unmarshal(s.AdditionalProperties, &values) != nil {
		return nil
	}
	return values
}

func (s *schema) String() string {
	switch {
	case s.Ref != "":
		return fmt.Sprintf("[%s](#%s)", path.Base(s.Ref), strings.ToLower(path.Base(s.Ref)))
	case s.Enum != nil:
		return "one of " + strings.ReplaceAll(strings.Trim(fmt.Sprint(s.Enum), "[]"), " ", ", ")
	case s.Items != nil:
		return "list of " + s.Items.String()
	case s.values() != nil:
		return "map to " + s.values().String()
	case s.Format == "date-time":
		return "time"
	}
	return s.kind()
}

func (c content) String() string {
	var forms []string
	for _, media := range sortedKeys(c) {
		switch s := c[media].Schema; {
		case media == "application/json":
			forms = append(forms, s.String())
		case s != nil && s.Ref != "":
			forms = append(forms, "lines of "+s.String())
		default:
			forms = append(forms, "`"+media+"`")
		}
	}
	return strings.Join(forms, ", or ")
}

func describeField(name string, s *schema, required bool, description string) string {
	if required {
		description = strings.TrimSpace("Required. " + description)
	}
	return fmt.Sprintf("| `%s` | %s | %s |\n", name, s, strings.ReplaceAll(description, "|", `\|`))
}

func describeOperation(method, route string, op operation) string {
	text := fmt.Sprintf("\n### `%s %s`\n\n%s.", strings.ToUpper(method), route, op.Summary)
	if op.Scope != "" {
		text += " Scope: " + op.Scope + "."
	}
	if op.RequestBody.Content != nil {
		text += fmt.Sprintf(" Takes %s.", op.RequestBody.Content)
	}
	status := sortedKeys(op.Responses)[0]
	text += strings.TrimSuffix(fmt.Sprintf(" Answers %s with %s", status, op.Responses[status].Content), " with ") + ".\n"
	rows := ""
	for _, p := range op.Parameters {
		if p.In != "path" {
			rows += describeField(map[string]string{"query": "?" + p.Name, "header": p.Name + ":"}[p.In], p.Schema, p.Required, p.Description)
		}
	}
	if rows != "" {
		text += "\n| Parameter | Type | |\n|---|---|---|\n" + rows
	}
	return text
}

func TestGeneratedAPIReference(t *testing.T) {
	d := readDocument(t, "../api/openapi.json")
	var page strings.Builder
	page.WriteString("# Routes and types\n\n`make references` writes this page from [the OpenAPI document](../../api/openapi.json). [api.md](../api.md) has what all routes share.\n\n## Routes\n")
	for _, route := range sortedKeys(d.Paths) {
		for _, method := range sortedKeys(d.Paths[route]) {
			page.WriteString(describeOperation(method, route, d.Paths[route][method]))
		}
	}
	page.WriteString("\n## Types\n")
	for _, name := range sortedKeys(d.Components.Schemas) {
		s := d.Components.Schemas[name]
		fmt.Fprintf(&page, "\n### %s\n\n| Field | Type | |\n|---|---|---|\n", name)
		for _, field := range sortedKeys(s.Properties) {
			required := strings.HasSuffix(name, "Request") && slices.Contains(s.Required, field)
			page.WriteString(describeField(field, s.Properties[field], required, s.Properties[field].Description))
		}
	}
	testenv.Generated(t, "../docs/reference/api.md", page.String())
}
