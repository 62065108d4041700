package microvm

import (
	"context"
	"time"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
)

// clockPatience is short, since a slow answer tells little of the time.
const clockPatience = 5 * time.Second

// FollowClock corrects the guest's clock by as much as it is surely off the host's. It may be
// called at any time. It does nothing with release 1's agent.
func (vm *VM) FollowClock(ctx context.Context) error {
	ctx, cancel := context.WithTimeout(ctx, clockPatience)
	defer cancel()
	return unlessOldAgent(vm.ask(ctx, func(ctx context.Context) error {
		// The first call makes the connection, and wakes what has long been idle.
		var sent, answered time.Time
		var reading *connect.Response[guestv1.ClockResponse]
		for range 2 {
			var err error
			sent = time.Now().Round(0)
			if reading, err = vm.control.Clock(ctx, connect.NewRequest(&guestv1.ClockRequest{})); err != nil {
				return err
			}
			answered = time.Now().Round(0)
		}
		// The guest read its clock between those two times.
		read := time.Unix(0, reading.Msg.UnixNanos)
		if !read.Before(sent) && !read.After(answered) {
			return nil
		}
		by := sent.Add(answered.Sub(sent) / 2).Sub(read)
		_, err := vm.control.Clock(ctx, connect.NewRequest(&guestv1.ClockRequest{AdjustNanos: int64(by), WakeStamp: reading.Msg.WakeStamp}))
		return err
	}))
}
