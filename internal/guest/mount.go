package guest

import (
	"context"
	"errors"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
)

func (a *agent) Mount(ctx context.Context, req *connect.Request[guestv1.MountRequest]) (*connect.Response[guestv1.MountResponse], error) {
	if err := a.mount(ctx, req.Msg); err != nil {
		return nil, connect.NewError(connect.CodeFailedPrecondition, err)
	}
	return connect.NewResponse(&guestv1.MountResponse{}), nil
}

func (a *agent) mount(ctx context.Context, request *guestv1.MountRequest) error {
	user, _ := a.accounts.Lookup("") // a missing user is reported to each command
	for _, v := range request.Volumes {
		if err := a.volumes.Mount(ctx, v, int(user.UID), int(user.GID)); err != nil {
			return err
		}
	}
	if !request.Enter {
		return nil
	}
	if len(request.Volumes) != 1 {
		return errors.New("the agent can enter only one volume")
	}
	if request.Share {
		if err := a.volumes.Share(request.Volumes[0].Path); err != nil {
			return err
		}
	}
	return a.system.Enter(request.Volumes[0].Path)
}

// freezeVolumes leaves them frozen until the next Wake, even if it fails. It does nothing if there has
// been one since that with the stamp.
func (a *agent) freezeVolumes(stamp int64) error {
	a.control.Lock()
	defer a.control.Unlock()
	if stamp != a.wakeStamp {
		return errOvertaken()
	}
	return a.volumes.Freeze()
}
