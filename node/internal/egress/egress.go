// Package egress is the only way out of a sandbox's network namespace.
package egress

import (
	"context"
	"net"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm"
)

// Service serves every guest of a node.
type Service struct {
	// Meter, if set before the first Attach, is told of the bytes that guests send.
	Meter func(tenant, sandbox string, bytes int64)
}

// A Guest is a sandbox, or a template being baked.
type Guest struct {
	Tenant, ID  string
	Policy      *api.EgressPolicy // nil means the default
	Limits      api.Limits
	Interceptor Interceptor // may be nil
}

// An Interceptor ends a guest's TLS at the node.
type Interceptor interface {
	// Wants reports whether connections to a host need to be intercepted.
	Wants(host string) bool
	// Serve speaks TLS and HTTP with the guest until conn ends, and refuses any
	// request that is not for the route's host. conn starts at the ClientHello.
	Serve(ctx context.Context, conn net.Conn, route Route)
}

// A Route is a destination that the policy has admitted by name.
type Route struct {
	Host string
	Port uint16
	// Dial opens a plain connection to it.
	Dial func(context.Context) (net.Conn, error)
	// Deny logs a refusal of the interceptor's.
	Deny func(reason string)
}

// Attach serves a slot's namespace until the node lets go of the slot.
func (s *Service) Attach(slot *vmm.Slot, guest Guest) error { return nil }
