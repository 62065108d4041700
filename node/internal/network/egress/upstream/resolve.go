package upstream

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"sync"
	"time"

	"github.com/miekg/dns"
	"golang.org/x/sync/singleflight"

	"github.com/kilnvm/kiln/internal/fair"
)

// ErrNoSuchName is a server's word that a name does not exist.
var ErrNoSuchName = errors.New("there is no such name")

var errBusy = errors.New("the tenant has its share of the node's DNS queries under way")

const (
	queryTimeout = 2 * time.Second
	// maxQueries is how many the node has under way, and as many as systemd-resolved takes.
	maxQueries = 2048
)

// A Resolver asks the upstream DNS servers. Unlike the host's own resolver it knows no
// search domains, no hosts file and no numeric names.
type Resolver struct {
	servers []string // empty means the host's

	cache   *cache
	asking  singleflight.Group
	queries *fair.Budget // by tenant
}

// NewResolver takes addresses with or without a port. With none, it follows the host's
// /etc/resolv.conf as that changes.
func NewResolver(servers []string) (*Resolver, error) {
	r := &Resolver{cache: newCache(cacheSize), queries: fair.NewBudget(maxQueries)}
	for _, server := range servers {
		if addr, err := netip.ParseAddr(server); err == nil {
			server = netip.AddrPortFrom(addr, 53).String()
		}
		if _, err := netip.ParseAddrPort(server); err != nil {
			return nil, fmt.Errorf(`dns: %q is not an address; write one like "9.9.9.9" or "10.0.0.2:5353"`, server)
		}
		r.servers = append(r.servers, server)
	}
	return r, nil
}

func (r *Resolver) currentServers() ([]string, error) {
	if len(r.servers) > 0 {
		return r.servers, nil
	}
	config, err := dns.ClientConfigFromFile("/etc/resolv.conf")
	if err != nil || len(config.Servers) == 0 {
		return nil, errors.New("the host's /etc/resolv.conf names no DNS server, and neither does the key egress.dns")
	}
	var servers []string
	for _, server := range config.Servers {
		servers = append(servers, net.JoinHostPort(server, config.Port))
	}
	return servers, nil
}

// Ask returns a server's answer, which may be that the name does not exist. The caller may change it.
func (r *Resolver) Ask(ctx context.Context, tenant, name string, kind uint16) (*dns.Msg, error) {
	return r.answer(ctx, question{tenant: tenant, name: name, kind: kind}, r.exchange)
}

// Lookup returns a name's addresses, IPv4 first.
func (r *Resolver) Lookup(ctx context.Context, tenant, name string) (addrs []netip.Addr, err error) {
	reply, err := r.answer(ctx, question{tenant: tenant, name: name, bothFamilies: true}, r.askBothFamilies)
	if err != nil {
		return nil, err
	}
	for _, record := range reply.Answer {
		if addr, ok := AddrOf(record); ok && len(addrs) < 32 {
			addrs = append(addrs, addr)
		}
	}
	return addrs, nil
}

// answer calls find unless the cache has the answer, or the same question is under way.
func (r *Resolver) answer(ctx context.Context, q question, find func(question) (*dns.Msg, error)) (*dns.Msg, error) {
	if reply := r.cache.get(q); reply != nil {
		return reply, nil
	}
	select {
	case found := <-r.asking.DoChan(fmt.Sprint(q), func() (any, error) {
		reply, err := find(q)
		if err == nil {
			r.cache.put(q, reply)
		}
		return reply, err
	}):
		if found.Err != nil {
			return nil, found.Err
		}
		return found.Val.(*dns.Msg).Copy(), nil
	case <-ctx.Done():
		return nil, ctx.Err()
	}
}

// exchange returns the first answer of a server that has one.
func (r *Resolver) exchange(q question) (*dns.Msg, error) {
	release, ok := r.queries.Take(q.tenant, 1)
	if !ok {
		return nil, errBusy
	}
	defer release()
	servers, err := r.currentServers()
	if err != nil {
		return nil, err
	}
	query := new(dns.Msg).SetQuestion(dns.Fqdn(q.name), q.kind).SetEdns0(1232, false)
	for range 2 {
		for _, server := range servers {
			reply, _, err := (&dns.Client{Timeout: queryTimeout}).Exchange(query, server)
			if reply != nil && reply.Truncated {
				reply, _, err = (&dns.Client{Net: "tcp", Timeout: queryTimeout}).Exchange(query, server)
			}
			if err == nil && (reply.Rcode == dns.RcodeSuccess || reply.Rcode == dns.RcodeNameError) {
				return reply, nil
			}
		}
	}
	return nil, errors.New("no DNS server gave an answer")
}

// askBothFamilies joins two answers in one that has an address. That is kept even if one
// family had no answer, so that a server which drops such queries delays few connections.
func (r *Resolver) askBothFamilies(q question) (*dns.Msg, error) {
	var replies [2]*dns.Msg
	var errs [2]error
	var asking sync.WaitGroup
	for i, kind := range []uint16{dns.TypeA, dns.TypeAAAA} {
		asking.Go(func() { replies[i], errs[i] = r.Ask(context.Background(), q.tenant, q.name, kind) })
	}
	asking.Wait()
	both := new(dns.Msg)
	for _, reply := range replies {
		both.Answer = append(both.Answer, cmp.Or(reply, &dns.Msg{}).Answer...)
	}
	for _, record := range both.Answer {
		if _, ok := AddrOf(record); ok {
			return both, nil
		}
	}
	return nil, cmp.Or(errs[0], errs[1], ErrNoSuchName)
}

// AddrOf returns the address in an A or AAAA record.
func AddrOf(record dns.RR) (netip.Addr, bool) {
	var ip net.IP
	switch record := record.(type) {
	case *dns.A:
		ip = record.A
	case *dns.AAAA:
		ip = record.AAAA
	}
	addr, ok := netip.AddrFromSlice(ip)
	return addr.Unmap(), ok
}
