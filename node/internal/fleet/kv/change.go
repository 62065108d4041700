package kv

import (
	"context"
	"crypto/rand"
	"encoding/json"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/store"
)

const (
	// changeTimeout bounds a change, with its wait for others.
	changeTimeout = 30 * time.Second
	// maxNotice is the most that is sent to peers, who otherwise read the store.
	maxNotice = 64 << 10
)

// Change makes all of the changes that plan returns, or none. plan runs when the follower
// has heard of every earlier change, and runs again if another node gets in between. When
// Change returns, the follower has heard of this one, as have the nodes that Tell reached.
// After store.ErrUnavailable it may have been made all the same.
func (m *Map) Change(plan func() (Changes, error)) error {
	ctx, cancel := context.WithTimeout(m.life, changeTimeout)
	defer cancel()
	made, err := m.commit(ctx, plan)
	if errors.Is(err, context.DeadlineExceeded) {
		return fmt.Errorf("%w: a change of the fleet's %s has taken %v", store.ErrUnavailable, m.Name, changeTimeout)
	}
	if made == nil {
		return err
	}
	m.advance(*made)
	if err := m.Renotify(); err != nil {
		m.Log.Error("this node cannot yet follow a change that it made to the fleet's "+m.Name, "error", err)
	}
	notice, err := m.seal("notice", made)
	if err != nil || len(notice) > maxNotice {
		notice = nil
	}
	m.Tell(m.life, notice)
	return nil
}

// commit returns the entry that it has written, if any.
func (m *Map) commit(ctx context.Context, plan func() (Changes, error)) (*entry, error) {
	if err := m.writing.Lock(ctx); err != nil {
		return nil, err
	}
	defer m.writing.Unlock()
	var tried *entry
	backoff := retry.Backoff{Next: 10 * time.Millisecond, Max: time.Second, Jitter: true}
	for {
		h, err := m.sync(ctx)
		// A write whose reply was lost is repeated, and conflicts with itself.
		if tried != nil && slices.Contains(h.Recent, tried.ID) {
			return tried, nil
		}
		if err != nil {
			return nil, err
		}
		changes, err := plan()
		if err != nil || len(changes) == 0 {
			return nil, err
		}
		tried = &entry{position: position{h.Number + 1, rand.Text()}, After: h.ID, Changes: records{}}
		for name, record := range changes {
			if tried.Changes[name], err = json.Marshal(record); err != nil {
				return nil, err
			}
		}
		if err := m.append(ctx, h, *tried); err == nil {
			return tried, nil
		} else if !errors.Is(err, store.ErrConflict) {
			return nil, err
		}
		if err := backoff.Wait(ctx); err != nil {
			return nil, err
		}
	}
}

func (m *Map) append(ctx context.Context, h head, e entry) error {
	before, full := h.position, len(h.Entries) >= maxEntries || h.size > maxHeadSize
	if full {
		name, at, err := m.writeBase(ctx)
		if err != nil {
			return err
		}
		if at != before {
			return store.ErrConflict
		}
		h.Base, h.Entries = name, newest(h.Entries)
	}
	h.position, h.Entries = e.position, append(h.Entries, e)
	h.Recent = append(h.Recent[max(len(h.Recent)+1-maxRecent, 0):], e.ID)
	err := m.writeHead(ctx, h)
	if err == nil && full {
		m.dropBases(ctx, before)
	}
	return err
}
