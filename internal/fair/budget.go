// Package fair shares what a host has only so much of among parties, which are usually
// tenants. A Budget is for what is refused when it runs out, Turns for what is waited for,
// and a Ring for what gives way to something newer.
//
// None needs to know the parties beforehand, and each takes memory only for those that
// hold something or wait.
package fair

import "sync"

// A Budget lets a party hold at most three quarters of what the others leave. So a party
// that is alone can use most of it, a newcomer finds room, and parties that all want more
// come to hold equal amounts as they release and take.
type Budget struct {
	mu   sync.Mutex
	free int64
	held map[string]int64
}

// NewBudget returns a budget of size units.
func NewBudget(size int64) *Budget { return &Budget{free: size, held: map[string]int64{}} }

// Take gives a party n units, unless it would then hold more than its share. A party that
// holds nothing may have the last unit. Only the first call of release counts.
func (b *Budget) Take(party string, n int64) (release func(), ok bool) {
	b.mu.Lock()
	defer b.mu.Unlock()
	if !Allows(b.held[party], n, b.free) {
		return nil, false
	}
	b.add(party, n)
	return sync.OnceFunc(func() {
		b.mu.Lock()
		defer b.mu.Unlock()
		b.add(party, -n)
	}), true
}

// Free is how much no party holds.
func (b *Budget) Free() int64 {
	b.mu.Lock()
	defer b.mu.Unlock()
	return b.free
}

// Allows is a budget's rule, for what is counted elsewhere: whether a party that holds some
// may take n of what is free.
func Allows(held, n, free int64) bool { return n <= free && held+n <= max(1, (held+free)*3/4) }

func (b *Budget) add(party string, n int64) {
	b.free -= n
	if b.held[party] += n; b.held[party] == 0 {
		delete(b.held, party)
	}
}
