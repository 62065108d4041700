package encryption

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"slices"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/keyring"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/state"
)

// Upkeep does in the background what a change of keys leaves to do.
type Upkeep struct {
	Keys   *keyring.Keyring
	Chunks *chunkstore.Store
	Log    *slog.Logger
	// FleetKey is nil on a node with no secret.
	FleetKey *FleetKey
	// Unencrypted lists the tenants that are set to read objects in the clear.
	Unencrypted []string
	// Scratch is a folder for snapshots on their way. Room fails while the disk is short.
	Scratch string
	Room    func() error
	// Exists tells the tenants that there are, and that are not being deleted.
	Exists func(tenant string) bool
	// SecretKeys lists the IDs of the keys that a tenant's secrets are under.
	SecretKeys func(ctx context.Context, tenant string) ([]string, error)
	// Prepare makes what a tenant's first create would need its key for.
	Prepare func(ctx context.Context, tenant string) error
	// Held returns why nothing may be changed yet, or nil.
	Held func() error

	warnings sync.Map // by subject
}

// Run works until ctx ends.
func (u *Upkeep) Run(ctx context.Context) {
	var work sync.WaitGroup
	work.Go(func() { u.encrypt(ctx) })
	for _, tenant := range u.Keys.InKMS() {
		work.Go(func() { u.watch(ctx, tenant) })
		work.Go(func() { u.keepWrapped(ctx, tenant) })
	}
	work.Wait()
}

// Warnings says what is left to do, and what it waits for.
func (u *Upkeep) Warnings() (warnings []string) {
	for _, text := range u.warnings.Range {
		warnings = append(warnings, text.(string))
	}
	slices.Sort(warnings)
	return warnings
}

// report shows problem with its cause among the warnings, or with no cause takes it away.
func (u *Upkeep) report(ctx context.Context, problem string, cause error) {
	if cause == nil {
		u.warnings.Delete(problem)
	} else if ctx.Err() == nil {
		text := fmt.Sprintf("%s: %v", problem, cause)
		if old, _ := u.warnings.Swap(problem, text); old != text {
			u.Log.Warn(text)
		}
	}
}

// sleep waits for so long, and then until the node is not held. It reports whether ctx lasts.
func (u *Upkeep) sleep(ctx context.Context, wait time.Duration) bool {
	for ; retry.Sleep(ctx, wait) == nil; wait = time.Second {
		if u.Held() == nil {
			return true
		}
	}
	return false
}

// encrypt makes passes over the store until one finds nothing in the clear.
func (u *Upkeep) encrypt(ctx context.Context) {
	const problem = "the store still holds data in the clear"
	for wait := time.Duration(0); u.sleep(ctx, wait); wait = min(2*wait+time.Second, time.Hour) {
		found, err := u.encryptOnce(ctx, func() { u.report(ctx, problem, errors.New("it is being encrypted")) })
		if u.report(ctx, problem, err); found == 0 && err == nil {
			return
		}
	}
}

func (u *Upkeep) encryptOnce(ctx context.Context, begin func()) (found int, err error) {
	tenants, whole := u.Unencrypted, false
	if u.FleetKey != nil {
		if _, err := u.FleetKey.Keys(ctx); err != nil {
			return 0, err
		}
		whole = u.FleetKey.Encrypting()
	}
	if whole {
		if tenants, err = u.Chunks.Tenants(ctx); err != nil {
			return 0, err
		}
	}
	for _, tenant := range tenants {
		n, failure := u.Chunks.Encrypt(ctx, tenant, u.Scratch, func() error {
			begin()
			return u.Room()
		})
		if n > 0 && failure == nil {
			u.Log.Info("encrypted what a tenant had stored in the clear", "tenant", tenant, "objects", n)
		}
		found, err = found+n, cmp.Or(err, failure)
	}
	if whole && found == 0 && err == nil {
		err = u.FleetKey.finishEncrypting(ctx)
	}
	return found, err
}

// watch follows a tenant's key in its KMS, so that no create need ask. A look costs a call
// only when a lease is due, or the last has failed.
func (u *Upkeep) watch(ctx context.Context, tenant string) {
	for wait := time.Duration(0); retry.Sleep(ctx, wait) == nil; {
		var err error
		if u.Exists(tenant) {
			if err = u.Keys.Check(ctx, tenant); err == nil && u.Held() == nil && u.Exists(tenant) {
				err = u.Prepare(ctx, tenant)
			}
		}
		u.report(ctx, fmt.Sprintf("the key of the tenant %s is out of use", tenant), err)
		if wait = time.Second; err != nil {
			wait = 5 * time.Second
		}
	}
}

// rewrapEvery is how soon a rotation in a KMS reaches the data keys unasked.
const rewrapEvery = time.Minute

// keepWrapped reads all of a tenant's records in its first good passes. The last of those
// comes when no node can be writing under a derived key any more.
func (u *Upkeep) keepWrapped(ctx context.Context, tenant string) {
	const thorough = 3
	for wait, passes := time.Duration(0), 0; u.sleep(ctx, wait); wait = rewrapEvery {
		if !u.Exists(tenant) {
			continue
		}
		if _, err := u.rewrap(ctx, tenant, passes < thorough); err == nil {
			passes++
		}
	}
}

// Rewrap brings all of a tenant's data keys under the latest version of its key in a KMS.
func (u *Upkeep) Rewrap(ctx context.Context, tenant string) (api.Rewrapped, error) {
	if !slices.Contains(u.Keys.InKMS(), tenant) {
		return api.Rewrapped{}, api.Errorf(api.CodeInvalidRequest, "the tenant has no key in a KMS, so there is nothing to wrap; kms or vault under [tenants.%s.key] gives it one", tenant)
	}
	return u.rewrap(ctx, tenant, true)
}

func (u *Upkeep) rewrap(ctx context.Context, tenant string, thorough bool) (r api.Rewrapped, err error) {
	r.KeyVersion, r.DataKeys, err = u.Keys.Rewrap(ctx, tenant, func() ([]string, error) {
		if !thorough {
			return nil, nil
		}
		snapshots, err := u.Chunks.KeysInUse(ctx, tenant)
		if err != nil {
			return nil, err
		}
		secrets, err := u.SecretKeys(ctx, tenant)
		return append(snapshots, secrets...), err
	})
	u.report(ctx, fmt.Sprintf("the latest version of the tenant %s's key may not open all its data", tenant), err)
	return r, err
}

const wrappedKeys state.Copy = "wrapped keys" // by tenant

// Copies keeps tenants' wrapped keys in the node's database.
type Copies struct{ DB *state.DB }

// Read implements keyring.Copies.
func (c Copies) Read(tenant string) []byte {
	all, _ := c.DB.ReadCopy(wrappedKeys) // the store has the original
	return all[tenant]
}

// Write implements keyring.Copies.
func (c Copies) Write(tenant string, content []byte) error {
	return c.DB.WriteCopy(wrappedKeys, map[string][]byte{tenant: content})
}
