package keyring

import (
	"context"
	"errors"
	"sync"
	"time"

	"golang.org/x/sync/singleflight"
)

// leaseTime is how long a key is used without its KMS's word, and so how long a revocation or
// a rotation there takes to reach a node. A lease is renewed from halfway, so that a short
// outage fails nothing.
const leaseTime = time.Minute

// leases holds one tenant's keys by their IDs, and under "" the one to write with.
type leases struct {
	ask    func(ctx context.Context, id string) (*Key, error)
	now    func() time.Time
	flight singleflight.Group

	mu   sync.Mutex
	held map[string]lease
}

type lease struct {
	key   *Key
	asked time.Time
}

// key waits for the KMS only if the lease has run out.
func (l *leases) key(ctx context.Context, id string) (*Key, error) { return l.get(ctx, id, leaseTime) }

// renew waits for it as soon as a renewal is due.
func (l *leases) renew(ctx context.Context, id string) error {
	_, err := l.get(ctx, id, leaseTime/2)
	return err
}

func (l *leases) get(ctx context.Context, id string, maxAge time.Duration) (*Key, error) {
	l.mu.Lock()
	now, held := l.now(), l.held[id]
	l.mu.Unlock()
	age := now.Sub(held.asked)
	if age < leaseTime/2 {
		return held.key, nil
	}
	// Others may be waiting for the answer, so one caller cannot cancel it.
	answer := l.flight.DoChan(id, func() (any, error) {
		key, err := l.ask(context.WithoutCancel(ctx), id)
		if err == nil {
			l.settle(key.id, lease{key, now})
		}
		if !errors.Is(err, ErrUnreachable) {
			l.settle(id, lease{key, now})
		}
		return key, err
	})
	if age < maxAge {
		return held.key, nil
	}
	select {
	case result := <-answer:
		return result.Val.(*Key), result.Err
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// settle takes in an answer, unless a later question has had one. One with no key ends the lease.
func (l *leases) settle(id string, answer lease) {
	l.mu.Lock()
	defer l.mu.Unlock()
	switch {
	case l.held[id].asked.After(answer.asked):
	case answer.key == nil:
		delete(l.held, id)
	default:
		l.held[id] = answer
	}
}

func (l *leases) clear() {
	l.mu.Lock()
	defer l.mu.Unlock()
	clear(l.held)
}
