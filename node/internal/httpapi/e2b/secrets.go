package e2b

import (
	"net/http"
	"strings"

	"github.com/kilnvm/kiln/api"
)

// A secret's id is its name after this.
const secretPrefix = "sec_"

func (s *Server) secretRoutes() {
	s.handle("POST /secrets", http.StatusCreated, withBody(createSecret))
	s.handle("GET /secrets", http.StatusOK, func(c *call) (any, error) {
		secrets, err := c.v1.ListSecrets(c.ctx)
		if err != nil {
			return nil, err
		}
		return page(c, maxPage, secrets, false, func(s api.Secret) string { return s.Name }, showSecret)
	})
	s.handle("GET /secrets/{id}", http.StatusOK, withSecret(func(_ *call, secret api.Secret) (any, error) { return showSecret(secret), nil }))
	s.handle("POST /secrets/{id}", http.StatusOK, withSecret(func(c *call, secret api.Secret) (any, error) {
		asked, err := decode[secretValue](c)
		if err != nil {
			return nil, err
		}
		return asked.set(c, secret.Name)
	}))
	s.handle("DELETE /secrets/{id}", http.StatusNoContent, withSecret(func(c *call, secret api.Secret) (any, error) {
		return nil, c.v1.DeleteSecret(c.ctx, secret.Name)
	}))
}

// withSecret finds a secret by its id or its name. The SDKs' names are in lower case,
// and those from /v1 need not be.
func withSecret(do func(*call, api.Secret) (any, error)) func(*call) (any, error) {
	return func(c *call) (any, error) {
		name := strings.TrimPrefix(c.id(), secretPrefix)
		secret, err := c.v1.GetSecret(c.ctx, name)
		if lower := strings.ToLower(name); api.CodeOf(err) == api.CodeSecretNotFound && lower != name {
			secret, err = c.v1.GetSecret(c.ctx, lower)
		}
		if err != nil {
			return nil, err
		}
		return do(c, *secret)
	}
}

type secretValue struct {
	Value    string
	Metadata map[string]string
}

func (v secretValue) set(c *call, name string) (any, error) {
	secret, err := c.v1.SetSecret(c.ctx, name, api.SecretRequest{Value: v.Value, Labels: v.Metadata})
	if err != nil {
		return nil, err
	}
	return showSecret(*secret), nil
}

type newSecret struct {
	Name string
	secretValue
}

func createSecret(c *call, asked newSecret) (any, error) {
	name := strings.ToLower(asked.Name)
	if strings.HasPrefix(name, secretPrefix) {
		return nil, invalid("a secret's name cannot start with %s, as its id does", secretPrefix)
	}
	if _, err := c.v1.GetSecret(c.ctx, name); err == nil {
		return nil, api.Errorf(api.CodeAlreadyExists, "there is already a secret %s; update it instead", name)
	} else if api.CodeOf(err) != api.CodeSecretNotFound {
		return nil, err
	}
	return asked.set(c, name)
}

func showSecret(s api.Secret) object {
	return object{
		"secretID": secretPrefix + s.Name, "name": s.Name, "currentVersion": s.Version, "metadata": orEmpty(s.Labels),
		"createdAt": s.CreatedAt, "updatedAt": s.UpdatedAt, "randomizedPlaceholder": false, "placeholder": "${e2b.secrets." + s.Name + "}",
	}
}
