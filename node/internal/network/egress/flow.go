package egress

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/time/rate"

	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
	"github.com/kilnvm/kiln/node/internal/network/egress/upstream"
)

// A refusal is an error that the policy or a limit is the cause of. It matches fs.ErrPermission.
type refusal string

func (r refusal) Error() string      { return string(r) }
func (refusal) Is(target error) bool { return target == fs.ErrPermission }

// A flow is one connection, or one pair of UDP ports, that counts against the limits.
type flow struct {
	*link
	life    context.Context
	end     context.CancelFunc // closes its sockets
	release func()             // gives back its room
	wide    bool               // few others were open when it began

	// These are written under link.mu.
	admitted []policy.Destination
	guarded  bool // it is held to the name that it was admitted by
	sealed   bool // it carries TLS that the node does not end
}

func (l *link) openFlow() (*flow, error) {
	if err := l.fenced(); err != nil {
		return nil, err
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if len(l.flows) >= l.maxFlows {
		return nil, refusal(fmt.Sprintf("the sandbox is at its limit of %d connections", l.maxFlows))
	}
	release, ok := l.room.Take(l.guest.Tenant, 1)
	if !ok {
		return nil, refusal("the tenant has its share of the node's connections; close some, or ask the operator to raise the limit on open files")
	}
	f := &flow{link: l, release: release, wide: len(l.flows) < maxWideFlows}
	f.life, f.end = context.WithCancel(l.life)
	l.flows[f] = struct{}{}
	return f, nil
}

// close may be called more than once.
func (f *flow) close() {
	f.end()
	f.mu.Lock()
	defer f.mu.Unlock()
	delete(f.flows, f)
	f.release()
}

// admit asks the policy, and notes the destination for the next policy to judge.
func (f *flow) admit(to policy.Destination) error {
	if err := f.fenced(); err != nil {
		return err
	}
	f.mu.Lock()
	defer f.mu.Unlock()
	verdict := f.policy.Load().Check(to)
	if verdict.Refusal != "" {
		return refusal(verdict.Refusal)
	}
	f.guarded = f.guarded || verdict.ByName
	if !slices.Contains(f.admitted, to) {
		f.admitted = append(f.admitted, to)
	}
	return nil
}

// refusalUnder says why a flow may not go on under a new policy. The caller holds mu.
func (f *flow) refusalUnder(rules *policy.Policy, newlyStrict bool) (policy.Destination, string) {
	for _, to := range f.admitted {
		switch verdict := rules.Check(to); {
		case verdict.Refusal != "":
			return to, verdict.Refusal
		case verdict.ByName && !f.guarded && to.Protocol == policy.TCP:
			return to, "only a domain rule admits it now, and it was opened unchecked"
		case newlyStrict && f.sealed:
			return to, "strict mode cannot look into it"
		}
	}
	return policy.Destination{}, ""
}

const (
	dialTimeout    = 30 * time.Second
	attemptTimeout = 5 * time.Second // while other addresses are waiting
)

// dial connects to the first address of a destination that is admitted and answers,
// and logs what it does.
func (f *flow) dial(ctx context.Context, to policy.Destination) (net.Conn, error) {
	if err := f.admit(to); err != nil {
		f.refused(to, err.Error())
		return nil, err
	}
	ctx, cancel := context.WithTimeout(ctx, dialTimeout)
	defer cancel()
	defer context.AfterFunc(f.life, cancel)()
	if p := f.proxy.Load(); p != nil && to.Protocol == policy.TCP {
		return f.dialByProxy(ctx, *p, to)
	}
	candidates, err := f.candidates(ctx, f.guest.Tenant, to)
	if err != nil {
		d := decisionOn(to)
		d.Allowed, d.Reason = true, err.Error()
		f.logLimited(d)
		return nil, err
	}
	var refused, failed error
	for i, to := range candidates {
		if err := f.admit(to); err != nil {
			f.refused(to, err.Error())
			refused = err
			continue
		}
		conn, err := f.attempt(ctx, to, i == len(candidates)-1)
		if err == nil {
			return conn, nil
		}
		if failed = err; ctx.Err() != nil {
			break
		}
	}
	return nil, cmp.Or(failed, refused)
}

func (f *flow) attempt(ctx context.Context, to policy.Destination, last bool) (net.Conn, error) {
	if !last {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, attemptTimeout)
		defer cancel()
	}
	conn, err := f.dialer.Dial(ctx, f.guest.Tenant, to.Protocol, netip.AddrPortFrom(to.Addr, to.Port))
	if errors.Is(err, upstream.ErrNoPort) {
		f.refused(to, err.Error())
		return nil, refusal(err.Error())
	}
	d := decisionOn(to)
	d.Allowed = true
	if err == nil {
		d.Source = conn.LocalAddr().String()
	} else {
		err = fmt.Errorf("cannot reach %s: %w", to, err)
		d.Reason = err.Error()
	}
	f.logAlways(d)
	return conn, err
}

// paceSent waits until the guest may send n more bytes, and counts them.
func (f *flow) paceSent(n int) error {
	err := f.pace(f.sent, n)
	if err == nil {
		f.meter(n)
	}
	return err
}

func (f *flow) paceReceived(n int) error { return f.pace(f.received, n) }

func (f *flow) pace(limit *rate.Limiter, n int) (err error) {
	for ; n > 0 && err == nil; n -= chunk {
		err = limit.WaitN(f.life, min(n, chunk))
	}
	if why := f.fenced(); why != nil {
		f.end()
		return why
	}
	return err
}

func isRefusal(err error) bool {
	_, ok := errors.AsType[refusal](err)
	return ok
}

// reset closes a connection so that its peer sees an error, and the kernel keeps
// nothing of it.
func reset(conn *net.TCPConn) {
	_ = conn.SetLinger(0)
	_ = conn.Close()
}
