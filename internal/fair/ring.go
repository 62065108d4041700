package fair

import (
	"cmp"
	"container/heap"
	"container/list"
	"iter"
	"maps"
)

// A Ring keeps the latest values, up to a total size. When it is full, the party that has
// the most loses its oldest, so no party can push out another that has less than itself.
// It is not safe for concurrent use.
type Ring[T any] struct {
	free    int64
	added   uint64
	shares  map[string]*share[T]
	largest shareHeap[T]
}

// An Item is a value in a Ring.
type Item[T any] struct {
	Value T

	size   int64
	serial uint64
	share  *share[T] // nil once it has left the ring
	place  *list.Element
}

type share[T any] struct {
	party string
	size  int64
	items list.List // of *Item[T], oldest first
	index int       // in the heap
}

func (s *share[T]) oldest() *Item[T] { return s.items.Front().Value.(*Item[T]) }

// NewRing returns a ring for values whose sizes add up to size.
func NewRing[T any](size int64) *Ring[T] {
	return &Ring[T]{free: size, shares: map[string]*share[T]{}}
}

// Add puts a value in, and returns those that had to go. It may be among them.
func (r *Ring[T]) Add(party string, value T, size int64) (item *Item[T], dropped []T) {
	s, known := r.shares[party]
	if !known {
		s = &share[T]{party: party}
	}
	r.added++
	item = &Item[T]{Value: value, serial: r.added, share: s}
	item.place = s.items.PushBack(item)
	if !known {
		r.shares[party] = s
		heap.Push(&r.largest, s)
	}
	return item, r.Grow(item, size)
}

// Grow adds to the size of an item that is in the ring, and returns the values that had to go.
func (r *Ring[T]) Grow(item *Item[T], by int64) (dropped []T) {
	item.size, item.share.size, r.free = item.size+by, item.share.size+by, r.free-by
	heap.Fix(&r.largest, item.share.index)
	for r.free < 0 {
		oldest := r.largest[0].oldest()
		r.Remove(oldest)
		dropped = append(dropped, oldest.Value)
	}
	return dropped
}

// Remove takes an item out, unless it is nil or has gone already.
func (r *Ring[T]) Remove(item *Item[T]) {
	if item == nil || item.share == nil {
		return
	}
	s := item.share
	item.share, s.size, r.free = nil, s.size-item.size, r.free+item.size
	if s.items.Len() == 1 {
		heap.Remove(&r.largest, s.index)
		delete(r.shares, s.party)
		return
	}
	s.items.Remove(item.place)
	heap.Fix(&r.largest, s.index)
}

// Parties yields those that have a value, in no order.
func (r *Ring[T]) Parties() iter.Seq[string] { return maps.Keys(r.shares) }

// Of yields a party's values, oldest first.
func (r *Ring[T]) Of(party string) iter.Seq[T] {
	return func(yield func(T) bool) {
		if s := r.shares[party]; s != nil {
			for place := s.items.Front(); place != nil && yield(place.Value.(*Item[T]).Value); {
				place = place.Next()
			}
		}
	}
}

// A shareHeap has the largest share first, and among equals that with the oldest item.
type shareHeap[T any] []*share[T]

func (h shareHeap[T]) Len() int { return len(h) }

func (h shareHeap[T]) Less(i, j int) bool {
	return cmp.Or(cmp.Compare(h[j].size, h[i].size), cmp.Compare(h[i].oldest().serial, h[j].oldest().serial)) < 0
}

func (h shareHeap[T]) Swap(i, j int) {
	h[i], h[j] = h[j], h[i]
	h[i].index, h[j].index = i, j
}

func (h *shareHeap[T]) Push(s any) {
	s.(*share[T]).index = len(*h)
	*h = append(*h, s.(*share[T]))
}

func (h *shareHeap[T]) Pop() any {
	last := len(*h) - 1
	s := (*h)[last]
	(*h)[last], *h = nil, (*h)[:last]
	return s
}
