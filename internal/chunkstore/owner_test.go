package chunkstore

import (
	"errors"
	"testing"

	"github.com/kilnvm/kiln/internal/store"
)

func ownership(t *testing.T, a *Store) {
	ctx := t.Context()
	_, err := a.Owner(ctx, tenant, "box")
	expect(t, err, store.ErrNotFound)
	first := &Ownership{Tenant: tenant, Node: "a", Epoch: 1, State: "running", Record: []byte("mine\n")}
	expect(t, a.SetOwner(ctx, "box", first), nil)
	expect(t, a.SetOwner(ctx, "box", &Ownership{Tenant: tenant, Node: "b"}), store.ErrConflict)
	first.State = "paused"
	expect(t, a.SetOwner(ctx, "box", first), nil)

	var rivals []*Ownership
	results := make(chan error)
	for _, node := range []string{"b", "c"} {
		o := must(a.Owner(ctx, tenant, "box"))
		if o.Tenant != tenant || o.Node != "a" || o.Epoch != 1 || o.State != "paused" || string(o.Record) != "mine\n" {
			t.Fatalf("read %+v", o)
		}
		o.Node, o.Epoch = node, 2
		rivals = append(rivals, o)
	}
	for _, o := range rivals {
		go func() { results <- a.SetOwner(ctx, "box", o) }()
	}
	if one, other := <-results, <-results; (one == nil) == (other == nil) || !errors.Is(errors.Join(one, other), store.ErrConflict) {
		t.Fatalf("a race ended with %v and %v", one, other)
	}
	expect(t, a.SetOwner(ctx, "box", first), store.ErrConflict)

	last := must(a.Owner(ctx, tenant, "box"))
	for range 2 {
		expect(t, a.DeleteOwner(ctx, tenant, "box"), nil)
	}
	expect(t, a.SetOwner(ctx, "box", last), store.ErrConflict)
}

func TestOwnership(t *testing.T) {
	ownership(t, New(folderStore(t), nil))
	ownership(t, New(folderStore(t), ageKeys(t)))
}

func TestOwnershipAfterLostReply(t *testing.T) {
	ctx := t.Context()
	for _, retry := range []string{"same", "copy", "changed", "overtaken"} {
		s := newMemoryStore()
		a := New(s, nil)
		lossy := New(hooked{s, func(_, _ string, call func() error) error { _ = call(); return store.ErrUnavailable }}, nil)
		o := &Ownership{Tenant: tenant, Node: "a"}
		for range 2 { // the creation, then an update
			o.Epoch++
			before := *o
			expect(t, lossy.SetOwner(ctx, "box", o), store.ErrUnavailable)
			switch retry {
			case "copy":
				o = &before
			case "changed":
				o.State += "x"
				expect(t, a.SetOwner(ctx, "box", o), store.ErrConflict)
				o = must(a.Owner(ctx, tenant, "box"))
			case "overtaken":
				rival := must(a.Owner(ctx, tenant, "box"))
				rival.Node = "b"
				expect(t, a.SetOwner(ctx, "box", rival), nil)
				expect(t, a.SetOwner(ctx, "box", o), store.ErrConflict)
				continue
			}
			expect(t, a.SetOwner(ctx, "box", o), nil)
			if got := must(a.Owner(ctx, tenant, "box")); !got.sameAs(o) {
				t.Errorf("%s: stored %+v, want %+v", retry, got, o)
			}
		}
	}
}
