package guest

import (
	"context"
	"errors"
	"fmt"
	"log"
	"os"
	"strings"
	"time"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/account"
	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
	"github.com/kilnvm/kiln/internal/guest/sysinit"
)

// freezePatience is how long Quiesce waits for the last task to stop. A capture
// is sound without that; the disk alone may then lack the task's last writes.
const freezePatience = 2 * time.Second

// spoolPatience is how long Quiesce waits for an upload that has arrived to take the
// old file's place. That is a copy within the guest, unless a mount hangs.
const spoolPatience = 10 * time.Second

// system is what the agent needs of sysinit.System, which no test may run on its
// own host.
type system interface {
	SetClock(time.Time) error
	AdjustClock(by time.Duration) error
	Reseed(entropy []byte) error
	SetBootID(string) error
	SetHostname(string) error
	Trust(certificate string)
	Frozen()
	Thawing(restored bool)
	Sync() error
	FreezeDisk() error
	FreeExtents(limit int) ([]sysinit.Extent, error)
	ThawDisk() error
	Reclaim() error
	Scratch() (*os.File, error)
	TakesMemory() bool
	SetAddedMemory(ctx context.Context, bytes int64) error
	SetCPUs(count int) error
	GrowDisk(ctx context.Context, size int64) error
	Enter(dir string) error
	UseClocksource(name string) error
	Survey() (sysinit.Survey, error)
	CatchUpTimers() error
}

// Wake leaves the clock, entropy, boot id, host name or CA alone if its field is
// empty. It thaws the workload even if one of those steps fails.
func (a *agent) Wake(ctx context.Context, req *connect.Request[guestv1.WakeRequest]) (*connect.Response[guestv1.WakeResponse], error) {
	a.control.Lock()
	defer a.control.Unlock()
	w := req.Msg
	if !a.admits(req.Header().Get(protocol.TokenHeader)) && !a.admits(w.Token) {
		return nil, errBadToken()
	}
	if !validHostname(w.Hostname) {
		return nil, connect.NewError(connect.CodeInvalidArgument,
			fmt.Errorf("host name %q: use at most 64 letters, digits, dots, hyphens and underscores", w.Hostname))
	}

	if a.diskFrozen && !w.Restored && w.Stamp != 0 && w.Stamp < a.wakeStamp {
		return nil, errOvertaken()
	}
	a.wakeStamp = w.Stamp

	errs := []error{a.thawDisk(), a.volumes.Thaw()} // first, since other steps write to them
	if w.UnixNanos != 0 {
		errs = append(errs, a.system.SetClock(time.Unix(0, w.UnixNanos)))
	}
	if a.sleepy {
		errs, a.sleepy = append(errs, a.system.CatchUpTimers()), false
	}
	if len(w.Entropy) > 0 {
		errs = append(errs, a.system.Reseed(w.Entropy))
	}
	if w.BootId != "" {
		errs = append(errs, a.system.SetBootID(w.BootId))
	}
	if w.Hostname != "" {
		errs = append(errs, a.system.SetHostname(w.Hostname))
	}
	if w.CaCertificate != "" {
		a.system.Trust(w.CaCertificate)
	}
	a.token.Store(&w.Token)
	if _, wanted := w.Env[protocol.IDVariable]; wanted {
		w.Env[protocol.IDVariable] = w.Hostname
	}
	a.setDefaults(account.Defaults{User: w.User, Workdir: w.Workdir, Env: w.Env})
	if w.Restored {
		a.conns.resetOthers(ctx)
		a.volumes.Restored()
	}
	a.system.Thawing(w.Restored)
	a.spool.Thaw()
	if err := errors.Join(append(errs, a.commands.Thaw())...); err != nil {
		return nil, connect.NewError(connect.CodeInternal, err)
	}
	return connect.NewResponse(&guestv1.WakeResponse{Revision: protocol.Revision, TakesMemory: a.system.TakesMemory()}), nil
}

func (a *agent) Clock(_ context.Context, req *connect.Request[guestv1.ClockRequest]) (*connect.Response[guestv1.ClockResponse], error) {
	a.control.Lock()
	defer a.control.Unlock()
	if by := time.Duration(req.Msg.AdjustNanos); by != 0 && req.Msg.WakeStamp == a.wakeStamp {
		if err := a.system.AdjustClock(by); err != nil {
			return nil, connect.NewError(connect.CodeInternal, err)
		}
	}
	return connect.NewResponse(&guestv1.ClockResponse{UnixNanos: time.Now().UnixNano(), WakeStamp: a.wakeStamp}), nil
}

func validHostname(name string) bool {
	const allowed = "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789.-_"
	return len(name) <= 64 && strings.Trim(name, allowed) == ""
}

// setDefaults cannot fail. A missing user, or a folder that cannot be made, is
// reported to each command that needs it.
func (a *agent) setDefaults(d account.Defaults) {
	old := a.accounts.Defaults()
	a.accounts.SetDefaults(d)
	if d.Workdir == "" || d.Workdir == old.Workdir && d.User == old.User {
		return
	}
	if user, err := a.accounts.Lookup(""); err == nil {
		_ = user.MkdirAll(a.accounts.Workdir(user))
	}
}

// Quiesce leaves the workload frozen until the next Wake, even if it fails.
func (a *agent) Quiesce(ctx context.Context, req *connect.Request[guestv1.QuiesceRequest]) (*connect.Response[guestv1.QuiesceResponse], error) {
	whole := !req.Msg.VolumesOnly
	stamp, err := a.freeze(ctx, whole)
	if err == nil && req.Msg.Template {
		a.commands.ForgetFinished()
		a.warm.Do(a.warmUp)
	}
	// No lock is held, so a node that tires of a slow disk can still Wake.
	if err == nil && whole {
		err = a.system.Sync()
	}
	if err == nil {
		err = a.volumes.Sync(whole)
	}
	if err == nil {
		err = a.freezeVolumes(stamp)
	}
	if err != nil {
		return nil, connect.NewError(connect.CodeInternal, err)
	}
	return connect.NewResponse(&guestv1.QuiesceResponse{}), nil
}

// freeze returns the stamp of the last Wake.
func (a *agent) freeze(ctx context.Context, workload bool) (stamp int64, err error) {
	a.control.Lock()
	defer a.control.Unlock()
	if err := ctx.Err(); err != nil || !workload {
		return a.wakeStamp, err // the Wake that undoes this call may have come and gone
	}
	a.spool.Freeze(spoolPatience) // first, since it may be writing to the workload's FUSE mount
	stopped, err := a.commands.Freeze(freezePatience)
	if stopped {
		a.system.Frozen()
	} else if err == nil {
		log.Printf("some tasks had not stopped after %v", freezePatience)
	}
	return a.wakeStamp, err
}
