package lease

import (
	"context"
	"errors"
	"time"

	"github.com/kilnvm/kiln/internal/store"
)

// A sighting is when a version of another node's lease was first seen.
type sighting struct {
	version store.Version
	at      time.Duration
}

// Outwait looks once at another node's lease, and ends it if it has not changed for its
// duration and the margin. It returns the term that is over, as all earlier ones then
// are for good. While the lease may still last it returns 0, and how long is left to wait.
//
// Silence counts only while this node's own renewals succeed. So when the store comes back
// from an outage, every node has a whole lease in which to speak up.
func (l *Lease) Outwait(ctx context.Context, node string) (ended uint64, left time.Duration, err error) {
	found, version, err := l.read(ctx, node)
	if err != nil || found.EndedBy != "" {
		l.mu.Lock()
		defer l.mu.Unlock()
		delete(l.sighting, node)
		return found.Term, 0, err
	}
	whole := time.Duration(found.Milliseconds)*time.Millisecond + l.config.Margin
	if left = whole - l.unchangedFor(node, version); left > 0 {
		return 0, left, nil
	}
	found.EndedBy = l.config.Node
	_, err = l.write(ctx, node, found, version)
	if errors.Is(err, store.ErrConflict) {
		return l.Outwait(ctx, node) // it was renewed, or ended by another
	}
	if err != nil {
		return 0, 0, err
	}
	l.config.Log.Warn("ended the lease of a silent node", "node", node, "term", found.Term)
	return found.Term, 0, nil
}

// unchangedFor is for how long this node can vouch that a lease has been at a version.
func (l *Lease) unchangedFor(node string, version store.Version) time.Duration {
	l.mu.Lock()
	defer l.mu.Unlock()
	own, now := l.grant.Load(), l.now()
	if l.sighting[node].version != version {
		l.sighting[node] = sighting{version, now}
	}
	if now >= own.until || own.steady == never {
		return 0
	}
	return now - max(l.sighting[node].at, own.steady)
}
