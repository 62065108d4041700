// Package keylock is a set of mutexes, one for each string, whose waiters can give up.
package keylock

import (
	"context"
	"sync"
)

// Set takes memory only for the keys that are locked. The zero value is ready.
type Set struct {
	mu   sync.Mutex
	held map[string]chan struct{}
}

// Lock waits for the key, or for ctx to end.
func (s *Set) Lock(ctx context.Context, key string) (unlock func(), err error) {
	for ctx.Err() == nil {
		s.mu.Lock()
		released, held := s.held[key]
		if !held {
			released = make(chan struct{})
			if s.held == nil {
				s.held = map[string]chan struct{}{}
			}
			s.held[key] = released
		}
		s.mu.Unlock()
		if !held {
			return func() {
				s.mu.Lock()
				defer s.mu.Unlock()
				delete(s.held, key)
				close(released)
			}, nil
		}
		select {
		case <-released:
		case <-ctx.Done():
		}
	}
	return nil, ctx.Err()
}
