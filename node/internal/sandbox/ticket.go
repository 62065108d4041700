package sandbox

import (
	"context"
	"errors"
	"sync"

	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/retry"
	"github.com/kilnvm/kiln/internal/undo"
	"github.com/kilnvm/kiln/node/internal/admission"
	"github.com/kilnvm/kiln/node/internal/state"
)

// A ticket gets room for a client's request by way of the queue, and holds it until a start
// uses it. The node's own starts have none and go first, since they bring back work that has begun.
type ticket struct {
	room  *room
	wait  admission.Wait
	wakes bool

	record *state.Sandbox // the room is for count VMs like it
	count  int
	held   *undo.Stack // nil until the room is taken
}

// ticketFor waits as ctx says. The caller must release the ticket.
func (r *room) ticketFor(ctx context.Context) *ticket {
	return &ticket{room: r, wait: admission.WaitOf(ctx)}
}

// await takes room for count VMs like record's.
func (t *ticket) await(ctx context.Context, record *state.Sandbox, count int) error {
	t.record, t.count = record, count
	err := t.ask(ctx, t.wait)
	if t.wait.Left() > 0 {
		phase.End(ctx, "room")
	}
	if err == nil && t.wait.Confirm != nil {
		err = t.wait.Confirm()
	}
	return err
}

// errMustWait ends an attempt that has to let go of its locks, and wait.
var errMustWait = errors.New("the request must wait for room")

// take is await for a caller that holds a lock. It leaves any waiting to Manager.inTurn.
func (t *ticket) take(ctx context.Context, record *state.Sandbox, count int) error {
	if t.held != nil {
		return nil
	}
	if t.record, t.count = record, count; t.wait.Confirm != nil {
		return errMustWait
	}
	err := t.ask(ctx, admission.Wait{})
	if admission.LacksRoom(err) && t.wait.Left() > 0 {
		return errMustWait
	}
	return err
}

func (t *ticket) ask(ctx context.Context, wait admission.Wait) error {
	request := admission.Request{Reservation: reservationOf(t.record, t.count), Patience: wait.Left(), Wakes: t.wakes}
	return t.room.queue.Admit(ctx, request, func() error {
		var u undo.Stack
		if err := t.room.admit(&u, t.record, t.count); err != nil {
			u.Run()
			return err
		}
		t.held = &u
		return nil
	})
}

// use hands the room over to a start, whose u gives it back.
func (t *ticket) use(u *undo.Stack) {
	used := *t
	t.held = nil
	u.Push(used.release)
}

// release gives back room that has not been used.
func (t *ticket) release() {
	if t.held != nil {
		t.held.Run()
		t.room.queue.Wake()
	}
}

// admit promises room for a sandbox that is to run again. u gives it back.
func (l lifecycle) admit(ctx context.Context, u *undo.Stack, record *state.Sandbox) error {
	if l.ticket == nil {
		return l.room.admit(u, record, 1)
	}
	err := l.ticket.take(ctx, record, 1)
	if err == nil {
		l.ticket.use(u)
	}
	return err
}

// inTurn makes an attempt at a request for a sandbox. If that lacks room, it waits with no lock
// held, and makes another.
func (m *Manager) inTurn(ctx context.Context, t *ticket, id string, attempt func(steps lifecycle) error) error {
	for {
		if err := attempt(lifecycle{m.steps.recorder, t}); !errors.Is(err, errMustWait) {
			return err
		}
		waiting, stop := whileNeeded(ctx, m.steps.table.get(id), t.record.ID != "")
		err := t.await(waiting, t.record, t.count)
		needless := waiting.Err() != nil && ctx.Err() == nil && t.held == nil
		if stop(); err != nil && !needless {
			return err
		}
	}
}

// operateInTurn is inTurn for an attempt that is one operation.
func (m *Manager) operateInTurn(ctx context.Context, t *ticket, tenant, id string, f func(context.Context, lifecycle, *sandbox) error) error {
	return m.inTurn(ctx, t, id, func(steps lifecycle) error {
		_, err := m.taker.operate(ctx, tenant, id, func(life context.Context, sb *sandbox) error { return f(life, steps, sb) })
		return err
	})
}

// whileNeeded returns a context that ends when a sandbox of this node is deleted or taken or,
// if the room is for the sandbox itself, when it runs.
func whileNeeded(ctx context.Context, sb *sandbox, forItself bool) (_ context.Context, stop func()) {
	ctx, cancel := context.WithCancel(ctx)
	if sb == nil || sb.get().State == state.Deleted { // the request is for the store's record
		return ctx, cancel
	}
	var watcher sync.WaitGroup
	watcher.Go(func() {
		for retry.Sleep(ctx, tick) == nil {
			if record, vm := sb.current(); record.State == state.Deleted || forItself && vm != nil {
				cancel()
			}
		}
	})
	return ctx, func() {
		cancel()
		watcher.Wait()
	}
}
