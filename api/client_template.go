package api

import (
	"context"
	"net/http"
	"net/url"
)

// ListTemplates returns the builds that have a tag.
func (c *Client) ListTemplates(ctx context.Context) ([]Template, error) {
	return c.listTemplates(ctx, nil)
}

// ListBuilds returns the builds of a template, with a tag or without. An empty
// name means those of all templates.
func (c *Client) ListBuilds(ctx context.Context, name string) ([]Template, error) {
	return c.listTemplates(ctx, url.Values{"name": {name}, "unused": {"true"}})
}

func (c *Client) listTemplates(ctx context.Context, query url.Values) ([]Template, error) {
	list, err := callValue[TemplateList](ctx, c, request{method: http.MethodGet, path: []string{"templates"}, query: query})
	return list.Templates, err
}

// GetTemplate describes a template.
func (c *Client) GetTemplate(ctx context.Context, name string) (*Template, error) {
	return call[Template](ctx, c, request{method: http.MethodGet, path: []string{"templates", name}})
}

// TagTemplate gives a build a tag, which any other build of the same name loses.
func (c *Client) TagTemplate(ctx context.Context, name, tag string) (*Template, error) {
	return call[Template](ctx, c, request{method: http.MethodPut, path: []string{"templates", name, "tags", tag}})
}

// UntagTemplate takes a tag from whichever build of the name has it.
func (c *Client) UntagTemplate(ctx context.Context, name, tag string) error {
	return c.DeleteTemplate(ctx, name+":"+tag)
}

// DeleteTemplate deletes all builds of a NAME, one build by its id, or only the
// tag in NAME:TAG.
func (c *Client) DeleteTemplate(ctx context.Context, name string) error {
	return c.do(ctx, request{method: http.MethodDelete, path: []string{"templates", name}})
}
