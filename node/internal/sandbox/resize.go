package sandbox

import (
	"cmp"
	"context"
	"errors"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/size"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/sandbox/launch"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/templates"
)

// A resizing is how a sandbox is to get a new size.
type resizing int

const (
	live      resizing = iota // its guest runs
	atRestore                 // it starts from memory that was saved at the size in its record
	atBoot
)

// resized returns a copy of record with the size that was asked for, or says why it cannot have that.
func (l lifecycle) resized(record *state.Sandbox, asked api.Size, how resizing) (*state.Sandbox, error) {
	next := record.Clone()
	if asked == (api.Size{}) {
		return next, nil
	}
	var err error
	if next.Size, err = templates.SizeOver(asked, record.Size); err != nil || next.Size == record.Size {
		return next, err
	}
	if next.DiskBytes < record.DiskBytes {
		return nil, api.Errorf(api.CodeInvalidRequest, "a disk cannot shrink, and this one has %s", size.Format(record.DiskBytes))
	}
	if err := l.launcher.Access.HoldNewFormats(); err != nil {
		return nil, api.Errorf(api.CodeInvalidRequest, "a new size: %v", err)
	}
	if how == atBoot {
		return next, nil
	}
	switch h := record.Hardware; {
	case h.Fixed():
		return nil, needsBoot("its template was built by an earlier release, and so it has one size")
	case next.CPUs > h.MaxCPUs:
		return nil, needsBoot("it can have up to %d CPUs", h.MaxCPUs)
	case !h.Holds(next.CPUs, next.MemoryBytes):
		return nil, needsBoot("it can have %s to %s of memory", size.Format(h.BootMemory), size.Format(h.MaxMemory))
	case h.OldDisk && next.DiskBytes > record.DiskBytes:
		return nil, needsBoot("its disk was made by an earlier release, and cannot grow while it is mounted")
	case how == atRestore && next.MemoryBytes < record.MemoryBytes:
		return nil, api.Errorf(api.CodeInvalidRequest, "the sandbox was saved with %s of memory, and can give some back only once it runs; start it so, and then use `kiln update`", size.Format(record.MemoryBytes))
	}
	return next, nil
}

// resumed is resized for a sandbox that is paused or has failed.
func (l lifecycle) resumed(record *state.Sandbox, request api.ResumeRequest) (*state.Sandbox, error) {
	return l.resized(record, request.Size, startedBy(request.Boot || record.Pause == nil || record.Pause.DiskOnly))
}

func startedBy(boot bool) resizing {
	if boot {
		return atBoot
	}
	return atRestore
}

func needsBoot(format string, args ...any) error {
	return api.Errorf(api.CodeNeedsBoot, "the sandbox cannot take that size and keep its processes: "+format+`; a boot keeps its files, and takes any size (--boot, or "boot": true)`, args...)
}

// takeSizeOf makes record that of a sandbox which goes back to a snapshot. It keeps its size as far as
// the snapshot can take that.
func takeSizeOf(record *state.Sandbox, from launch.Source) {
	want := record.AtLeast(from.Size)
	want.CPUs, record.Hardware = record.CPUs, from.Hardware
	if h := from.Hardware; from.Memory != nil && (!h.Holds(want.CPUs, want.MemoryBytes) || h.OldDisk && want.DiskBytes > from.Size.DiskBytes) {
		want = from.Size
	}
	record.Size = want
}

// update gives a sandbox a new size: now if it runs, and else for its next start.
func (l lifecycle) update(ctx context.Context, sb *sandbox, asked api.Size, boot bool) error {
	switch record := sb.get(); {
	case record.State == api.StateRunning && boot:
		return l.reboot(ctx, sb, asked)
	case record.State == api.StateRunning:
		return l.resize(ctx, sb, asked)
	case boot || record.Pause == nil:
		return api.Errorf(api.CodeInvalidRequest, "the sandbox is %s; give the size to `kiln resume --boot %s`", record.State, record.ID)
	default:
		next, err := l.resumed(record, api.ResumeRequest{Size: asked})
		if err != nil {
			return err
		}
		return l.commit(sb, change{record: next, events: event(api.EventResized, "")})
	}
}

// resize gives a running sandbox another size, or else leaves it with the one that it had. Its record
// first gets the larger of the two, so it is never promised less than it holds.
func (l lifecycle) resize(ctx context.Context, sb *sandbox, asked api.Size) error {
	record, vm := sb.current()
	want, err := l.resized(record, asked, live)
	if err != nil || want.Size == record.Size {
		return err
	}
	if err := cmp.Or(sb.held(), l.followFence(ctx, sb)); err != nil {
		return err
	}
	if err := l.wake(ctx, sb); err != nil {
		return err
	}
	var u undo.Stack
	defer u.Run()
	larger := record.Clone()
	larger.Size, larger.Resizing = record.AtLeast(want.Size), true
	if err := l.room.admitGrowth(&u, record, larger); err != nil {
		return err
	}
	if err := l.commit(sb, change{record: larger, committed: crashpoint.ResizeBegun}); err != nil {
		return err
	}
	u.Keep()
	failure := vm.Resize(ctx, want.Size)
	if failure == nil {
		return l.endResize(sb, want.Size, event(api.EventResized, ""))
	}
	// A disk's file has grown whatever the guest has made of that.
	want.Size, want.DiskBytes = record.Size, larger.DiskBytes
	if vm.Resize(ctx, want.Size) == nil {
		_ = l.endResize(sb, want.Size, nil) // or else the housekeeper does
	}
	if refusal, ok := errors.AsType[microvm.GuestRefusal](failure); ok {
		return needsBoot("%v", refusal)
	}
	return failure
}

func (l lifecycle) endResize(sb *sandbox, size api.Size, events []api.Event) error {
	next := sb.get().Clone()
	next.Size, next.Resizing = size, false
	return l.commit(sb, change{record: next, events: events})
}

// finishResize gives a guest the size in its record, after a resize that was cut short.
func (l lifecycle) finishResize(ctx context.Context, sb *sandbox) error {
	record, vm := sb.current()
	if err := vm.Resize(ctx, record.Size); err != nil {
		return err
	}
	return l.endResize(sb, record.Size, event(api.EventResized, "a resize was cut short"))
}

// reboot is resize by way of the sandbox's disks, without its processes.
func (l lifecycle) reboot(ctx context.Context, sb *sandbox, asked api.Size) error {
	next, err := l.resized(sb.get(), asked, atBoot)
	if err != nil {
		return err
	}
	var opened undo.Stack
	defer opened.Run()
	// The old guest stays frozen, so that it writes nothing that the new one lacks.
	s, _, err := l.capture(ctx, &opened, sb, next, capture{diskOnly: true, scratch: true, last: &opened, captured: crashpoint.ForkCaptured})
	if err != nil {
		return err
	}
	from, err := launch.SourceOf(s, true)
	if err != nil {
		return err
	}
	return l.restart(ctx, sb, from, func(record *state.Sandbox) { record.Size = next.Size }, crashpoint.RollbackStarted,
		change{events: event(api.EventResized, "by a boot"), committed: crashpoint.RollbackCommitted})
}
