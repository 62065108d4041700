package tenancy

import (
	"context"
	"math"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy/auth"
)

// A Call is a request that has been let in. Close ends it.
type Call struct {
	// Key is the caller's, except that its Tenant is the one that the call acts as.
	Key *state.Key
	// Context ends, with an *api.Error as its cause, once the call would no longer
	// be let in.
	Context context.Context

	cancel   context.CancelCauseFunc
	expiry   *time.Timer // nil for a key that lasts
	registry *Registry
	account  *account
}

// Enter lets a request in by its key. as is the tenant to act as, if not the key's own.
func (r *Registry) Enter(ctx context.Context, secret, as string) (*Call, error) {
	r.catchUpFor(ctx, secret, as)
	// The key is read under the lock, so a revocation either comes first or finds the call.
	r.mu.Lock()
	defer r.mu.Unlock()
	key, err := r.callersKey(ctx, secret)
	if err != nil {
		return nil, err
	}
	if key.Expired(r.db.Now()) {
		return nil, expired()
	}
	if as != "" && as != key.Tenant {
		if !key.Operator {
			return nil, api.Errorf(api.CodeForbidden, "only an operator's key may act as another tenant; leave out the header %s, or unset KILN_TENANT", api.TenantHeader)
		}
		key.Tenant = as
	}
	a := r.accounts[key.Tenant]
	if a == nil {
		return nil, NotFound(key.Tenant)
	}
	if err := a.allows(key); err != nil {
		return nil, err
	}
	if limit := a.record.Quota.RequestsPerMinute; limit > 0 && !key.Operator && ctx.Value(countedKey{}) == nil {
		if wait := a.rate.take(r.db.Now(), limit); wait > 0 {
			refusal := api.Errorf(api.CodeRateLimited, "the tenant may make %d requests a minute; try again in %d s", limit, wait)
			refusal.RetryAfterSeconds = wait
			return nil, refusal
		}
	}
	call := &Call{Key: key, registry: r, account: a}
	call.Context, call.cancel = context.WithCancelCause(ctx)
	if !key.ExpiresAt.IsZero() {
		call.expiry = time.AfterFunc(key.ExpiresAt.Sub(r.db.Now()), func() { call.cancel(expired()) })
	}
	a.calls[call] = true
	return call, nil
}

type hashKey struct{}

// WithKeyHash has a request, made by a node itself, go on with the work of a caller who was
// let in earlier. It stands for that caller's key, unless the key has been revoked.
func WithKeyHash(ctx context.Context, hash string) context.Context {
	return context.WithValue(ctx, hashKey{}, hash)
}

// KeyHash returns that of WithKeyHash.
func KeyHash(ctx context.Context) (hash string, ok bool) {
	hash, ok = ctx.Value(hashKey{}).(string)
	return hash, ok
}

func (r *Registry) callersKey(ctx context.Context, secret string) (*state.Key, error) {
	hash, ok := KeyHash(ctx)
	if !ok {
		return auth.Check(r.key, secret)
	}
	key, err := r.key(hash)
	if err == nil && key == nil {
		return nil, api.Errorf(api.CodeUnauthorized, "the API key that began this has been revoked")
	}
	return key, err
}

type countedKey struct{}

// WithRateCounted marks a request that another node has counted against its tenant's rate.
func WithRateCounted(ctx context.Context) context.Context {
	return context.WithValue(ctx, countedKey{}, true)
}

// allows lets an operator look after a suspended tenant.
func (a *account) allows(key *state.Key) error {
	switch t := a.record; {
	case t.Deleting && key.Operator:
		return deleting(t.Name)
	case t.Deleting:
		return api.Errorf(api.CodeUnauthorized, "the API key's tenant has been deleted")
	case t.Suspended && !key.Operator:
		return suspended(t.Name)
	}
	return nil
}

// Close ends the call.
func (c *Call) Close() {
	if c.cancel(nil); c.expiry != nil {
		c.expiry.Stop()
	}
	c.registry.mu.Lock()
	defer c.registry.mu.Unlock()
	delete(c.account.calls, c)
}

// A bucket counts recent requests, and drains at the permitted rate.
type bucket struct {
	level float64
	at    time.Time
}

// take counts a request, or else returns the seconds until there is room for one.
func (b *bucket) take(now time.Time, perMinute int64) (wait int64) {
	limit := float64(perMinute)
	b.level = min(max(b.level-max(now.Sub(b.at).Seconds(), 0)*limit/60, 0), limit)
	b.at = now
	if excess := b.level + 1 - limit; excess > 1e-9 {
		return int64(math.Ceil(excess * 60 / limit))
	}
	b.level++
	return 0
}
