package kv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/store"
)

const (
	// rest is the least time between two of Run's looks, however many callers want one.
	rest = 200 * time.Millisecond
	// patience is how long CatchUp keeps its caller.
	patience = 2 * time.Second
)

// Sync takes in every change that was made before the call.
func (m *Map) Sync(ctx context.Context) error {
	m.mu.Lock()
	last := m.lastHead
	m.mu.Unlock()
	if last != "" {
		start, err := m.Store.GetRange(ctx, m.object("head"), 0, headPrefix)
		if err == nil && string(start) == last {
			return m.Renotify()
		}
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
	}
	_, err := m.sync(ctx)
	return err
}

// sync returns a head that the node's records are at, or past.
func (m *Map) sync(ctx context.Context) (head, error) {
	for lost := ""; ; {
		before := m.position()
		h, start, err := m.readHead(ctx)
		if err != nil {
			return h, err
		}
		if h.Number < before.Number {
			if err := m.restore(ctx, h); err != nil && !errors.Is(err, store.ErrConflict) {
				return h, err
			}
			continue
		}
		// A base is removed once a newer head has another.
		switch err := m.applyHead(ctx, h, before); {
		case errors.Is(err, store.ErrNotFound) && h.Base != lost:
			lost = h.Base
			continue
		case errors.Is(err, store.ErrNotFound):
			return h, fmt.Errorf("the store has lost %s; delete %s, and the nodes write it anew from their copies", m.object(h.Base), m.object("head"))
		case err != nil:
			return h, err
		}
		m.mu.Lock()
		if m.lastHead = ""; m.at == h.position {
			m.lastHead = start
		}
		m.mu.Unlock()
		return h, m.Renotify()
	}
}

// applyHead moves to h, which was read when the node was at before.
func (m *Map) applyHead(ctx context.Context, h head, before position) error {
	if h.position == before || slices.ContainsFunc(h.Entries, func(e entry) bool { return e.follows(before) }) {
		m.advance(h.Entries...)
		return nil
	}
	all, err := m.readAll(ctx, h)
	if err != nil {
		return err
	}
	m.applying.Lock()
	defer m.applying.Unlock()
	if m.at.Number > h.Number {
		return nil
	}
	for name, had := range m.records {
		if has, ok := all[name]; !ok {
			all[name] = nil
		} else if bytes.Equal(has, had) {
			delete(all, name)
		}
	}
	m.applyInMemory(h.position, all)
	return nil
}

// advance makes those of the changes that come next.
func (m *Map) advance(entries ...entry) {
	m.applying.Lock()
	defer m.applying.Unlock()
	for _, e := range entries {
		if e.follows(m.at) {
			m.applyInMemory(e.position, e.Changes)
		}
	}
}

// restore replaces a head that is older than one which the node has seen, so that putting
// back an old object does not bring a revoked key back to life.
func (m *Map) restore(ctx context.Context, old head) error {
	name, at, err := m.writeBase(ctx)
	if err != nil {
		return err
	}
	m.Log.Warn("the store has gone back on the fleet's "+m.Name+"; writing this node's copy to it", "store", old.Number, "node", at.Number)
	return m.writeHead(ctx, head{position: at, Base: name, version: old.version})
}

// Run follows the store until ctx ends.
func (m *Map) Run(ctx context.Context) {
	for ctx.Err() == nil {
		m.mu.Lock()
		looked, failed := m.nextLook, m.failure != nil
		m.nextLook = make(chan struct{})
		m.mu.Unlock()
		due := time.After(m.Every)
		err := m.Sync(ctx)
		m.mu.Lock()
		m.failure = err
		m.mu.Unlock()
		close(looked)
		if err != nil && !failed && ctx.Err() == nil {
			m.Log.Warn("cannot follow the fleet's "+m.Name+"; the node's copy stays in use", "error", err)
		} else if err == nil && failed {
			m.Log.Info("following the fleet's " + m.Name + " again")
		}
		_ = retry.Sleep(ctx, min(rest, m.Every))
		select {
		case <-m.wake:
		case <-due:
		case <-ctx.Done():
		}
	}
}

// CatchUp is Sync for a caller that has not found a record, and that anyone can cause.
// Callers share Run's looks, and wait only briefly, or not at all while those fail.
func (m *Map) CatchUp(ctx context.Context) {
	m.mu.Lock()
	looked, failing := m.nextLook, m.failure != nil
	m.mu.Unlock()
	select {
	case m.wake <- struct{}{}:
	default:
	}
	if failing {
		return
	}
	select {
	case <-looked:
	case <-time.After(patience):
	case <-ctx.Done():
	}
}

// Receive takes in the change that another node has just made. It needs the store only if
// this node has missed an earlier one.
func (m *Map) Receive(ctx context.Context, notice []byte) error {
	var e entry
	if notice != nil {
		if err := m.unseal("notice", notice, &e); err != nil {
			return errors.New("the notice is not from this node's fleet, or is of a newer format")
		}
		m.advance(e)
	}
	if notice == nil || m.position().Number < e.Number {
		m.CatchUp(ctx)
	}
	return m.Renotify()
}
