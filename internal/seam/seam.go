// Package seam lets a test give one node stand-ins for what it takes from its host. They
// travel in the context of the node's start, so no flag, config or other module can set one.
package seam

import "context"

type key[T any] struct{}

// With returns a context in which standIn replaces whatever has its type.
func With[T any](ctx context.Context, standIn T) context.Context {
	return context.WithValue(ctx, key[T]{}, standIn)
}

// Or returns ctx's stand-in for usual, or else usual.
func Or[T any](ctx context.Context, usual T) T {
	if standIn, ok := ctx.Value(key[T]{}).(T); ok {
		return standIn
	}
	return usual
}
