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
)

// ErrNoSuchName is a server's word that a name does not exist.
var ErrNoSuchName = errors.New("there is no such name")

const (
	queryTimeout = 2 * time.Second
	longestTTL   = 60 // seconds
	cacheSize    = 4096
)

// A Resolver asks the upstream DNS servers. Unlike the host's own resolver it knows no
// search domains, no hosts file and no numeric names.
type Resolver struct {
	servers []string // empty means the host's

	mu    sync.Mutex
	cache map[string]cached
}

type cached struct {
	addrs   []netip.Addr
	expires time.Time
}

// NewResolver takes addresses with or without a port. With none, it follows the host's
// /etc/resolv.conf as that changes.
func NewResolver(servers []string) (*Resolver, error) {
	r := &Resolver{cache: map[string]cached{}}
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

// Ask returns the first answer of a server that has one, which may be that the name
// does not exist.
func (r *Resolver) Ask(ctx context.Context, name string, kind uint16) (*dns.Msg, error) {
	servers, err := r.currentServers()
	if err != nil {
		return nil, err
	}
	query := new(dns.Msg).SetQuestion(dns.Fqdn(name), kind).SetEdns0(1232, false)
	for range 2 {
		for _, server := range servers {
			reply, _, err := (&dns.Client{Timeout: queryTimeout}).ExchangeContext(ctx, query, server)
			if reply != nil && reply.Truncated {
				reply, _, err = (&dns.Client{Net: "tcp", Timeout: queryTimeout}).ExchangeContext(ctx, query, server)
			}
			if err == nil && (reply.Rcode == dns.RcodeSuccess || reply.Rcode == dns.RcodeNameError) {
				return reply, nil
			}
			if ctx.Err() != nil {
				return nil, ctx.Err()
			}
		}
	}
	return nil, errors.New("no DNS server gave an answer")
}

// Lookup returns a name's addresses, IPv4 first. The caller must not change them.
func (r *Resolver) Lookup(ctx context.Context, name string) ([]netip.Addr, error) {
	r.mu.Lock()
	entry := r.cache[name]
	r.mu.Unlock()
	if time.Now().Before(entry.expires) {
		return entry.addrs, nil
	}

	var replies [2]*dns.Msg
	var errs [2]error
	var asking sync.WaitGroup
	for i, kind := range []uint16{dns.TypeA, dns.TypeAAAA} {
		asking.Go(func() { replies[i], errs[i] = r.Ask(ctx, name, kind) })
	}
	asking.Wait()
	var addrs []netip.Addr
	ttl := uint32(longestTTL)
	for _, reply := range replies {
		for _, record := range cmp.Or(reply, &dns.Msg{}).Answer {
			ttl = min(ttl, record.Header().Ttl)
			if addr, ok := AddrOf(record); ok && len(addrs) < 32 {
				addrs = append(addrs, addr)
			}
		}
	}
	if len(addrs) == 0 {
		return nil, cmp.Or(errs[0], errs[1], ErrNoSuchName)
	}

	r.mu.Lock()
	defer r.mu.Unlock()
	if len(r.cache) >= cacheSize {
		clear(r.cache)
	}
	r.cache[name] = cached{addrs, time.Now().Add(time.Duration(ttl) * time.Second)}
	return addrs, nil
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
