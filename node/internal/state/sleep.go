package state

import (
	"slices"
	"sync"
	"time"
)

// sleeps has those of each sandbox that its meter may still need. They are kept in memory, so that none
// costs a flush, and become part of a span when that ends.
type sleeps struct {
	mu sync.Mutex
	of map[Subject][]interval
}

// An interval has no end while it lasts.
type interval struct{ start, end time.Time }

// MeterSleep notes that a sandbox fell asleep some time ago. MeterWake must follow.
func (db *DB) MeterSleep(subject Subject, ago time.Duration) {
	s := &db.sleeps
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.of == nil {
		s.of = map[Subject][]interval{}
	}
	s.of[subject] = append(s.of[subject], interval{start: db.Now().UTC().Add(-ago)})
}

// MeterWake notes that its sleep has just ended.
func (db *DB) MeterWake(subject Subject) {
	s := &db.sleeps
	s.mu.Lock()
	defer s.mu.Unlock()
	all := s.of[subject]
	all[len(all)-1].end = db.Now().UTC()
}

// closed returns an open span with an end, and with the time that its sandbox has slept through.
func (s *sleeps) closed(span Span, end time.Time) Span {
	s.mu.Lock()
	defer s.mu.Unlock()
	span.End = end
	for _, i := range s.of[span.Subject] {
		until := end
		if !i.end.IsZero() && i.end.Before(end) {
			until = i.end
		}
		if span.CPUs > 0 {
			span.Asleep += max(min(until.Sub(i.start), until.Sub(span.Start)), 0)
		}
	}
	return span
}

// forget drops the sleeps that ended by a time, up to which all that runs has been counted.
func (s *sleeps) forget(counted time.Time) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for subject, all := range s.of {
		if s.of[subject] = slices.DeleteFunc(all, func(i interval) bool { return !i.end.IsZero() && !i.end.After(counted) }); len(s.of[subject]) == 0 {
			delete(s.of, subject)
		}
	}
}

// AsleepFor is the time asleep in some length of the span. It takes the sleeps as evenly spread.
func (s Span) AsleepFor(length time.Duration) time.Duration {
	if whole := s.End.Sub(s.Start); length < whole {
		return time.Duration(float64(s.Asleep) * float64(length) / float64(whole))
	}
	return s.Asleep
}
