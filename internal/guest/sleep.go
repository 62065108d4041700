package guest

import (
	"context"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/alarm"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
)

// PrepareSleep fails with failed_precondition if the guest's kernel can never sleep.
func (a *agent) PrepareSleep(_ context.Context, req *connect.Request[guestv1.SleepRequest]) (*connect.Response[guestv1.SleepResponse], error) {
	// A volume is saved when its file changes, which must not wait for the next wake.
	if err := a.volumes.Sync(false); err != nil {
		return nil, connect.NewError(connect.CodeInternal, err)
	}
	a.control.Lock()
	defer a.control.Unlock()
	a.sleepy = true
	if err := a.system.UseClocksource(req.Msg.Clocksource); err != nil {
		return nil, connect.NewError(connect.CodeFailedPrecondition, err)
	}
	response := &guestv1.SleepResponse{}
	// One that rings during the survey must count, so this comes first.
	if in, set := alarm.Next(); set {
		response.DeadlineNanos = new(int64(in))
	}
	survey, err := a.system.Survey()
	if err != nil {
		return nil, connect.NewError(connect.CodeInternal, err)
	}
	response.Busy, response.Connected = survey.Busy, survey.Connected || a.conns.count() > 1
	if !survey.Timer.IsZero() {
		response.TimerNanos = new(int64(max(survey.Timer.Sub(survey.Began), 0)))
	}
	reply := connect.NewResponse(response)
	reply.Header().Set("Connection", "close") // since the guest may be asleep by the time that the node does so
	return reply, nil
}
