package chunkstore

import (
	"slices"
	"testing"

	"github.com/kilnvm/kiln/internal/store"
)

func TestHoldingsFollowASandboxAndGoWithItsTenant(t *testing.T) {
	s, ctx := newMemoryStore(), t.Context()
	a := New(s, nil)
	born, moved, back := Holding{"a", "acme", "one", 1, true}, Holding{"ab", "acme", "one", 2, true}, Holding{"a", "acme", "one", 3, true}
	other := Holding{"a", "acme.two", "two", 1, false}
	for _, h := range []Holding{born, moved, back, other} {
		expect(t, a.AddHolding(ctx, h), nil)
	}
	wantHoldings := func(node, tenant string, want ...Holding) {
		t.Helper()
		got := must(a.Holdings(ctx, node, tenant))
		if len(got) != len(want) || slices.ContainsFunc(want, func(h Holding) bool { return !slices.Contains(got, h) }) {
			t.Errorf("%s has %v of %q, want %v", node, got, tenant, want)
		}
	}
	// A removal that comes late spares the sandbox's return.
	expect(t, a.RemoveHolding(ctx, born, false), nil)
	wantHoldings("a", "", back, other)
	wantHoldings("a", "acme", back)
	if tenant := must(a.TenantOf(ctx, "one")); tenant != "acme" {
		t.Errorf("the tenant is %q", tenant)
	}

	expect(t, a.Purge(ctx, "acme"), nil)
	wantHoldings("a", "", other)
	_, err := a.TenantOf(ctx, "one")
	expect(t, err, store.ErrNotFound)
	expect(t, a.RemoveHolding(ctx, other, true), nil)
	if left := objects(s); len(left) > 0 {
		t.Errorf("the store still has %v", left)
	}
}
