package identity

import (
	"context"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"sync"
	"time"

	"golang.org/x/net/http/httpguts"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/keylock"
	"github.com/kilnvm/kiln/node/internal/secret/mask"
)

const (
	tradeTimeout = 15 * time.Second
	// retryAfter keeps a guest's requests from hammering a service that refuses.
	retryAfter = 2 * time.Second
	// longestUse bounds the use of a credential that lasts longer, or for ever.
	longestUse = time.Hour
)

// A Credential is a bearer token. One of AWS's also has a key, and Token is its session's.
type Credential struct {
	Token, ID, Secret string
	Expires           time.Time
}

// A Workload holds the credentials of one run of one sandbox. It gets each when a request
// first needs it, so a start waits for none. It is safe for concurrent use.
type Workload struct {
	Issuer *Issuer
	// Claims returns the present ones.
	Claims func() Claims
	// Connect returns a client that is held to the operator's rules for egress, until done is called.
	Connect func() (_ *http.Client, done func(), _ error)

	getting keylock.Set // by name
	mu      sync.Mutex
	held    map[string]held // by name
}

// held is the outcome of the last attempt to get a credential.
type held struct {
	Credential
	earlier string // the token before
	basis   string // all that it was made from
	renewAt time.Time
	err     error
}

// A Source yields one credential of a workload's.
type Source struct {
	workload *Workload
	name     string
	basis    func() string
	get      func(context.Context, Claims) (Credential, error)
}

// Token is the source of a token itself.
func (w *Workload) Token(t api.IdentityToken) Source {
	basis := func() string {
		if keys := w.Issuer.keys.Load(); keys != nil {
			return fmt.Sprintf("%#v %s", t, keys.Current.KeyID) // so that none is sent after its key's revocation
		}
		return ""
	}
	return Source{w, "token " + t.Name, basis, func(ctx context.Context, claims Claims) (Credential, error) {
		return w.Issuer.mint(ctx, claims, t)
	}}
}

// A trade gives a service a token of the sandbox's, and returns what it gets for it.
type trade func(ctx context.Context, client *http.Client, token string, claims Claims) (Credential, error)

func (w *Workload) trading(service, audience string, settings any, trade trade) Source {
	return Source{w, service, func() string { return fmt.Sprintf("%#v", settings) }, func(ctx context.Context, claims Claims) (Credential, error) {
		own, err := w.Issuer.mint(ctx, claims, api.IdentityToken{Audience: audience})
		if err != nil {
			return Credential{}, err
		}
		client, done, err := w.Connect()
		if err != nil {
			return Credential{}, err
		}
		defer done()
		c, err := trade(ctx, client, own.Token, claims)
		if err == nil && (len(c.Token) < 8 || len(c.Token) > 16<<10 || !httpguts.ValidHeaderFieldValue(c.Token+c.ID)) {
			err = errors.New("its answer has no usable token")
		}
		if err != nil {
			var hidden mask.Set // the guest sees this error, which may quote the request
			hidden.Add(own.Token)
			return Credential{}, fmt.Errorf("%s did not log in %s: %.700s", service, subjectOf(claims.TenantID, claims.Sandbox), hidden.String(err.Error()))
		}
		return c, nil
	}}
}

// Get returns a credential that has a third of its life left, or less while no new one can be
// had. Its errors are fit for the guest.
func (s Source) Get(ctx context.Context) (Credential, error) {
	w := s.workload
	if err := w.Issuer.Check(); err != nil {
		return Credential{}, err
	}
	unlock, err := w.getting.Lock(ctx, s.name)
	if err != nil {
		return Credential{}, err
	}
	defer unlock()
	claims, h, now := w.Claims(), s.last(), w.Issuer.DB.Now
	if basis := fmt.Sprintf("%s %#v", s.basis(), claims); basis != h.basis || !now().Before(h.renewAt) {
		if basis != h.basis {
			h.basis, h.Expires = basis, time.Time{}
		}
		// The answer serves others too, so the caller cannot cancel it.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tradeTimeout)
		defer cancel()
		c, err := s.get(ctx, claims)
		if h.err, h.renewAt = err, now().Add(retryAfter); err == nil {
			h.Credential, h.earlier = c, h.Token
			h.renewAt = now().Add(max(min(c.Expires.Sub(now()), longestUse)*2/3, time.Second))
		}
		s.keep(h, now())
	}
	if h.err != nil && !now().Before(h.Expires) {
		return Credential{}, h.err
	}
	return h.Credential, nil
}

// Recent returns the latest tokens that Get has given, which a server might echo.
func (s Source) Recent() (tokens []string) {
	h := s.last()
	for _, token := range []string{h.Token, h.earlier} {
		if token != "" {
			tokens = append(tokens, token)
		}
	}
	return tokens
}

func (s Source) last() held {
	s.workload.mu.Lock()
	defer s.workload.mu.Unlock()
	return s.workload.held[s.name]
}

func (s Source) keep(h held, now time.Time) {
	w := s.workload
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.held == nil {
		w.held = map[string]held{}
	}
	// An update may have taken their names away.
	maps.DeleteFunc(w.held, func(_ string, old held) bool { return now.After(old.Expires) && now.After(old.renewAt) })
	w.held[s.name] = h
}
