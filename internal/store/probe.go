package store

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
)

// ErrUnfit marks a store that answers, but does not keep the promises of Store.
var ErrUnfit = errors.New("the store is unfit for Kiln")

var errWrongRefusal = unsuitable("it refuses a write whose condition holds")

// Probe tries on an object of its own what ownership rests on: that a conditional write
// succeeds only at the version that it names, and that readers then see it. If a bucket's
// server passes only with ETags that have no quotes, they are sent so from then on.
func Probe(ctx context.Context, s Store) error {
	err := probeOnce(ctx, s)
	if b, ok := s.(*bucket); ok && errors.Is(err, errWrongRefusal) {
		b.bareETags.Store(!b.bareETags.Load())
		return probeOnce(ctx, s)
	}
	return err
}

func probeOnce(ctx context.Context, s Store) error {
	p := probe{store: s, key: "probes/" + rand.Text()}
	defer s.Delete(ctx, p.key) //nolint:errcheck // what is left is a few bytes that nothing reads

	first, err := p.write(ctx, "first", Absent)
	if err != nil {
		return err
	}
	if err := p.refuse(ctx, Absent, "first", "If-None-Match"); err != nil {
		return err
	}
	if _, err := p.write(ctx, "second", first); err != nil {
		return err
	}
	if err := p.refuse(ctx, first, "second", "If-Match"); err != nil {
		return err
	}
	listed, err := s.List(ctx, p.key)
	if err == nil && !slices.ContainsFunc(listed, func(o Object) bool { return o.Key == p.key }) {
		return unsuitable("a listing lacks an object that was just written")
	}
	return err
}

func unsuitable(fault string) error {
	return fmt.Errorf("%w: %s, so snapshots could be lost, or two nodes own one sandbox; use a server with conditional writes and consistent reads", ErrUnfit, fault)
}

type probe struct {
	store Store
	key   string
}

// write makes a write that must succeed. It goes by what it then reads, since a write
// whose reply was lost conflicts with itself.
func (p probe) write(ctx context.Context, content string, at Version) (Version, error) {
	_, err := p.store.PutIf(ctx, p.key, []byte(content), at)
	switch {
	case errors.Is(err, ErrConflict):
		return p.read(ctx, content, errWrongRefusal)
	case err != nil:
		return Absent, err
	}
	return p.read(ctx, content, unsuitable("a read does not show the write before it"))
}

func (p probe) refuse(ctx context.Context, at Version, kept, header string) error {
	_, err := p.store.PutIf(ctx, p.key, []byte("intruder"), at)
	if err == nil {
		return unsuitable("it ignores " + header + " on writes")
	}
	if errors.Is(err, ErrConflict) {
		_, err = p.read(ctx, kept, unsuitable("a write that it refused took effect"))
	}
	return err
}

func (p probe) read(ctx context.Context, want string, otherwise error) (Version, error) {
	got, version, err := p.store.Get(ctx, p.key)
	if errors.Is(err, ErrNotFound) || err == nil && !bytes.Equal(got, []byte(want)) {
		return Absent, otherwise
	}
	return version, err
}
