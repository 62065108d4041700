package egress

import (
	"context"
	"errors"
	"net"
	"strings"
	"time"

	"github.com/miekg/dns"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/network"
	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
	"github.com/kilnvm/kiln/node/internal/network/egress/upstream"
)

const (
	standInTTL = 30 // seconds
	maxQuery   = 1232
	dnsIdle    = 10 * time.Second
)

// isDNS reports whether the node answers for a destination itself. It stands in for
// any DNS server that the guest may not reach, since images and containers name their own.
func (l *link) isDNS(to policy.Destination) bool {
	return to.Port == network.Resolver.Port() && (to.Addr == network.Resolver.Addr() || l.policy.Load().Check(to).Refusal != "")
}

// answerDatagram drops a query that is beyond the limits, as a busy server would.
func (l *link) answerDatagram(packet []byte, path network.Path) {
	query := new(dns.Msg)
	if len(packet) > maxQuery || !l.newQueries.Allow() || query.Unpack(packet) != nil || query.Response {
		return
	}
	if !l.queries.TryAcquire(1) {
		return
	}
	go func() {
		defer l.queries.Release(1)
		reply, size := l.answer(l.life, query), dns.MinMsgSize
		if options := query.IsEdns0(); options != nil {
			size = min(int(options.UDPSize()), maxQuery)
		}
		reply.Truncate(size)
		if packet, err := reply.Pack(); err == nil {
			_ = l.diversion.AnswerDNS(packet, path)
		}
	}()
}

func (l *link) answerStream(ctx context.Context, conn net.Conn) {
	messages := &dns.Conn{Conn: conn}
	for l.newQueries.Wait(ctx) == nil && conn.SetDeadline(time.Now().Add(dnsIdle)) == nil {
		query, err := messages.ReadMsg()
		if err != nil || l.queries.Acquire(ctx, 1) != nil {
			return
		}
		reply := l.answer(ctx, query)
		l.queries.Release(1)
		if conn.SetDeadline(time.Now().Add(dnsIdle)) != nil || messages.WriteMsg(reply) != nil {
			return
		}
	}
}

// answer sends nothing upstream but the name, in lower case, and the type.
func (l *link) answer(ctx context.Context, query *dns.Msg) *dns.Msg {
	reply := new(dns.Msg).SetReply(query)
	reply.RecursionAvailable, reply.Compress = true, true
	if query.IsEdns0() != nil {
		reply.SetEdns0(maxQuery, false)
	}
	if query.Opcode != dns.OpcodeQuery || len(query.Question) != 1 || query.Question[0].Qclass != dns.ClassINET {
		reply.Rcode = dns.RcodeNotImplemented
		return reply
	}
	if l.fenced() != nil {
		reply.Rcode = dns.RcodeServerFailure
		return reply
	}
	question, rules := query.Question[0], l.policy.Load()
	name := policy.CleanName(question.Name)
	if name == "" {
		reply.Rcode = dns.RcodeNameError
		return reply
	}
	decision := api.EgressDecision{Protocol: "dns", Name: name, Reason: rules.Resolves(name)}
	decision.Allowed = decision.Reason == ""
	var err error
	switch kind := question.Qtype; {
	case !decision.Allowed:
		// Clients retry after REFUSED, and give up at once after this.
		reply.Rcode = dns.RcodeNameError
		if options := reply.IsEdns0(); options != nil {
			options.Option = append(options.Option, &dns.EDNS0_EDE{InfoCode: dns.ExtendedErrorCodeBlocked, ExtraText: "kiln: " + decision.Reason})
		}
	case kind == dns.TypeAAAA || kind == dns.TypeHTTPS || kind == dns.TypeSVCB:
		// The guest has no IPv6, and the other two carry addresses and the keys that
		// would hide a hello's name.
		return reply
	case kind == dns.TypeAXFR || kind == dns.TypeIXFR || kind == dns.TypeANY:
		reply.Rcode = dns.RcodeNotImplemented
		return reply
	case kind == dns.TypeA && rules.Mentions(name):
		err = l.answerStandIn(ctx, reply, name)
	default:
		err = l.forward(ctx, reply, name)
	}
	if err != nil {
		reply.Rcode, decision.Reason = dns.RcodeServerFailure, err.Error()
	}
	l.logLimited(decision)
	return reply
}

func (l *link) answerStandIn(ctx context.Context, reply *dns.Msg, name string) error {
	_, err := l.resolver.Lookup(ctx, l.guest.Tenant, name)
	if errors.Is(err, upstream.ErrNoSuchName) {
		reply.Rcode = dns.RcodeNameError
		return nil
	}
	if err == nil {
		l.addStandIn(reply, name)
	}
	return err
}

func (l *link) addStandIn(reply *dns.Msg, name string) {
	if err := l.names.remember(name); err != nil {
		l.warn("cannot note a name that a guest looked up", err)
	}
	header := dns.RR_Header{Name: reply.Question[0].Name, Rrtype: dns.TypeA, Class: dns.ClassINET, Ttl: standInTTL}
	reply.Answer, reply.Ns = []dns.RR{&dns.A{Hdr: header, A: standIn(name).AsSlice()}}, nil
}

func (l *link) forward(ctx context.Context, reply *dns.Msg, name string) error {
	question := reply.Question[0]
	theirs, err := l.resolver.Ask(ctx, l.guest.Tenant, name, question.Qtype)
	if err != nil {
		return err
	}
	reply.Rcode, reply.Answer, reply.Ns = theirs.Rcode, theirs.Answer, theirs.Ns
	found := false
	for _, record := range reply.Answer {
		if strings.EqualFold(record.Header().Name, question.Name) {
			record.Header().Name = question.Name
		}
		if addr, ok := upstream.AddrOf(record); ok {
			l.names.noteLookup(addr, name)
			found = true
		}
	}
	// Through a stand-in, the guest reaches a host that has only IPv6.
	if question.Qtype == dns.TypeA && reply.Rcode == dns.RcodeSuccess && !found {
		if _, err := l.resolver.Lookup(ctx, l.guest.Tenant, name); err == nil {
			l.addStandIn(reply, name)
		}
	}
	return nil
}
