// Package pressure decides which guests to slow, hold, put to sleep and pause when a host is short of disk
// or memory. It only judges, from measurements that it is given; package sandbox acts.
package pressure

import (
	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
)

// A Guest is one running sandbox, at one instant.
type Guest struct {
	ID, Tenant string
	// VM tells the sandbox's VMs apart. Usage starts anew with each.
	VM string
	microvm.Usage
	// Idle means that it has had no call, and hardly run, for a while.
	Idle bool
	// Drowsy means that it could sleep now.
	Drowsy bool
	// Was is the verdict in force.
	Was Verdict
}

// A Verdict says what to do to a guest. The zero value leaves it alone.
type Verdict struct {
	Action api.PressureAction
	Cause  api.PressureCause
	// Rate is the most bytes a second for each of its disks, or zero for its own limit.
	Rate int64
	// Halt stops its CPUs. An idle guest that is to be paused may first sync its disk.
	Halt bool
	// Grace means that a held guest may be let go on, to delete files; and of a slowed one,
	// that it has been.
	Grace bool
	// Trim asks for the blocks of the files that it has deleted, and Reclaim for its page cache.
	Trim, Reclaim bool
	// Sleep has it give its memory back, which its tenant does not notice.
	Sleep bool
}

var severity = map[api.PressureAction]int{api.PressureSlowed: 1, api.PressureHeld: 2, api.PressurePaused: 3}

// And returns the verdict that satisfies both.
func (v Verdict) And(other Verdict) Verdict {
	if severity[other.Action] > severity[v.Action] {
		v, other = other, v
	}
	if other.Halt {
		v.Halt, v.Grace = true, v.Grace && other.Grace
	} else if !v.Halt {
		v.Grace = v.Grace || other.Grace
	}
	if v.Rate == 0 || other.Rate > 0 && other.Rate < v.Rate {
		v.Rate = other.Rate
	}
	v.Trim, v.Reclaim = v.Trim || other.Trim, v.Reclaim || other.Reclaim
	v.Sleep = (v.Sleep || other.Sleep) && v.Action == ""
	return v
}

func held(cause api.PressureCause) Verdict {
	return Verdict{Action: api.PressureHeld, Cause: cause, Halt: true}
}

// LetGo returns the verdict of a held guest that is to go on and delete files.
func (v Verdict) LetGo() Verdict {
	return Verdict{Action: api.PressureSlowed, Cause: v.Cause, Rate: leastRate, Grace: true, Trim: true}
}
