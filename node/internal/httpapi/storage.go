package httpapi

import (
	"context"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
)

// nameOldest adds to a refusal for lack of storage the sandboxes that the caller could
// delete. Only an operator hears of other tenants'.
func (s *Server) nameOldest(ctx context.Context, p *api.Error) *api.Error {
	key, _ := ctx.Value(callerKey{}).(*state.Key)
	if key == nil || p.Code != api.CodeDiskPressure && !tenancy.IsOutOfStorage(p) {
		return p
	}
	whose := key.Tenant
	if key.Operator && p.Code == api.CodeDiskPressure {
		whose = ""
	}
	if oldest := s.Directory.Oldest(whose); oldest != "" {
		p.Detail += "; " + oldest
	}
	return p
}
