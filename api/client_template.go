package api

import (
	"context"
	"net/http"
)

// ListTemplates returns the templates, by name.
func (c *Client) ListTemplates(ctx context.Context) ([]Template, error) {
	list, err := call[TemplateList](ctx, c, request{method: http.MethodGet, path: []string{"templates"}})
	if err != nil {
		return nil, err
	}
	return list.Templates, nil
}

// GetTemplate describes a template.
func (c *Client) GetTemplate(ctx context.Context, name string) (*Template, error) {
	return call[Template](ctx, c, request{method: http.MethodGet, path: []string{"templates", name}})
}

// DeleteTemplate deletes a template.
func (c *Client) DeleteTemplate(ctx context.Context, name string) error {
	return c.do(ctx, request{method: http.MethodDelete, path: []string{"templates", name}})
}
