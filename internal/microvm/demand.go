package microvm

import "time"

// demandWindow is how long a start counts towards what is kept ready.
const demandWindow = time.Minute

// Demand counts recent starts. The zero value has none. It is not safe for concurrent use.
type Demand struct {
	starts []time.Time // oldest first
}

// Note counts a start, and forgets all but so many.
func (d *Demand) Note(most int) {
	d.starts = append(d.starts, time.Now())
	d.starts = d.starts[max(len(d.starts)-most, 0):]
}

// Within is the number of starts in the last minute, or the nearest bound.
func (d *Demand) Within(least, most int) int {
	for len(d.starts) > 0 && time.Since(d.starts[0]) > demandWindow {
		d.starts = d.starts[1:]
	}
	return min(max(len(d.starts), least), most)
}
