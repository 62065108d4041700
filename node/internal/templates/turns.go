package templates

import (
	"context"
	"sync"
)

// turns gives each tenant a semaphore of its own. A tenant can make a build last for hours, so
// none of its builds must ever stand before another tenant's.
type turns struct {
	width int

	mu       sync.Mutex
	byTenant map[string]chan struct{}
}

func newTurns(width int) *turns { return &turns{width: width, byTenant: map[string]chan struct{}{}} }

// wait returns when the tenant has a turn, and calls delayed first unless that is at once. Only
// the first call of done counts.
func (t *turns) wait(ctx context.Context, tenant string, delayed func()) (done func(), err error) {
	t.mu.Lock()
	taken := t.byTenant[tenant]
	if taken == nil {
		taken = make(chan struct{}, t.width)
		t.byTenant[tenant] = taken
	}
	t.mu.Unlock()
	done = sync.OnceFunc(func() { <-taken })
	select {
	case taken <- struct{}{}:
		return done, nil
	default:
		delayed()
	}
	select {
	case taken <- struct{}{}:
		return done, nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

func (t *turns) forget(tenant string) {
	t.mu.Lock()
	defer t.mu.Unlock()
	delete(t.byTenant, tenant)
}
