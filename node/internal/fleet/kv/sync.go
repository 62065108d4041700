package kv

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kilnvm/kiln/internal/store"
)

const (
	// rest is the least time between two of Run's looks, however many callers want one.
	rest = 200 * time.Millisecond
	// patience is how long CatchUp keeps its caller.
	patience = 2 * time.Second
)

// Sync takes in every change that was made before the call.
func (j *Map) Sync(ctx context.Context) error {
	j.mu.Lock()
	last := j.lastHead
	j.mu.Unlock()
	if last != "" {
		start, err := j.Store.GetRange(ctx, j.object("head"), 0, headPrefix)
		if err == nil && string(start) == last {
			return j.Repeat()
		}
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			return err
		}
	}
	_, err := j.sync(ctx)
	return err
}

// sync returns a head that the node's records are at, or past.
func (j *Map) sync(ctx context.Context) (head, error) {
	for lost := ""; ; {
		before := j.position()
		h, start, err := j.readHead(ctx)
		if err != nil {
			return h, err
		}
		if h.Number < before.Number {
			if err := j.restore(ctx, h); err != nil && !errors.Is(err, store.ErrConflict) {
				return h, err
			}
			continue
		}
		// A base is removed once a newer head has another.
		switch err := j.takeIn(ctx, h, before); {
		case errors.Is(err, store.ErrNotFound) && h.Base != lost:
			lost = h.Base
			continue
		case errors.Is(err, store.ErrNotFound):
			return h, fmt.Errorf("the store has lost %s; delete %s, and the nodes write it anew from their copies", j.object(h.Base), j.object("head"))
		case err != nil:
			return h, err
		}
		j.mu.Lock()
		if j.lastHead = ""; j.at == h.position {
			j.lastHead = start
		}
		j.mu.Unlock()
		return h, j.Repeat()
	}
}

// takeIn moves to h, which was read when the node was at before.
func (j *Map) takeIn(ctx context.Context, h head, before position) error {
	if h.position == before || slices.ContainsFunc(h.Entries, func(e entry) bool { return e.follows(before) }) {
		j.advance(h.Entries...)
		return nil
	}
	all, err := j.readAll(ctx, h)
	if err != nil {
		return err
	}
	j.applying.Lock()
	defer j.applying.Unlock()
	if j.at.Number > h.Number {
		return nil
	}
	for name, had := range j.records {
		if has, ok := all[name]; !ok {
			all[name] = nil
		} else if bytes.Equal(has, had) {
			delete(all, name)
		}
	}
	j.move(h.position, all)
	return nil
}

// advance makes those of the changes that come next.
func (j *Map) advance(entries ...entry) {
	j.applying.Lock()
	defer j.applying.Unlock()
	for _, e := range entries {
		if e.follows(j.at) {
			j.move(e.position, e.Changes)
		}
	}
}

// restore replaces a head that is older than one which the node has seen, so that putting
// back an old object does not bring a revoked key back to life.
func (j *Map) restore(ctx context.Context, old head) error {
	name, at, err := j.writeBase(ctx)
	if err != nil {
		return err
	}
	j.Log.Warn("the store has gone back on the fleet's "+j.Name+"; writing this node's copy to it", "store", old.Number, "node", at.Number)
	return j.writeHead(ctx, head{position: at, Base: name, version: old.version})
}

// Run follows the store until ctx ends.
func (j *Map) Run(ctx context.Context) {
	for ctx.Err() == nil {
		j.mu.Lock()
		looked, failed := j.nextLook, j.failure != nil
		j.nextLook = make(chan struct{})
		j.mu.Unlock()
		due := time.After(j.Every)
		err := j.Sync(ctx)
		j.mu.Lock()
		j.failure = err
		j.mu.Unlock()
		close(looked)
		if err != nil && !failed && ctx.Err() == nil {
			j.Log.Warn("cannot follow the fleet's "+j.Name+"; the node's copy stays in use", "error", err)
		} else if err == nil && failed {
			j.Log.Info("following the fleet's " + j.Name + " again")
		}
		select {
		case <-time.After(min(rest, j.Every)):
		case <-ctx.Done():
		}
		select {
		case <-j.wake:
		case <-due:
		case <-ctx.Done():
		}
	}
}

// CatchUp is Sync for a caller that has not found a record, and that anyone can cause.
// Callers share Run's looks, and wait only briefly, or not at all while those fail.
func (j *Map) CatchUp(ctx context.Context) {
	j.mu.Lock()
	looked, failing := j.nextLook, j.failure != nil
	j.mu.Unlock()
	select {
	case j.wake <- struct{}{}:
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
func (j *Map) Receive(ctx context.Context, notice []byte) error {
	var e entry
	if notice != nil {
		if err := j.unseal("notice", notice, &e); err != nil {
			return errors.New("the notice is not from this node's fleet, or is of a newer format")
		}
		j.advance(e)
	}
	if notice == nil || j.position().Number < e.Number {
		j.CatchUp(ctx)
	}
	return j.Repeat()
}
