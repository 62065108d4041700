package microvm

import (
	"context"
	"crypto/rand"
	"fmt"
	"sync/atomic"
	"time"

	"connectrpc.com/connect"
	"github.com/google/uuid"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/phase"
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

// A VM is one incarnation of a guest, from its start until it is stopped or cut off. Capture, Trim,
// Resize, Load, Sleep, Wake, Resume and Stop must not be called concurrently.
type VM struct {
	*Agent
	Slot     *vmm.Slot
	Platform vmm.Platform

	host     *Host
	controls *controls
	shape    atomic.Pointer[vmm.Shape]
	identity Identity
	// cutOff says that the guest has yet to learn that its connections are gone.
	cutOff      bool
	wakeStamp   int64 // of the last Wake
	takesMemory bool  // by its answer
	saveSize    atomic.Pointer[vmm.SaveSize]
	nap         atomic.Pointer[nap]
}

func (h *Host) newVM(slot *vmm.Slot, c *controls, platform vmm.Platform, shape vmm.Shape, identity Identity) *VM {
	vm := &VM{Slot: slot, controls: c, Platform: platform, identity: identity, host: h}
	vm.Agent = newAgent(vm.dialAwake, identity.Token)
	slot.Connect(vm.Agent)
	vm.shape.Store(&shape)
	return vm
}

// Shape is what the VM has now.
func (vm *VM) Shape() vmm.Shape { return *vm.shape.Load() }

func (vm *VM) reshape(change func(*vmm.Shape)) {
	shape := vm.Shape()
	change(&shape)
	vm.shape.Store(&shape)
}

// Bind returns a context that also ends when the guest can no longer be reached through vm.
func (vm *VM) Bind(ctx context.Context) (context.Context, context.CancelFunc) {
	ctx, cancel := vm.Slot.Process.Bind(ctx)
	stop := context.AfterFunc(vm.life, cancel)
	return ctx, func() {
		stop()
		cancel()
	}
}

// greet is the first call to a guest.
func (vm *VM) greet(ctx context.Context, token string) error {
	if err := vm.preconnect(ctx); err != nil {
		return fmt.Errorf("reach the guest: %w", err)
	}
	phase.End(ctx, "connect")
	return vm.wake(ctx, vm.Agent, token, setClock)
}

// A guest that has slept has the time, and any other is told it.
const setClock, keepClock = true, false

// wake gives the guest its identity. token is the one that it answers to so far.
func (vm *VM) wake(ctx context.Context, by *Agent, token string, clock bool) error {
	entropy := make([]byte, 64)
	rand.Read(entropy)
	vm.wakeStamp = int64(uptime.Now())
	request := connect.NewRequest(&guestv1.WakeRequest{
		Entropy: entropy, Restored: vm.cutOff, Stamp: vm.wakeStamp,
		Token: vm.identity.Token, Hostname: vm.identity.Hostname, BootId: vm.identity.BootID,
		Env: vm.identity.Env, User: vm.identity.User, Workdir: vm.identity.Workdir, CaCertificate: vm.identity.CA,
	})
	if useToken(request.Header(), token); clock {
		request.Msg.UnixNanos = time.Now().UnixNano()
	}
	reply, err := by.control.Wake(ctx, request)
	if err != nil {
		return fmt.Errorf("wake the guest: %w", err)
	}
	vm.cutOff, vm.takesMemory = false, reply.Msg.TakesMemory
	// The guest's clock is behind by as long as the call took to arrive, which
	// on a busy host or from a cold cache is long enough to matter.
	if clock && time.Since(time.Unix(0, request.Msg.UnixNanos)) > maxClockLag {
		request.Msg.UnixNanos, request.Msg.Restored = time.Now().UnixNano(), false
		useToken(request.Header(), vm.identity.Token)
		if _, err := by.control.Wake(ctx, request); err != nil {
			return fmt.Errorf("wake the guest: %w", err)
		}
	}
	phase.End(ctx, "wake")
	return nil
}

const maxClockLag = 500 * time.Millisecond

// Resume lets the guest go on after a Capture or a Halt. It is harmless at other times, and leaves
// a sleeping guest asleep.
func (vm *VM) Resume(ctx context.Context) error {
	if vm.Asleep() {
		return nil
	}
	return vm.resume(ctx, vm.identity.Token)
}

func (vm *VM) resume(ctx context.Context, token string) error {
	ctx, cancel := vm.callContext(ctx)
	defer cancel()
	err := vm.unhalt(ctx)
	if phase.End(ctx, "vmm"); err == nil {
		err = vm.ask(ctx, func(ctx context.Context) error {
			if vm.cutOff {
				return vm.greet(ctx, token)
			}
			return vm.wake(ctx, vm.Agent, token, setClock)
		})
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
