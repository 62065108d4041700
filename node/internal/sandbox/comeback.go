package sandbox

import (
	"cmp"
	"context"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A sandbox that was paused for memory rests for firstRest. That doubles, up to longestRest,
// each time that it is soon paused again.
const firstRest, longestRest = 5 * time.Second, 10 * time.Minute

// movesAtOnce lets the other nodes say how full they have become before more are offered.
const movesAtOnce = 16

// A comeback is what a sandbox that was paused for memory waits for.
type comeback struct {
	needs int64 // zero if another node paused it
	rest  time.Duration
	at    time.Time
	chore chore
}

func (c *comeback) paused(needs int64) {
	if c.rest = min(2*c.rest, longestRest); time.Since(c.at) > longestRest {
		c.rest = firstRest
	}
	c.needs, c.at = needs, time.Now().Add(c.rest)
}

func pausedForMemory(record *state.Sandbox) bool {
	return record.PausedWithHost() && record.Pressure != nil
}

// BringBack resumes the sandboxes that were paused for memory as room returns, the longest
// paused first, until ctx ends. move, if not nil, is offered those that do not fit here.
func (m *Maintenance) BringBack(ctx context.Context, move Mover) {
	for retry.Sleep(ctx, firstRest) == nil {
		waiting := slices.DeleteFunc(m.steps.table.all(), func(sb *sandbox) bool { return !pausedForMemory(sb.get()) })
		if len(waiting) == 0 || m.Held() != nil {
			continue
		}
		slices.SortFunc(waiting, func(a, b *sandbox) int { return a.get().StoppedAt().Compare(b.get().StoppedAt()) })
		memory, _ := m.steps.room.gate.Rooms()
		for i, sb := range waiting {
			var c comeback
			if sb.locked(func() { c = sb.comeback }); time.Now().Before(c.at) {
				continue
			}
			after, record := memory, sb.get()
			if after.Free -= min(cmp.Or(c.needs, record.MemoryBytes), record.MemoryBytes); !after.Low() {
				memory = after
				sb.start(&sb.comeback.chore, func() error { return m.resumeHere(sb, move) })
			} else if i < movesAtOnce {
				sb.start(&sb.comeback.chore, func() error { return m.resumeElsewhere(sb, move) })
			}
		}
	}
}

func (m *Maintenance) resumeHere(sb *sandbox, move Mover) error {
	err := m.steps.exclusively(sb.life, sb, func(ctx context.Context, sb *sandbox) error {
		if !pausedForMemory(sb.get()) {
			return nil
		}
		return m.steps.resume(ctx, sb, api.ResumeRequest{}, "the host has room again")
	})
	if admission.LacksRoom(err) {
		return m.resumeElsewhere(sb, move)
	}
	return err
}

// resumeElsewhere leaves a sandbox paused if no node will have it.
func (m *Maintenance) resumeElsewhere(sb *sandbox, move Mover) error {
	record := sb.get()
	if move == nil || !pausedForMemory(record) || record.Pause.Durability() != api.DurabilityStored {
		return nil
	}
	if _, err := move(sb.life, m.directory.view(record)); err != nil {
		m.steps.log.Debug("no other node takes a sandbox that was paused for memory", "sandbox", sb.id, "error", err)
		return nil
	}
	return m.steps.recheck(m.steps.tasks.life, sb)
}
