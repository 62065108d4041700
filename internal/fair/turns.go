package fair

import (
	"container/list"
	"context"
	"slices"
	"sync"
)

// Turns is a semaphore that serves parties in turn. A party that is alone may have all of
// it. A turn that ends goes to the waiting party that has the fewest, and among equals to
// the one that has waited longest for its next. A party's own waiters are served in order.
type Turns struct {
	mu      sync.Mutex
	free    int
	parties map[string]*party
	waiting []*party // those with waiters, the longest unserved first
}

type party struct {
	name    string
	turns   int
	waiters list.List // of chan struct{}, each closed when its turn comes
}

// NewTurns returns a semaphore with width turns at a time.
func NewTurns(width int) *Turns { return &Turns{free: width, parties: map[string]*party{}} }

// Wait returns when it is the party's turn, or ctx has ended. Only the first call of done counts.
func (t *Turns) Wait(ctx context.Context, name string) (done func(), err error) {
	if err := ctx.Err(); err != nil {
		return nil, err
	}
	turn := make(chan struct{})
	p, waiter := t.join(name, turn)
	select {
	case <-turn:
		return sync.OnceFunc(func() { t.leave(p, waiter) }), nil
	case <-ctx.Done():
		t.leave(p, waiter)
		return nil, ctx.Err()
	}
}

func (t *Turns) join(name string, turn chan struct{}) (*party, *list.Element) {
	t.mu.Lock()
	defer t.mu.Unlock()
	p := t.parties[name]
	if p == nil {
		p = &party{name: name}
		t.parties[name] = p
	}
	if p.waiters.Len() == 0 {
		t.waiting = append(t.waiting, p)
	}
	waiter := p.waiters.PushBack(turn)
	t.serve()
	return p, waiter
}

// leave ends a waiter's turn if that has come, and otherwise its wait.
func (t *Turns) leave(p *party, waiter *list.Element) {
	t.mu.Lock()
	defer t.mu.Unlock()
	select {
	case <-waiter.Value.(chan struct{}):
		p.turns--
		t.free++
	default:
		if p.waiters.Remove(waiter); p.waiters.Len() == 0 {
			t.dequeue(p)
		}
	}
	if p.turns == 0 && p.waiters.Len() == 0 {
		delete(t.parties, p.name)
	}
	t.serve()
}

// serve gives out a turn if one is free and wanted. Each change makes that so for at most one.
func (t *Turns) serve() {
	if t.free == 0 || len(t.waiting) == 0 {
		return
	}
	p := slices.MinFunc(t.waiting, func(a, b *party) int { return a.turns - b.turns })
	t.free--
	p.turns++
	close(p.waiters.Remove(p.waiters.Front()).(chan struct{}))
	if t.dequeue(p); p.waiters.Len() > 0 {
		t.waiting = append(t.waiting, p)
	}
}

func (t *Turns) dequeue(p *party) {
	t.waiting = slices.DeleteFunc(t.waiting, func(other *party) bool { return other == p })
}
