package admission

import (
	"github.com/kilnvm/kiln/api"
)

// Needs is what some wakes of sleeping sandboxes take: the CPUs and the bytes of memory that they are
// promised, and the bytes that they are likely to use. It may stand for a part of one.
type Needs struct{ CPUs, Promised, Used float64 }

// Plus adds a multiple of other.
func (n Needs) Plus(other Needs, times float64) Needs {
	return Needs{n.CPUs + times*other.CPUs, n.Promised + times*other.Promised, n.Used + times*other.Used}
}

// AtMost returns the lesser of two in each respect.
func (n Needs) AtMost(other Needs) Needs {
	return Needs{min(n.CPUs, other.CPUs), min(n.Promised, other.Promised), min(n.Used, other.Used)}
}

// KeepForWakes sets the headroom that only AdmitWake may give out.
func (g *Gate) KeepForWakes(n Needs) { g.forWakes.Store(&n) }

// beyondWakes is the memory as anything but a wake sees it.
func (g *Gate) beyondWakes(host Host) MemoryRoom {
	room := g.memory(host)
	room.Free = max(room.Free-int64(g.forWakes.Load().Used), 0)
	return room
}

// AdmitWake promises a sleeper its CPUs and memory again. One that is overdue gets them past the bounds on
// promises, but not on a host whose memory is exhausted.
func (g *Gate) AdmitWake(vm api.Size, overdue bool) error {
	host := g.recent()
	if memory := g.memory(host); memory.Exhausted() {
		return memory.pressure()
	}
	g.mu.Lock()
	defer g.mu.Unlock()
	if err := fits(g.capacity(host, Needs{}), vm, 1); err != nil && !overdue {
		return err
	}
	g.add(vm, 1)
	return nil
}
