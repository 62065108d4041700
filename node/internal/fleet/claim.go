package fleet

import (
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// A claim in the store ties an idempotency key to the id of one sandbox, and so to the
// node in that id. Three rules give one sandbox for one key:
//
//   - A node makes a sandbox only after it has itself written the claim with that id, by
//     a conditional write, and while it holds its own lock on the key.
//   - Only that node, under that lock, replaces the claim, and only if the sandbox does
//     not exist. Another may once an operator has removed the node.
//   - Every write differs from the last, so one that arrives late finds another version.
type claim struct {
	Format  int    `json:"format"`
	Sandbox string `json:"sandbox"`
	// Body is a hash of the request, with the key as its salt.
	Body string `json:"body"`
	// Released means that the sandbox was not made, and never will be.
	Released bool `json:"released,omitempty"`
}

const (
	claimFormat  = 1
	claimsPrefix = "requests/"
	// keyLifetime is how long a claim is kept.
	keyLifetime = 24 * time.Hour
)

func (o order) object() string {
	return fmt.Sprintf("%s%x", claimsPrefix, sha256.Sum256([]byte(o.Tenant+"/"+o.Key)))
}

func (o order) body() string {
	content, _ := json.Marshal([]any{o.Key, o.Request})
	return fmt.Sprintf("%x", sha256.Sum256(content))
}

func (c claim) encode() []byte {
	content, _ := json.Marshal(c)
	return content
}

// readClaim gives a released claim for one that is absent.
func (f *Fleet) readClaim(ctx context.Context, o order) (c claim, version store.Version, err error) {
	content, version, err := f.Store.Get(ctx, o.object())
	switch {
	case errors.Is(err, store.ErrNotFound):
		return claim{Released: true}, store.Absent, nil
	case err != nil:
		return c, "", unclaimable(err)
	case json.Unmarshal(content, &c) != nil || c.Format > claimFormat || !ids.Valid(c.Sandbox):
		return c, "", api.Errorf(api.CodeInternal, "the store's record %s of this idempotency key is damaged, or of a newer release; use a new key, or upgrade node %s", o.object(), f.self)
	}
	return c, version, nil
}

func unclaimable(err error) error {
	if !errors.Is(err, store.ErrUnavailable) {
		return err
	}
	return api.Errorf(api.CodeStoreUnavailable, "a fleet keeps idempotency keys in its store: %v; repeat the request when the store is back", err)
}

// claim ties the order's key to id, or fails with api.CodeSandboxElsewhere if the key is
// tied to another sandbox. It takes one write if the key is new. The caller holds this
// node's lock on the key, and calls release under it if the sandbox is not made.
func (f *Fleet) claim(ctx context.Context, o order, id string) (release func(), err error) {
	mine, version := claim{Format: claimFormat, Sandbox: id, Body: o.body()}, store.Absent
	for {
		if version, err = f.Store.PutIf(ctx, o.object(), mine.encode(), version); !errors.Is(err, store.ErrConflict) {
			break
		}
		var held claim
		if held, version, err = f.readClaim(ctx, o); err != nil || held == mine {
			break
		}
		if err := f.checkVoid(ctx, o.Tenant, held); err != nil {
			return nil, err
		}
	}
	if err != nil {
		return nil, unclaimable(err)
	}
	return func() {
		ctx, cancel := promptly(context.WithoutCancel(ctx))
		defer cancel()
		mine.Released = true
		// If this fails, a repeat is sent to this node, which tries again.
		_, _ = f.Store.PutIf(ctx, o.object(), mine.encode(), version)
	}, nil
}

// checkVoid returns nil if this node may replace a claim.
func (f *Fleet) checkVoid(ctx context.Context, tenant string, c claim) error {
	if c.Released {
		return nil
	}
	claimed := api.Errorf(api.CodeSandboxElsewhere, "the idempotency key belongs to the sandbox %s", c.Sandbox)
	if node := ids.Birth(c.Sandbox); node != f.self && !f.Cluster.Removed(node) {
		return claimed
	}
	switch _, err := f.get(ctx, tenant, c.Sandbox); {
	case err == nil:
		return claimed
	case api.CodeOf(err) == api.CodeSandboxNotFound:
		return nil
	default:
		return err
	}
}

// repeat answers an order whose key may be claimed. If it is not, the error is a refusal.
func (f *Fleet) repeat(ctx context.Context, o order) (api.Sandbox, error) {
	for range maxTries {
		c, _, err := f.readClaim(ctx, o)
		if err != nil {
			return api.Sandbox{}, err
		}
		if c.Released {
			break
		}
		if s, err := f.get(ctx, o.Tenant, c.Sandbox); err == nil && c.Body == o.body() {
			return s, nil
		} else if err == nil {
			return api.Sandbox{}, api.Errorf(api.CodeIdempotencyMismatch, "this idempotency key made the sandbox %s from a different request; use a new key", s.ID)
		}
		if f.Cluster.Removed(ids.Birth(c.Sandbox)) {
			break
		}
		// Only that node can know whether the sandbox is still to come.
		s, err := unpack(createCall.on(ctx, f, ids.Birth(c.Sandbox), o))
		switch api.CodeOf(err) {
		case api.CodeSandboxElsewhere:
		case api.CodeNodeUnreachable:
			return s, api.Errorf(api.CodeNodeUnreachable, "the node that has this idempotency key may have made the sandbox: %v; repeat the request when the node is back or removed", err)
		default:
			return s, err
		}
	}
	return api.Sandbox{}, api.Errorf(api.CodeNoCapacity, "other requests with this idempotency key were refused")
}

// sweepEvery is the time for each 256th of the claims, so a round takes about an hour.
const sweepEvery = 15 * time.Second

// sweepClaims deletes old claims while this is the first living member. It does no harm
// if two nodes think so.
func (f *Fleet) sweepClaims(ctx context.Context) {
	tick := time.NewTicker(sweepEvery)
	defer tick.Stop()
	for {
		select {
		case <-ctx.Done():
			return
		case now := <-tick.C:
			if living := f.Alive(); len(living) == 0 || living[0] != f.self {
				continue
			}
			share := fmt.Sprintf("%02x", byte(now.UnixNano()/int64(sweepEvery)))
			if err := f.sweep(ctx, share, now); err != nil && ctx.Err() == nil && !errors.Is(err, store.ErrUnavailable) {
				f.Log.Warn("cannot delete old idempotency keys", "error", err)
			}
		}
	}
}

func (f *Fleet) sweep(ctx context.Context, share string, now time.Time) error {
	objects, err := f.Store.List(ctx, claimsPrefix+share)
	if err != nil {
		return err
	}
	group, ctx := errgroup.WithContext(ctx)
	group.SetLimit(8)
	for _, object := range objects {
		if now.Sub(object.Modified) > keyLifetime {
			group.Go(func() error { return f.Store.Delete(ctx, object.Key) })
		}
	}
	return group.Wait()
}
