package sandbox

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/sandbox/pressure"
)

const (
	// closeWatch is how often the guests are measured while room is near its end, and
	// calmWatch how often at other times. The host itself is measured at least each tick.
	closeWatch, calmWatch = 100 * time.Millisecond, time.Second
	// fastestTick is the most of a host's disk or memory that guests are taken to fill in one.
	fastestTick = 2 << 30
	// idleAfter is how long a guest must have had no call, and under a tenth of a CPU, to be idle.
	idleAfter = 30 * time.Second
)

// A guard keeps running guests from using up the host's disk and memory. It measures them,
// has package pressure judge, and has each verdict enforced. It also finds those that are to sleep.
type guard struct {
	steps lifecycle
	// seen has the last look at each running sandbox.
	seen map[*sandbox]sighting
	// ending has the last look at each build's VM that is being killed.
	ending map[*microvm.VM]pressure.Guest
}

type sighting struct {
	pressure.Guest
	at, busy time.Time
	drowse   drowse
}

func (g *guard) run() {
	var last time.Time
	for wait, near := tick, false; retry.Sleep(g.steps.tasks.life, wait) == nil; {
		if wait = tick; near || time.Since(last) >= calmWatch || isNear(g.steps.room.gate.Rooms()) {
			last = time.Now()
			if near = g.watch(); near {
				wait = max(closeWatch, time.Since(last)) // thousands of guests take a while to measure
			}
		}
	}
}

func isNear(memory admission.MemoryRoom, disk admission.DiskRoom) bool {
	return memory.Thrashing || memory.Free < 4*memory.Reserve+fastestTick || disk.Headroom < 4*disk.Reserve+fastestTick
}

// watch judges all guests once, and reports whether any is restrained or near a limit.
func (g *guard) watch() (near bool) {
	room, now := g.steps.room, time.Now()
	sandboxes, guests, disks := g.measure(now)
	buildVMs, builds := g.measureBuilds()
	room.sleepers.Age()
	// The host comes second, so that a guest which has just gone is not counted in it alone.
	memory, disk := room.gate.Rooms()
	quotas := room.tenants.CountDisks(disks)
	forDisk := room.disk.Judge(now, disk, quotas, guests, func(id string) bool { return g.steps.table.get(id) != nil })
	forMemory := room.memory.Judge(now, memory, slices.Concat(guests, builds))
	for i, vm := range buildVMs {
		g.enforceOnBuild(vm, builds[i], forMemory[len(guests)+i])
	}
	near = len(guests)+len(builds) > 0 && isNear(memory, disk)
	for i, sb := range sandboxes {
		verdict := forDisk[i].And(forMemory[i])
		near = near || verdict.Action != ""
		g.enforce(sb, guests[i], verdict)
		if d := g.seen[sb].drowse; verdict.Sleep || d.due || d.asked && d.willing && (memory.Low() || room.sleepers.Short(guests[i].Tenant)) {
			g.steps.lull(sb)
		}
	}
	for _, quota := range quotas {
		near = near || quota.Limit-quota.Used < fastestTick
	}
	return near
}

// measure looks at each sandbox that is awake. It also adds up the disks of each tenant, and the room that
// pauses would take.
func (g *guard) measure(now time.Time) (sandboxes []*sandbox, guests []pressure.Guest, disks map[string]int64) {
	seen, disks := make(map[*sandbox]sighting, len(g.seen)), map[string]int64{}
	var owed, scratch int64
	owe := func(usage microvm.Usage) { owed, scratch = owed+usage.Capture, max(scratch, usage.Scratch) }
	for _, sb := range g.steps.table.all() {
		s, known := g.seen[sb]
		sb.mu.Lock()
		record, vm, was, called, lastUse := sb.record, sb.vm, sb.restraint.verdict, sb.calls > 0, sb.lastUse
		asleep, name := sb.rest.loan != nil, sb.vmName()
		sb.mu.Unlock()
		switch {
		case asleep:
			usage := vm.Usage()
			owe(usage)
			disks[record.Tenant] += usage.Disk
			continue
		case vm != nil:
			usage := vm.Usage()
			if s.VM != name || called || usage.CPU-s.CPU > max(now.Sub(s.at)/10, 20*time.Millisecond) {
				s.busy = now
			}
			idle := now.Sub(s.busy) >= idleAfter && g.steps.now().Sub(lastUse) >= idleAfter
			s.drowse = g.steps.observe(now, sb, record, vm, usage.CPU)
			s.Guest, s.at = pressure.Guest{ID: sb.id, Tenant: record.Tenant, VM: name, Usage: usage, Idle: idle, Drowsy: s.drowse.willing}, now
		case known && was.Action == api.PressurePaused:
			// Its record says paused a moment before its memory is free.
		default:
			if record.Disks != "" {
				disks[record.Tenant] += g.steps.launcher.Disks.Size(record.Disks)
			}
			continue
		}
		s.Was = was
		seen[sb], sandboxes, guests = s, append(sandboxes, sb), append(guests, s.Guest)
		disks[record.Tenant] += s.Disk
		owe(s.Usage)
	}
	g.seen = seen
	g.steps.room.gate.Disk.Owe(owed + scratch)
	return sandboxes, guests, disks
}

// vmName changes with the sandbox's VMM, whose usage starts anew. It needs sb.mu.
func (sb *sandbox) vmName() string { return sb.record.Disks + "/" + strconv.Itoa(sb.rest.wakings) }

// enforce starts what a verdict asks for. A halt waits for no other operation, since a guest
// can make those last.
func (g *guard) enforce(sb *sandbox, guest pressure.Guest, verdict pressure.Verdict) {
	var vm *microvm.VM
	var needed bool
	sb.locked(func() {
		// It may have been let go on, paused, put to sleep or rolled back since it was measured.
		if r := &sb.restraint; sb.vm != nil && sb.rest.loan == nil && sb.vmName() == guest.VM && r.verdict == guest.Was {
			vm, r.verdict = sb.vm, verdict
			needed = verdict.Action != "" || verdict.Rate > 0 || sb.record.Pressure != nil || r.slowed || r.wantsTrim(guest.Usage) || r.wantsReclaim(guest.Usage) || vm.Halted() && sb.halted != vm
		}
	})
	if vm != nil && verdict.Halt && !vm.Halted() {
		sb.start(&sb.chores.halt, func() error { return vm.Halt(sb.life) })
	}
	if needed {
		sb.start(&sb.chores.restrain, func() error { return g.steps.exclusively(sb.life, sb, g.steps.restrain) })
	}
}

// measureBuilds looks at the builds' VMs, whose memory counts against their tenants too. Builds
// watch the disk themselves.
func (g *guard) measureBuilds() (vms []*microvm.VM, guests []pressure.Guest) {
	maps.DeleteFunc(g.ending, func(vm *microvm.VM, _ pressure.Guest) bool { return vm.Slot.Process.Err() != nil })
	for vm, tenant := range g.steps.launcher.Host.Builds() {
		guest, ending := g.ending[vm]
		if !ending {
			guest = pressure.Guest{Tenant: tenant, VM: vm.Slot.Dir, Usage: vm.Usage()}
		}
		vms, guests = append(vms, vm), append(guests, guest)
	}
	return vms, guests
}

// enforceOnBuild ends a build in the place of a pause, since it can be repeated.
func (g *guard) enforceOnBuild(vm *microvm.VM, guest pressure.Guest, verdict pressure.Verdict) {
	if _, ending := g.ending[vm]; verdict.Action == api.PressurePaused && !ending {
		guest.Was = verdict
		g.ending[vm] = guest
		g.steps.tasks.Go(func() {
			vm.Slot.Process.KillBecause("the host is short of memory, and the build's tenant is above its share; build again later, or with less memory")
		})
	}
}

// haltSlowed stops the guests that would fill the disk while there is no node. The next node
// lets them go on.
func (g *guard) haltSlowed() {
	ctx, cancel := context.WithTimeout(context.Background(), 5*time.Second)
	defer cancel()
	for _, sb := range slices.DeleteFunc(g.steps.table.all(), func(sb *sandbox) bool { return sb.verdict().Action != api.PressureSlowed }) {
		if _, vm := sb.current(); vm != nil {
			if err := vm.Halt(ctx); err != nil {
				g.steps.log.Warn("cannot halt a guest that is filling the disk", "sandbox", sb.id, "error", err)
			}
		}
	}
}
