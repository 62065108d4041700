package guest

import (
	"context"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
)

// SetSize begins with memory, which is what a workload can refuse.
func (a *agent) SetSize(ctx context.Context, req *connect.Request[guestv1.SizeRequest]) (*connect.Response[guestv1.SizeResponse], error) {
	a.resizing.Lock()
	defer a.resizing.Unlock()
	err := a.system.SetAddedMemory(ctx, req.Msg.AddedMemory)
	if err == nil {
		err = a.system.SetCPUs(int(req.Msg.Cpus))
	}
	if err == nil && req.Msg.Disk > 0 {
		err = a.system.GrowDisk(ctx, req.Msg.Disk)
	}
	if err != nil {
		return nil, connect.NewError(connect.CodeFailedPrecondition, err)
	}
	return connect.NewResponse(&guestv1.SizeResponse{}), nil
}
