package vmm

import (
	"context"
	"fmt"
	"os"
	"strconv"
	"strings"
	"time"
)

// HangPatience is how long a VMM may be silent for no visible reason.
const HangPatience = time.Minute

const (
	// looks is how often a silent VMM is examined within the patience. Looks are counted, not
	// time, so a node that was itself frozen holds nothing against it.
	looks = 12
	// savePatience multiplies the patience with a VMM that sleeps in a Save, where it may be
	// waiting for the node to write what it has sent.
	savePatience = 10
)

// A Thread is one of a VMM's, as its kernel sees it.
type Thread struct {
	ID int
	// State is a letter of proc(5), such as R for runnable, S for asleep, D for a wait for the
	// disk or for memory, and T for stopped.
	State byte
	// User is the CPU time of its own code and its guest's, and System that of the kernel.
	User, System time.Duration
}

// clockTick is the unit of the times in /proc.
const clockTick = 10 * time.Millisecond

func (h *pidHandle) Threads() (threads []Thread) {
	dir := fmt.Sprintf("/proc/%d/task/", h.pid)
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		content, err := os.ReadFile(dir + entry.Name() + "/stat")
		text := string(content)
		fields := strings.Fields(text[strings.LastIndexByte(text, ')')+1:])
		if err != nil || len(fields) < 13 {
			return nil
		}
		ticks := func(field string) time.Duration {
			n, _ := strconv.ParseInt(field, 10, 64)
			return time.Duration(n) * clockTick
		}
		id, _ := strconv.Atoi(entry.Name())
		threads = append(threads, Thread{ID: id, State: fields[0][0], User: ticks(fields[11]), System: ticks(fields[12])})
	}
	return threads
}

// An activity is what a VMM did between two looks.
type activity int

const (
	waiting activity = iota // for the host's disk, memory or CPUs, for all that is known
	stopped                 // by a signal
	idle
	busy
)

func activityOf(before, after []Thread, interval time.Duration) activity {
	earlier := map[int]Thread{}
	for _, t := range before {
		earlier[t.ID] = t
	}
	found := idle
	for _, t := range after {
		was := earlier[t.ID]
		switch {
		// The kernel's time is left out, since that is where a thread reclaims memory.
		case t.State == 'D', t.State == 'R' && t.User-was.User < interval/10:
			return waiting
		case t.State == 'T' || t.State == 't':
			found = stopped
		case found == idle && t.User+t.System > was.User+was.System:
			found = busy
		}
	}
	if len(after) == 0 {
		return waiting
	}
	return found
}

// MaySave has Hangs allow for a Save, until over is called. Unlike Saving, it may run beside any
// other use of the slot.
func (s *Slot) MaySave() (over func()) {
	s.saves.Add(1)
	return func() { s.saves.Add(-1) }
}

// Hangs makes a call to the slot's VMM, and waits until that returns or the VMM is seen to be
// hung: silent for so long, with nothing of the host's to wait for. call must end with its context.
func (s *Slot) Hangs(ctx context.Context, patience time.Duration, call func(context.Context)) bool {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	go func() {
		defer cancel()
		call(ctx)
	}()
	var before []Thread
	for strikes := 0; strikes < looks*savePatience; {
		select {
		case <-ctx.Done():
			return false
		case <-time.After(patience / looks):
		}
		after := s.Process.Handle().Threads()
		switch did, saving := activityOf(before, after, patience/looks), s.saves.Load() > 0; {
		case did == waiting, did == busy && saving, s.Cgroup != "" && s.Cgroup.Frozen(), s.Fetching():
			strikes = 0
		case did == idle && saving:
			strikes++
		default:
			strikes += savePatience
		}
		before = after
	}
	return ctx.Err() == nil
}
