// Package egress is the only way out of a sandbox's network namespace.
//
// The namespace diverts all that the workload sends to two sockets of the node's. For
// each connection or UDP flow the node asks the policy, dials from its own namespace,
// and carries the bytes.
//
// A name that a domain rule applies to resolves, in the guest, to a stand-in address.
// A connection to that address is one to the name: the node resolves it, checks the
// result, and dials. So the guest's idea of an address admits nothing, and the rule
// works for protocols that never mention a name.
package egress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"sync"
	"time"

	"golang.org/x/time/rate"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/fair"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/network/egress/decisions"
	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
	"github.com/kilnvm/kiln/node/internal/network/egress/upstream"
)

// Config is the operator's settings.
type Config struct {
	Ceiling policy.CeilingConfig
	DNS     []string // empty means the host's
	Source  []string
	Proxy   string
	Flows   int64 // of all guests together
	LogDir  string
	LogSize int64 // zero means 256 MiB
	Log     *slog.Logger
}

// Service serves every guest of a node.
type Service struct {
	// Meter, if set before the first Attach, is told of the bytes that guests send.
	Meter func(tenant, sandbox string, bytes int64)
	// Decisions is the log of what was admitted and refused.
	Decisions *decisions.Log

	ceiling  *policy.Ceiling
	resolver *upstream.Resolver
	dialer   *upstream.Dialer
	log      *slog.Logger
	warnings rate.Sometimes

	links sync.Map     // *vmm.Slot to *link
	room  *fair.Budget // for flows, by tenant
}

// Open checks the settings and opens the log.
func Open(config Config) (*Service, error) {
	s := &Service{log: config.Log, room: fair.NewBudget(config.Flows), warnings: rate.Sometimes{Interval: time.Minute}}
	var errs [3]error
	s.ceiling, errs[0] = policy.NewCeiling(config.Ceiling)
	s.resolver, errs[1] = upstream.NewResolver(config.DNS)
	s.dialer, errs[2] = upstream.NewDialer(config.Source, config.Proxy)
	if err := cmp.Or(errs[:]...); err != nil {
		return nil, fmt.Errorf("[egress] %w", err)
	}
	var err error
	s.Decisions, err = decisions.Open(config.LogDir, cmp.Or(config.LogSize, 256<<20))
	return s, err
}

// Close closes the log. Each guest's sockets are closed by its slot.
func (s *Service) Close() { s.Decisions.Close() }

// A Guest is a sandbox, or a template being baked.
type Guest struct {
	Tenant, ID  string
	Policy      *api.EgressPolicy // nil means the default
	Proxy       *api.Proxy        // may be nil
	Limits      api.Limits
	Interceptor Interceptor // may be nil
	// Fence, if set, is asked before anything is passed on in either direction. Its error
	// ends the connection, or drops the datagram or query.
	Fence func() error

	// Names are those whose stand-in addresses the guest may have from an earlier life.
	Names []string
}

// An Interceptor ends a guest's TLS at the node.
type Interceptor interface {
	// Wants reports whether connections to a host need to be intercepted.
	Wants(host string, port uint16) bool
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

// Attach serves a slot's namespace until the slot is disconnected. A slot without
// one has no way out.
func (s *Service) Attach(slot *vmm.Slot, guest Guest) error {
	if slot.Net == nil {
		return nil
	}
	rules, err := s.ceiling.Compile(guest.Policy)
	if err != nil {
		return err
	}
	diversion, err := slot.Net.Divert()
	if err != nil {
		return err
	}
	l := newLink(s, slot, diversion, guest)
	if err := l.names.load(guest.Names, slot.Dir); err != nil {
		return errors.Join(err, l.Close())
	}
	l.update(rules, guest.Limits)
	l.setProxy(guest.Proxy)
	s.links.Store(slot, l)
	slot.Connect(l)
	go l.acceptStreams()
	go l.receiveDatagrams()
	return nil
}

// Update gives an attached slot a new policy and limits, and ends the connections that
// the policy does not admit.
func (s *Service) Update(slot *vmm.Slot, asked *api.EgressPolicy, limits api.Limits) error {
	rules, err := s.ceiling.Compile(asked)
	if l, ok := s.links.Load(slot); ok && err == nil {
		l.(*link).update(rules, limits)
	}
	return err
}

// SetProxy gives an attached slot another proxy, or with nil none.
func (s *Service) SetProxy(slot *vmm.Slot, p *api.Proxy) {
	if l, ok := s.links.Load(slot); ok {
		l.(*link).setProxy(p)
	}
}

// Cut resets all of a slot's connections, so that what the host's kernel still holds for
// them is never sent.
func (s *Service) Cut(slot *vmm.Slot) {
	if l, ok := s.links.Load(slot); ok {
		l.(*link).cut()
	}
}

// Validate says what is wrong with a policy that a tenant asks for.
func (s *Service) Validate(asked *api.EgressPolicy) error {
	rules, err := s.ceiling.Compile(asked)
	if err != nil {
		return err
	}
	return rules.CheckAgainstCeiling()
}

// Check judges a destination as a connection to it would be judged, and dials nothing.
func (s *Service) Check(ctx context.Context, tenant string, asked *api.EgressPolicy, destination string) (api.EgressVerdict, error) {
	rules, err := s.ceiling.Compile(asked)
	if err != nil {
		return api.EgressVerdict{}, err
	}
	to, err := policy.ParseDestination(destination)
	if err != nil {
		return api.EgressVerdict{}, api.Errorf(api.CodeInvalidRequest, "%v", err)
	}
	refusal := rules.Check(to).Refusal
	if refusal != "" {
		return api.EgressVerdict{Reason: refusal}, nil
	}
	candidates, err := s.candidates(ctx, tenant, to)
	if err != nil {
		return api.EgressVerdict{Reason: "the policy admits the name, but " + err.Error()}, nil
	}
	for _, to := range candidates {
		verdict := rules.Check(to)
		if verdict.Refusal == "" {
			return api.EgressVerdict{Allowed: true, Address: to.Addr.String()}, nil
		}
		refusal = cmp.Or(refusal, verdict.Refusal)
	}
	return api.EgressVerdict{Reason: refusal}, nil
}

// candidates gives a destination each of the addresses that it has.
func (s *Service) candidates(ctx context.Context, tenant string, to policy.Destination) (all []policy.Destination, err error) {
	if to.Name == "" {
		return []policy.Destination{to}, nil
	}
	addrs, err := s.resolver.Lookup(ctx, tenant, to.Name)
	if err != nil {
		return nil, fmt.Errorf("%s has no address: %w", to.Name, err)
	}
	for _, to.Addr = range addrs {
		all = append(all, to)
	}
	return all, nil
}
