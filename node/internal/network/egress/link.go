package egress

import (
	"cmp"
	"context"
	"crypto/tls"
	"errors"
	"net"
	"net/netip"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sync/semaphore"
	"golang.org/x/time/rate"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
	"github.com/kilnvm/kiln/node/internal/network/egress/upstream"
)

// What one guest can make the node hold and do, beside its api.Limits.
const (
	defaultConnections = 1024
	maxUDPFlows        = 128
	maxWideFlows       = 8  // those whose socket buffers may grow
	maxQueries         = 64 // DNS queries under way

	flowsPerSecond, flowBurst    = 200, 1000
	queriesPerSecond, queryBurst = 200, 1000
	// Refusals and queries cost a guest nothing, so they must not flush the log.
	limitedLogsPerSecond, limitedLogBurst = 10, 500
)

// A link serves one VM.
type link struct {
	*Service
	guest     Guest // but for its policy, proxy and limits, which change
	slot      *vmm.Slot
	diversion *network.Diversion
	names     *names

	life context.Context
	end  context.CancelFunc

	sent, received                    *rate.Limiter // bytes
	newFlows, newQueries, limitedLogs *rate.Limiter
	queries                           *semaphore.Weighted
	omitted                           atomic.Int64

	policy atomic.Pointer[policy.Policy] // replaced under mu
	proxy  atomic.Pointer[api.Proxy]

	mu        sync.Mutex
	maxFlows  int
	flows     map[*flow]struct{}
	datagrams map[network.Path]*udpFlow
}

func newLink(s *Service, slot *vmm.Slot, diversion *network.Diversion, guest Guest) *link {
	l := &link{
		Service: s, guest: guest, slot: slot, diversion: diversion, names: &names{lookedUp: map[netip.Addr]string{}},
		sent: rate.NewLimiter(rate.Inf, chunk), received: rate.NewLimiter(rate.Inf, chunk),
		newFlows: rate.NewLimiter(flowsPerSecond, flowBurst), newQueries: rate.NewLimiter(queriesPerSecond, queryBurst),
		limitedLogs: rate.NewLimiter(limitedLogsPerSecond, limitedLogBurst), queries: semaphore.NewWeighted(maxQueries),
		flows: map[*flow]struct{}{}, datagrams: map[network.Path]*udpFlow{},
	}
	l.life, l.end = context.WithCancel(context.Background())
	return l
}

// Close ends every flow.
func (l *link) Close() error {
	l.links.Delete(l.slot)
	l.end()
	return l.diversion.Close()
}

func (l *link) update(rules *policy.Policy, limits api.Limits) {
	bandwidth := cmp.Or(rate.Limit(limits.NetworkBytesPerSecond), rate.Inf)
	l.sent.SetLimit(bandwidth)
	l.received.SetLimit(bandwidth)
	l.names.setExact(rules.Names())

	l.mu.Lock()
	defer l.mu.Unlock()
	l.maxFlows = cmp.Or(limits.Connections, defaultConnections)
	old := l.policy.Swap(rules)
	for f := range l.flows {
		if to, refusal := f.refusalUnder(rules, rules.Strict && !old.Strict); refusal != "" {
			l.refused(to, "ended by a change of policy: "+refusal)
			f.end()
		}
	}
}

func (l *link) cut() {
	l.mu.Lock()
	defer l.mu.Unlock()
	for f := range l.flows {
		f.end()
	}
}

// fenced returns why nothing of the guest's may pass now, if that is so.
func (l *link) fenced() error {
	if l.guest.Fence == nil {
		return nil
	}
	return l.guest.Fence()
}

// hangUpOn closes a connection to a server, and behind a fence drops what is unsent.
func (l *link) hangUpOn(server net.Conn) error {
	if sealed, ok := server.(*tls.Conn); ok {
		server = sealed.NetConn() // its own Close would wait to say goodbye
	}
	if tcp, ok := server.(*upstream.TCPConn); ok && l.fenced() != nil {
		_ = tcp.SetLinger(0)
	}
	return server.Close()
}

func (l *link) acceptStreams() {
	for l.newFlows.Wait(l.life) == nil {
		conn, err := l.diversion.TCP.AcceptTCP()
		if err != nil {
			l.backOff(err)
			continue
		}
		to := l.destination(policy.TCP, conn.LocalAddr().(*net.TCPAddr).AddrPort())
		f, err := l.openFlow()
		if err != nil {
			l.refused(to, err.Error())
			reset(conn)
			continue
		}
		if !f.wide {
			network.Narrow(conn)
		}
		go (&stream{flow: f, conn: conn, to: to}).serve()
	}
}

// backOff waits a moment after a fault of a socket, such as a want of descriptors.
func (l *link) backOff(err error) {
	if !errors.Is(err, net.ErrClosed) {
		l.warn("cannot take a guest's traffic", err)
		time.Sleep(100 * time.Millisecond)
	}
}

func (l *link) warn(message string, err error) {
	l.warnings.Do(func() { l.log.Warn(message, "sandbox", l.guest.ID, "error", err) })
}

// meter counts bytes that have left.
func (l *link) meter(bytes int) {
	if l.Meter != nil && bytes > 0 {
		l.Meter(l.guest.Tenant, l.guest.ID, int64(bytes))
	}
}

func decisionOn(to policy.Destination) api.EgressDecision {
	d := api.EgressDecision{Protocol: to.Protocol, Name: cmp.Or(to.Name, to.GuestName), Port: to.Port}
	if to.Addr.IsValid() {
		d.Address = to.Addr.String()
	}
	return d
}

// logAlways logs a decision that sent something out, and so is never left out.
func (l *link) logAlways(d api.EgressDecision) {
	d.Tenant, d.Sandbox, d.Omitted = l.guest.Tenant, l.guest.ID, l.omitted.Swap(0)
	if err := l.Decisions.Add(d); err != nil {
		l.warn("cannot write the egress log", err)
	}
}

// logLimited logs a decision, or only counts it if they come too fast.
func (l *link) logLimited(d api.EgressDecision) {
	if l.limitedLogs.Allow() {
		l.logAlways(d)
	} else {
		l.omitted.Add(1)
	}
}

func (l *link) refused(to policy.Destination, reason string) {
	d := decisionOn(to)
	d.Reason = reason[:min(len(reason), 1000)]
	l.logLimited(d)
}
