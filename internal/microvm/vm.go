package microvm

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"github.com/google/uuid"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/uptime"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Identity is what sets a guest apart from the other clones of its snapshot.
type Identity struct {
	Token    string            `json:"token"`
	Hostname string            `json:"hostname"`
	BootID   string            `json:"boot_id"`
	Env      map[string]string `json:"env,omitempty"`
	User     string            `json:"user,omitempty"`
	Workdir  string            `json:"workdir,omitempty"`
	// CA is a PEM certificate for the guest to trust. The guest keeps it, so it is
	// needed only for a start.
	CA string `json:"-"`
}

// Renamed returns the same settings for a new guest, with a token and a boot id
// of its own.
func (id Identity) Renamed(hostname string) Identity {
	id.Hostname, id.Token, id.BootID = hostname, rand.Text(), uuid.NewString()
	return id
}

// A VM is one incarnation of a guest: one VMM process. Capture, Trim, Resume and Stop
// must not be called concurrently.
type VM struct {
	*Agent
	Slot     *vmm.Slot
	Platform vmm.Platform

	controls  *controls
	shape     vmm.Shape
	identity  Identity
	reflink   bool
	wakeStamp int64 // of the last Wake
	saveSize  atomic.Pointer[vmm.SaveSize]
}

func (h *Host) newVM(slot *vmm.Slot, machine vmm.Machine, platform vmm.Platform, shape vmm.Shape, identity Identity) *VM {
	agent := newAgent(machine.Dial, identity.Token)
	slot.Own(agent)
	return &VM{Agent: agent, Slot: slot, controls: newControls(machine), Platform: platform, shape: shape, identity: identity, reflink: h.Reflink}
}

// wake gives the guest its identity. token is the one that it answers to so far.
func (vm *VM) wake(ctx context.Context, token string, restored bool) error {
	entropy := make([]byte, 64)
	rand.Read(entropy)
	vm.wakeStamp = int64(uptime.Now())
	request := connect.NewRequest(&guestv1.WakeRequest{
		UnixNanos: time.Now().UnixNano(), Entropy: entropy, Restored: restored, Stamp: vm.wakeStamp,
		Token: vm.identity.Token, Hostname: vm.identity.Hostname, BootId: vm.identity.BootID,
		Env: vm.identity.Env, User: vm.identity.User, Workdir: vm.identity.Workdir, CaCertificate: vm.identity.CA,
	})
	useToken(request.Header(), token)
	if _, err := vm.control.Wake(ctx, request); err != nil {
		return fmt.Errorf("wake the guest: %w", err)
	}
	// The guest's clock is behind by as long as the call took to arrive, which
	// on a busy host or from a cold cache is long enough to matter.
	if time.Since(time.Unix(0, request.Msg.UnixNanos)) > maxClockLag {
		request.Msg.UnixNanos, request.Msg.Restored = time.Now().UnixNano(), false
		useToken(request.Header(), vm.identity.Token)
		if _, err := vm.control.Wake(ctx, request); err != nil {
			return fmt.Errorf("wake the guest: %w", err)
		}
	}
	phase.End(ctx, "wake")
	return nil
}

const maxClockLag = 500 * time.Millisecond

// CaptureOptions says what kind of snapshot to take.
type CaptureOptions struct {
	// DiskOnly leaves out the memory.
	DiskOnly bool
	// Template has the guest forget its finished processes first.
	Template bool
	// Patience, if set, is how long the guest has to freeze its workload and sync its disk. The
	// capture then goes on without that, as it does for a guest that is halted. It loses
	// nothing, but its disk alone is as after a power cut.
	Patience time.Duration
}

// Capture writes a snapshot into dir, an empty folder. Whether or not it
// succeeds, the guest is left frozen: Resume or Stop must follow.
//
// The snapshot is whole once the returned function has flushed it, which need
// not keep the guest waiting.
func (vm *VM) Capture(ctx context.Context, dir string, options CaptureOptions) (seal func() (*snapshot.Snapshot, error), err error) {
	ctx, cancel := vm.Slot.Process.Bind(ctx)
	defer cancel()
	if err := vm.quiesce(ctx, options); err != nil {
		return nil, err
	}
	manifest := snapshot.Manifest{Taken: time.Now().UTC(), Shape: vm.shape, Platform: vm.Platform}
	if options.DiskOnly {
		err = vm.Halt(ctx)
	} else {
		manifest.Token = vm.identity.Token
		if origin, err := snapshot.Open(vm.Slot.Dir); err == nil {
			manifest.WorkingSet = origin.WorkingSet
		}
		err = vm.controls.do(ctx, func(m vmm.Machine) error {
			vm.controls.setHalted(true)
			return vm.Slot.Saving(func() error { return m.Save(ctx, dir) })
		})
	}
	if err != nil {
		return nil, vm.Slot.Process.Explain(err)
	}
	// The page cache in the memory image matches the disk of this instant only.
	if err := snapshot.CopyDisks(dir, vm.Slot.MachineDir()); err != nil {
		return nil, err
	}
	return func() (*snapshot.Snapshot, error) {
		s, err := snapshot.Seal(dir, manifest)
		if failure := vm.Slot.DiskError(); failure != nil {
			return nil, fmt.Errorf("the guest's disk failed: %w", failure)
		}
		return s, err
	}, nil
}

func (vm *VM) quiesce(ctx context.Context, options CaptureOptions) error {
	limited, cancel := context.WithTimeout(ctx, cmp.Or(options.Patience, DefaultStartTimeout))
	defer cancel()
	err := vm.ask(limited, func(ctx context.Context) error {
		_, err := vm.control.Quiesce(ctx, connect.NewRequest(&guestv1.QuiesceRequest{Template: options.Template}))
		return err
	})
	needless := !options.DiskOnly && (options.Patience > 0 || errors.Is(err, ErrHalted))
	if err == nil || needless && ctx.Err() == nil {
		return nil
	}
	return vm.Slot.Process.Explain(fmt.Errorf("quiesce the guest: %w", err))
}

// Resume lets the guest go on after a Capture or a Halt. It is harmless at other times.
func (vm *VM) Resume(ctx context.Context) error { return vm.resume(ctx, vm.identity.Token) }

func (vm *VM) resume(ctx context.Context, token string) error {
	ctx, cancel := vm.callContext(ctx)
	defer cancel()
	err := vm.unhalt(ctx)
	if phase.End(ctx, "vmm"); err == nil {
		err = vm.ask(ctx, func(ctx context.Context) error { return vm.wake(ctx, token, false) })
	}
	return vm.Slot.Process.Explain(err)
}

// callContext returns a context for a short call, which ends with the VMM or after a time
// that no healthy guest needs.
func (vm *VM) callContext(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := context.WithTimeout(ctx, DefaultStartTimeout)
	ctx, _ = vm.Slot.Process.Bind(ctx) // which ends with its parent
	return ctx, cancel
}

// Stop kills the guest and frees its slot.
func (vm *VM) Stop() error { return vm.Slot.Release() }
