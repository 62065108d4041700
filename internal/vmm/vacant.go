package vmm

import (
	"slices"
	"sync"
	"time"
)

const (
	// vacantFor is how long a slot waits for its next VM, before it is removed.
	vacantFor = 10 * time.Second
	// maxCharged is the most of the last VM's cache that may count against the next.
	maxCharged = 32 << 20
)

// vacate returns a slot that has s's namespace, an empty folder and, unless the last VM has marked
// it, s's cgroup. It is nil if any of that fails.
func (s *Slot) vacate() *Slot {
	err := s.clear()
	vacant := s.slots.slot(s.Index)
	if vacant.limits = s.limits; err == nil && s.Cgroup != "" && (s.Cgroup.Charged() > maxCharged || s.Cgroup.OutOfMemory() || s.Cgroup.Frozen()) {
		vacant.limits, err = nil, s.Cgroup.Remove()
	}
	if err != nil {
		return nil
	}
	if vacant.Net = s.Net.Vacate(); vacant.Net == nil {
		return nil
	}
	return vacant
}

// vacancies are the slots that wait for their next VM. The zero value has none.
type vacancies struct {
	removing sync.WaitGroup

	mu     sync.Mutex
	queue  []*vacancy
	closed bool
}

type vacancy struct {
	*Slot
	until  time.Time
	expiry *time.Timer
}

func (vs *vacancies) add(slot *Slot) { vs.put(&vacancy{Slot: slot, until: time.Now().Add(vacantFor)}) }

func (vs *vacancies) put(v *vacancy) {
	vs.mu.Lock()
	closed := vs.closed
	if !closed {
		vs.queue = append(vs.queue, v)
		v.expiry = time.AfterFunc(time.Until(v.until), func() { vs.expire(v) })
	}
	vs.mu.Unlock()
	if closed {
		_ = v.remove() // on failure it stays taken, until the next node sweeps it
	}
}

func (vs *vacancies) expire(v *vacancy) {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	if i := slices.Index(vs.queue, v); i >= 0 {
		v.expiry.Stop()
		vs.queue = slices.Delete(vs.queue, i, i+1)
		vs.removing.Go(func() { _ = v.remove() })
	}
}

func (vs *vacancies) next() (v *vacancy) {
	vs.mu.Lock()
	defer vs.mu.Unlock()
	if len(vs.queue) > 0 {
		v, vs.queue = vs.queue[0], vs.queue[1:]
		v.expiry.Stop()
	}
	return v
}

// take returns a slot whose namespace is open again, or nil. One in which something of the last
// guest's lingers goes to the back of the queue.
func (vs *vacancies) take() *Slot {
	const tries = 3
	for range tries {
		v := vs.next()
		if v == nil {
			break
		}
		if v.Net.Reopen() == nil {
			return v.Slot
		}
		defer vs.put(v)
	}
	return nil
}

// close removes all, and from now on each that is added.
func (vs *vacancies) close() {
	vs.mu.Lock()
	all := slices.Clone(vs.queue)
	vs.closed = true
	vs.mu.Unlock()
	for _, v := range all {
		vs.expire(v)
	}
	vs.removing.Wait()
}
