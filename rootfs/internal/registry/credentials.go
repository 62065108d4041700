package registry

import (
	"context"
	"fmt"
	"time"

	"github.com/google/go-containerregistry/pkg/authn"
	"github.com/google/go-containerregistry/pkg/name"
)

// A credential helper may be waiting for a keyring that nobody will unlock.
const helperTimeout = 30 * time.Second

// Lookup returns Docker's credentials for a repository, or nil if it has none.
func Lookup(ctx context.Context, repo name.Repository) (*authn.AuthConfig, error) {
	type result struct {
		config *authn.AuthConfig
		err    error
	}
	// The keychain ignores its context.
	done := make(chan result, 1)
	go func() {
		var r result
		var auth authn.Authenticator
		if auth, r.err = authn.Resolve(ctx, authn.DefaultKeychain, repo); r.err == nil && auth != authn.Anonymous {
			r.config, r.err = authn.Authorization(ctx, auth)
		}
		done <- r
	}()
	select {
	case r := <-done:
		if r.err != nil {
			return nil, fmt.Errorf("read Docker's credentials for %s: %w", repo.RegistryStr(), r.err)
		}
		return r.config, nil
	case <-time.After(helperTimeout):
		return nil, fmt.Errorf("the credential helper for %s did not answer within %s", repo.RegistryStr(), helperTimeout)
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// authenticator never gives a mirror the credentials of the registry it mirrors.
func (c *Client) authenticator(ctx context.Context, e endpoint) authn.Authenticator {
	if c.Auth != nil && !e.mirror {
		return authn.FromConfig(*c.Auth)
	}
	reg, err := name.NewRegistry(e.host)
	if err != nil || c.Anonymous {
		return authn.Anonymous
	}
	config, err := Lookup(ctx, reg.Repo(e.repo))
	if err != nil {
		// A broken helper need not stand in the way of a public image.
		c.Note(fmt.Sprintf("pulling without credentials: %v", err))
	}
	if config == nil {
		return authn.Anonymous
	}
	return authn.FromConfig(*config)
}
