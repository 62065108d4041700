package keyring

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"sync/atomic"
)

// A standing is a KMS's last verdict on a tenant's key. An outage changes none. The node keeps a
// refusal on its disk, so that a restart does not lift it.
type standing struct {
	copies  Copies
	entry   string
	refusal atomic.Pointer[string]
}

func (s *standing) load(tenant string, copies Copies) {
	s.copies, s.entry = copies, tenant+"/refused"
	if kept := copies.Read(s.entry); kept != nil {
		s.refusal.Store(new(string(kept)))
	}
}

func (s *standing) refuse(cause error) {
	if s.refusal.Swap(new(cause.Error())) == nil {
		_ = s.copies.Write(s.entry, []byte(cause.Error())) // on a full disk, the next start asks again
	}
}

func (s *standing) admit() {
	if s.refusal.Swap(nil) != nil {
		_ = s.copies.Write(s.entry, nil)
	}
}

// Disabled returns an error from when Check finds a tenant's key refused by its KMS, until it
// finds the key usable again. It never waits. What a node has in the clear must then not be used.
func (k *Keyring) Disabled(tenant string) error {
	if d := k.dataKeys(tenant); d != nil {
		if refusal := d.standing.refusal.Load(); refusal != nil {
			return keyError(tenant, fmt.Errorf("%s; nothing of the tenant's can be started or read until the key is enabled", *refusal))
		}
	}
	return nil
}

// keptReady is how many of a tenant's latest data keys Check keeps under lease.
const keptReady = 8

// Check renews the leases that are due, so that nobody else waits for the KMS, and notes the
// verdict. The tenant must be one of InKMS.
func (k *Keyring) Check(ctx context.Context, tenant string) error {
	d := k.dataKeys(tenant)
	switch err := d.leases.renew(ctx, ""); {
	case errors.Is(err, ErrUnreachable):
		return keyError(tenant, err)
	case errors.Is(err, ErrRefused), errors.Is(err, ErrUnusable):
		d.standing.refuse(err)
		d.leases.clear()
		return k.Disabled(tenant)
	case err != nil:
		return explain(ctx, tenant, err)
	}
	d.standing.admit()
	ids := slices.SortedFunc(maps.Keys(d.wrapped.local(nil)), func(a, b string) int { return cmp.Compare(versionOf(b), versionOf(a)) })
	for _, id := range ids[:min(len(ids), keptReady)] {
		_ = d.leases.renew(ctx, id) // Rewrap tells of one that is locked
	}
	return nil
}
