package guest

import (
	"context"
	"errors"

	"connectrpc.com/connect"

	"github.com/kilnvm/kiln/internal/guest/protocol"
	"github.com/kilnvm/kiln/internal/guest/protocol/guestv1"
)

// The calls of this file give the host back disk and memory that the guest has no use for.

// FreezeDisk leaves the disk frozen until the next Wake, even if it fails. No timer may thaw
// it, since the node may still be punching holes where the next write would go.
func (a *agent) FreezeDisk(_ context.Context, req *connect.Request[guestv1.FreezeDiskRequest]) (*connect.Response[guestv1.FreezeDiskResponse], error) {
	// Writers go on during this sync, which leaves the freeze little to write.
	if err := a.system.Sync(); err != nil {
		return nil, connect.NewError(connect.CodeInternal, err)
	}
	a.control.Lock()
	defer a.control.Unlock()
	if req.Msg.WakeStamp != a.wakeStamp {
		return nil, errOvertaken()
	}
	if !a.diskFrozen {
		if err := a.system.FreezeDisk(); err != nil {
			return nil, connect.NewError(connect.CodeInternal, err)
		}
		a.diskFrozen = true
	}
	extents, err := a.system.FreeExtents(protocol.MaxFreeExtents)
	if err != nil {
		return nil, connect.NewError(connect.CodeInternal, err)
	}
	response := &guestv1.FreezeDiskResponse{}
	for _, e := range extents {
		response.Free = append(response.Free, &guestv1.Extent{Offset: e.Offset, Length: e.Length})
	}
	return connect.NewResponse(response), nil
}

// thawDisk needs a.control.
func (a *agent) thawDisk() error {
	if !a.diskFrozen {
		return nil
	}
	err := a.system.ThawDisk()
	a.diskFrozen = err != nil
	return err
}

func errOvertaken() error {
	return connect.NewError(connect.CodeAborted, errors.New("a later Wake has overtaken this call"))
}

func (a *agent) Reclaim(context.Context, *connect.Request[guestv1.ReclaimRequest]) (*connect.Response[guestv1.ReclaimResponse], error) {
	if err := a.system.Reclaim(); err != nil {
		return nil, connect.NewError(connect.CodeInternal, err)
	}
	return connect.NewResponse(&guestv1.ReclaimResponse{}), nil
}
