package upstream

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/fair"
)

// ErrNoPort means that a tenant has its share of the host's source ports.
var ErrNoPort = errors.New("the tenant has its share of the node's source ports to this destination; use connections again, since a closed one keeps its port for a minute")

// Linux keeps the port of a connection that this side ended first for timeWait, or under
// net.ipv4.tcp_tw_reuse for reuseWait.
const timeWait, reuseWait = time.Minute, time.Second

// ports shares the host's source ports among tenants. TCP has the whole range for each
// destination, and UDP has it once for all.
type ports struct {
	count int64
	reuse int // net.ipv4.tcp_tw_reuse

	mu      sync.Mutex
	budgets map[netip.AddrPort]*fair.Budget // of the destinations in use, and for UDP of the zero one
}

func hostPorts() (*ports, error) {
	p := &ports{budgets: map[netip.AddrPort]*fair.Budget{}}
	var first, last int64
	err := errors.Join(readSetting("ip_local_port_range", &first, &last), readSetting("tcp_tw_reuse", &p.reuse))
	p.count = last - first + 1
	return p, err
}

func readSetting(name string, values ...any) error {
	text, err := os.ReadFile("/proc/sys/net/ipv4/" + name)
	if err == nil {
		_, err = fmt.Sscan(string(text), values...)
	}
	return err
}

// dial holds a port for as long as the kernel does.
func (p *ports) dial(ctx context.Context, dialer *net.Dialer, tenant, network string, to netip.AddrPort) (net.Conn, error) {
	key, count := to, p.count
	if network != "tcp" {
		key, count = netip.AddrPort{}, max(count-maxQueries, count/2) // the node's DNS queries need some
	}
	release, ok := p.take(tenant, key, count)
	if !ok {
		return nil, ErrNoPort
	}
	conn, err := dialer.DialContext(ctx, network, to.String())
	if err != nil {
		release()
		return nil, err
	}
	tcp, ok := conn.(*net.TCPConn)
	if !ok {
		return &udpConn{conn, release}, nil
	}
	wait := timeWait
	if p.reuse == 1 || p.reuse == 2 && to.Addr().IsLoopback() {
		wait = reuseWait
	}
	return &TCPConn{TCPConn: tcp, release: release, wait: wait, endsFirst: sync.OnceValue(func() bool { return isEstablished(tcp) })}, nil
}

func (p *ports) take(tenant string, key netip.AddrPort, count int64) (release func(), ok bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	budget := p.budgets[key]
	if budget == nil {
		budget = fair.NewBudget(count)
	}
	giveBack, ok := budget.Take(tenant, 1)
	if !ok {
		return nil, false
	}
	p.budgets[key] = budget
	return sync.OnceFunc(func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		if giveBack(); budget.Free() == count {
			delete(p.budgets, key)
		}
	}), true
}

// A TCPConn counts against its tenant's ports.
type TCPConn struct {
	*net.TCPConn
	release func()
	wait    time.Duration
	// endsFirst must first be called before this side ends.
	endsFirst func() bool
}

// CloseWrite ends this side.
func (c *TCPConn) CloseWrite() error {
	c.endsFirst()
	return c.TCPConn.CloseWrite()
}

// Close gives the port back when the kernel will.
func (c *TCPConn) Close() error {
	if c.endsFirst() {
		time.AfterFunc(c.wait, c.release)
	} else {
		defer c.release()
	}
	return c.TCPConn.Close()
}

// isEstablished reports that neither side has ended or reset a connection.
func isEstablished(conn *net.TCPConn) (established bool) {
	if raw, err := conn.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) {
			info, err := unix.GetsockoptTCPInfo(int(fd), unix.IPPROTO_TCP, unix.TCP_INFO)
			established = err == nil && info.State == unix.BPF_TCP_ESTABLISHED
		})
	}
	return established
}

type udpConn struct {
	net.Conn
	release func()
}

func (c *udpConn) Close() error {
	defer c.release()
	return c.Conn.Close()
}
