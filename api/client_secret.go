package api

import (
	"context"
	"net/http"
)

// SetSecret makes a secret, or replaces it in every sandbox that has it.
func (c *Client) SetSecret(ctx context.Context, name string, r SecretRequest) (*Secret, error) {
	return call[Secret](ctx, c, request{method: http.MethodPut, path: []string{"secrets", name}, value: r})
}

// ListSecrets returns the secrets, by name.
func (c *Client) ListSecrets(ctx context.Context) ([]Secret, error) {
	list, err := callValue[SecretList](ctx, c, request{method: http.MethodGet, path: []string{"secrets"}})
	return list.Secrets, err
}

// GetSecret describes a secret.
func (c *Client) GetSecret(ctx context.Context, name string) (*Secret, error) {
	return call[Secret](ctx, c, request{method: http.MethodGet, path: []string{"secrets", name}})
}

// DeleteSecret revokes a secret, in running sandboxes too.
func (c *Client) DeleteSecret(ctx context.Context, name string) error {
	return c.do(ctx, request{method: http.MethodDelete, path: []string{"secrets", name}})
}
