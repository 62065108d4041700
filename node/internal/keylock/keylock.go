// Package keylock has mutexes whose waiters can give up: single ones, and one for each string.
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

// A Mutex is a single lock whose waiters can give up. The zero value is unlocked.
type Mutex struct {
	once sync.Once
	held chan struct{}
}

// Lock waits for the mutex, or for ctx to end.
func (m *Mutex) Lock(ctx context.Context) error {
	m.once.Do(func() { m.held = make(chan struct{}, 1) })
	select {
	case m.held <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

// Unlock must follow a Lock that returned nil.
func (m *Mutex) Unlock() { <-m.held }
