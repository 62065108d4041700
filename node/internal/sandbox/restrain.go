package sandbox

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/node/internal/sandbox/access"
	"github.com/kilnvm/kiln/node/internal/sandbox/pressure"
	"github.com/kilnvm/kiln/node/internal/state"
)

const (
	trimEvery, reclaimEvery = 5 * time.Second, time.Minute
	// worthReclaiming is more than the caches that a guest shares with its template.
	worthReclaiming = 64 << 20
)

// A restraint is what the guard wants of a running sandbox, and how far that has come.
type restraint struct {
	verdict pressure.Verdict
	// slowed means that the VMM may have a lower limit than the sandbox's own.
	slowed             bool
	trimmed, reclaimed time.Time
	written            int64 // as of the last trim
}

func (r *restraint) wantsTrim(usage microvm.Usage) bool {
	return r.verdict.Trim && !r.verdict.Halt && usage.Written != r.written && time.Since(r.trimmed) >= trimEvery
}

func (r *restraint) wantsReclaim(usage microvm.Usage) bool {
	return r.verdict.Reclaim && !r.verdict.Halt && usage.Private > worthReclaiming && time.Since(r.reclaimed) >= reclaimEvery
}

// restraintIn is that of a sandbox which a node finds running. A hold lasts through a restart.
func restraintIn(record *state.Sandbox) (r restraint) {
	if p := record.Pressure; p != nil && p.Action == api.PressureHeld {
		r.verdict = pressure.Verdict{Action: p.Action, Cause: p.Cause, Halt: true}
	}
	return r
}

func (sb *sandbox) verdict() pressure.Verdict {
	sb.mu.Lock()
	defer sb.mu.Unlock()
	return sb.restraint.verdict
}

// restrain brings a sandbox's VM and record in line with the guard's verdict, all but the
// halt. The caller holds sb.operating.
func (l lifecycle) restrain(ctx context.Context, sb *sandbox) error {
	record, vm := sb.current()
	v := sb.verdict()
	if vm == nil {
		return nil
	}
	if v.Action == api.PressurePaused {
		return l.pauseForMemory(ctx, sb, vm)
	}
	if !v.Halt {
		limit := access.DiskLimit(l.launcher.Access.LimitsOf(record))
		limit.BytesPerSecond = min(limit.BytesPerSecond, cmp.Or(v.Rate, limit.BytesPerSecond))
		if err := vm.LimitDisks(ctx, limit); err != nil {
			return err
		}
		var fenced bool
		sb.locked(func() {
			if r := &sb.restraint; v.Rate > 0 && !r.slowed {
				r.trimmed = time.Now() // one that is slowed for a moment is not worth freezing
			}
			sb.restraint.slowed, fenced = v.Rate > 0, sb.halted == vm
		})
		if vm.Halted() && !fenced {
			l.thaw(sb, vm)
		}
	}
	return errors.Join(l.notePressure(sb, v), l.takeBack(ctx, sb, vm))
}

// takeBack asks a guest for the disk and the memory that it can do without.
func (l lifecycle) takeBack(ctx context.Context, sb *sandbox, vm *microvm.VM) (err error) {
	var trim, reclaim bool
	usage, r := vm.Usage(), &sb.restraint
	if sb.locked(func() { trim, reclaim = r.wantsTrim(usage), r.wantsReclaim(usage) }); vm.Halted() {
		return nil
	}
	if reclaim {
		err = vm.Reclaim(ctx)
		sb.locked(func() { r.reclaimed = time.Now() })
	}
	if trim {
		err = errors.Join(err, vm.Trim(ctx))
		l.thaw(sb, vm)
		written := vm.Usage().Written
		sb.locked(func() { r.trimmed, r.written = time.Now(), written })
	}
	if errors.Is(err, microvm.ErrHalted) {
		return nil
	}
	return err
}

var pressureEvents = map[api.PressureAction]string{"": api.EventReleased, api.PressureSlowed: api.EventSlowed, api.PressureHeld: api.EventHeld}

var shortages = map[api.PressureCause]string{
	api.PressureDisk:      "the host is short of disk",
	api.PressureDiskQuota: "its tenant's quota of disk is nearly or wholly used",
	api.PressureMemory:    "the host is short of memory",
}

// notePressure records a verdict, if it is news.
func (l lifecycle) notePressure(sb *sandbox, v pressure.Verdict) error {
	next := sb.get().Clone()
	if was := cmp.Or(next.Pressure, &api.Pressure{}); was.Action == v.Action && was.Cause == v.Cause {
		return nil
	}
	if next.Pressure = nil; v.Action != "" {
		next.Pressure = &api.Pressure{Action: v.Action, Cause: v.Cause, Since: l.now().UTC()}
	}
	return l.save(sb, next, event(pressureEvents[v.Action], shortages[v.Cause])...)
}

// pauseForMemory kills a guest only if it cannot be saved, and holding it is not enough.
func (l lifecycle) pauseForMemory(ctx context.Context, sb *sandbox, vm *microvm.VM) error {
	usage := vm.Usage()
	err := l.pause(ctx, sb, pause{reason: shortages[api.PressureMemory], withHost: true, forMemory: true})
	if err == nil {
		sb.locked(func() { sb.comeback.paused(max(usage.Private, usage.Capture)) })
		return nil
	}
	if memory, _ := l.room.gate.Rooms(); ctx.Err() == nil && memory.Free < memory.Reserve/4 {
		vm.Slot.Process.KillBecause("the host ran out of memory, and its disk could not take the " + size.Format(usage.Private) + " that this VM held: " + err.Error())
		return err
	}
	sb.locked(func() { sb.restraint.verdict.Halt = true })
	return errors.Join(err, l.notePressure(sb, pressure.Verdict{Action: api.PressureHeld, Cause: api.PressureMemory}))
}

// letGo has a guest that is held for its disk go on slowly, so that it can delete files.
func (l lifecycle) letGo(ctx context.Context, sb *sandbox) error {
	var v pressure.Verdict
	sb.locked(func() {
		if v = sb.restraint.verdict; v.Halt && v.Grace {
			sb.restraint.verdict = v.LetGo()
		}
	})
	switch {
	case !v.Halt:
		return nil
	case !v.Grace:
		return sb.held()
	}
	return l.restrain(ctx, sb)
}

// awaitRelease waits out a hold for memory, which ends as soon as some guests are paused. One for
// disk may need the caller's help, and is reported at once.
func (sb *sandbox) awaitRelease(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, 30*time.Second)
	defer cancel()
	for v := sb.verdict(); v.Halt && v.Cause == api.PressureMemory && retry.Sleep(ctx, closeWatch) == nil; {
		v = sb.verdict()
	}
	return sb.held()
}

// held explains why a guest stands still for lack of room. It is nil if it does not.
func (sb *sandbox) held() error {
	v, remedy := sb.verdict(), "it can still be paused or deleted"
	if !v.Halt {
		return nil
	}
	if v.Grace {
		remedy += ", and `kiln resume " + sb.id + "` lets it go on slowly, so that you can delete files"
	}
	return api.Errorf(api.CodeSandboxHeld, "the sandbox is held, with nothing lost, since %s, and goes on when there is room; %s", shortages[v.Cause], remedy)
}
