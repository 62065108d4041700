package test

import (
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"testing"
)

// A comparison finds what a client of the document before would break on in the one after.
type comparison struct {
	before, after document
	breaks        []string
}

func (c *comparison) fault(where, what string) { c.breaks = append(c.breaks, where+" "+what) }

func breaks(before, after document) []string {
	c := comparison{before: before, after: after}
	for route, methods := range before.Paths {
		for method, old := range methods {
			c.operation(method+" "+route, old, after.Paths[route][method])
		}
	}
	return c.breaks
}

func (c *comparison) operation(where string, old, now operation) {
	if now.ID != old.ID {
		c.fault(where, "is gone, or has another id")
		return
	}
	if scopes := []string{"", "read-only", "tenant", "operator"}; slices.Index(scopes, now.Scope) > slices.Index(scopes, old.Scope) {
		c.fault(where, "needs a wider scope")
	}
	c.schema(where+" parameters", parameters(old), parameters(now), true)
	if now.RequestBody.Required && !old.RequestBody.Required {
		c.fault(where, "needs a body")
	}
	for media, body := range old.RequestBody.Content {
		c.schema(where+" request", body.Schema, now.RequestBody.Content[media].Schema, true)
	}
	for status, answer := range old.Responses {
		if _, kept := now.Responses[status]; !kept {
			c.fault(where, "no longer answers "+status)
		}
		for media, body := range answer.Content {
			c.schema(where+" answer", body.Schema, now.Responses[status].Content[media].Schema, false)
		}
	}
}

func parameters(op operation) *schema {
	s := &schema{Properties: map[string]*schema{}}
	for _, p := range op.Parameters {
		if s.Properties[p.In+":"+p.Name] = p.Schema; p.Required {
			s.Required = append(s.Required, p.In+":"+p.Name)
		}
	}
	return s
}

func (d document) resolve(s *schema) *schema {
	if s != nil && s.Ref != "" {
		return d.Components.Schemas[path.Base(s.Ref)]
	}
	return s
}

// schema holds what a client sends to no narrower, and what it receives to no less.
func (c *comparison) schema(where string, old, now *schema, sent bool) {
	if old, now = c.before.resolve(old), c.after.resolve(now); old == nil {
		return
	}
	if now == nil || now.kind() != old.kind() || now.Format != old.Format {
		c.fault(where, "is gone, or has another type")
		return
	}
	for name, field := range old.Properties {
		c.schema(where+"."+name, field, now.Properties[name], sent)
	}
	c.schema(where+"[]", old.Items, now.Items, sent)
	c.schema(where+"{}", old.values(), now.values(), sent)
	if sent && (!within(now.Required, old.Required) || narrower(old, now)) {
		c.fault(where, "accepts less")
	} else if !sent && !within(old.Required, now.Required) {
		c.fault(where, "promises less")
	}
}

func within[T comparable](some, all []T) bool {
	return !slices.ContainsFunc(some, func(value T) bool { return !slices.Contains(all, value) })
}

func narrower(old, now *schema) bool {
	lower := func(old, now *float64) bool { return now != nil && (old == nil || *now < *old) }
	higher := func(old, now *float64) bool { return now != nil && (old == nil || *now > *old) }
	return now.Enum != nil && (old.Enum == nil || !within(old.Enum, now.Enum)) || now.Pattern != "" && now.Pattern != old.Pattern ||
		lower(old.Maximum, now.Maximum) || lower(old.MaxLength, now.MaxLength) || lower(old.MaxItems, now.MaxItems) || lower(old.MaxProperties, now.MaxProperties) ||
		higher(old.Minimum, now.Minimum) || higher(old.MinLength, now.MinLength) || higher(old.MinItems, now.MinItems)
}

func TestTheAPIBreaksNoClientOfARelease(t *testing.T) {
	releases, _ := filepath.Glob("releases/*/openapi.json")
	if len(releases) == 0 {
		t.Fatal("there is no release to compare with")
	}
	for _, file := range releases {
		for _, fault := range breaks(readDocument(t, file), readDocument(t, "../api/openapi.json")) {
			t.Errorf("since %s, %s", file, fault)
		}
	}
}

func TestBreaksAreNoticed(t *testing.T) {
	for i, change := range []func(document, map[string]*schema){
		func(d document, _ map[string]*schema) { delete(d.Paths["/v1/sandboxes"], "post") },
		func(d document, _ map[string]*schema) { d.Paths["/v1/sandboxes"]["get"].Parameters[0].Name = "other" },
		func(d document, _ map[string]*schema) { d.Paths["/v1/sandboxes"]["get"].Parameters[0].Required = true },
		func(_ document, s map[string]*schema) { delete(s["Sandbox"].Properties, "parent") },
		func(_ document, s map[string]*schema) { s["Sandbox"].Required = nil },
		func(_ document, s map[string]*schema) { s["Checkpoint"].Properties["id"].Type = "integer" },
		func(_ document, s map[string]*schema) { s["CreateRequest"].Required = []string{"template"} },
		func(_ document, s map[string]*schema) { *s["ForkRequest"].Properties["count"].Maximum-- },
		func(_ document, s map[string]*schema) { s["PauseRequest"].Properties["wait"].Enum = []any{"local"} },
	} {
		t.Run(fmt.Sprint(i), func(t *testing.T) {
			before, after := readDocument(t, "../api/openapi.json"), readDocument(t, "../api/openapi.json")
			if change(after, after.Components.Schemas); breaks(before, after) == nil {
				t.Error("the change passes")
			}
		})
	}
}
