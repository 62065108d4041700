package sim

import (
	"context"
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"slices"
	"sync"
	"syscall"
	"time"

	"github.com/hashicorp/memberlist"
)

// A network joins the processes of a world, in memory. Its addresses reach no real socket.
// A connection carries bytes in no time. One that loses a byte to a partition stays silent,
// and is reset when the partition ends.
type network struct {
	mu        sync.Mutex // guards the rest, and every conn
	listeners map[netip.AddrPort]*listener
	gossips   map[netip.AddrPort]*gossip
	conns     map[*conn]bool
	cuts      map[[2]netip.Addr]int
}

func newNetwork() *network {
	return &network{listeners: map[netip.AddrPort]*listener{}, gossips: map[netip.AddrPort]*gossip{}, conns: map[*conn]bool{}, cuts: map[[2]netip.Addr]int{}}
}

// cut parts two hosts until mend is called.
func (n *network) cut(a, b netip.Addr) (mend func()) {
	add := func(count int) {
		n.mu.Lock()
		defer n.mu.Unlock()
		n.cuts[[2]netip.Addr{a, b}] += count
		n.cuts[[2]netip.Addr{b, a}] += count
		for c := range n.conns {
			if c.silent && !n.parted(c.local, c.peer.local) {
				c.reset()
			}
		}
	}
	add(1)
	return sync.OnceFunc(func() { add(-1) })
}

func (n *network) parted(a, b netip.AddrPort) bool {
	return n.cuts[[2]netip.Addr{a.Addr(), b.Addr()}] > 0
}

// A nic is one process's use of the network.
type nic struct {
	*network
	address netip.Addr
	dead    bool
}

// unplug does what the kernel does for a process that has died.
func (n *nic) unplug() {
	n.mu.Lock()
	defer n.mu.Unlock()
	n.dead = true
	for c := range n.conns {
		if c.nic != n {
			continue
		}
		if n.parted(c.local, c.peer.local) {
			c.peer.silent, c.broken = true, true
			c.notify()
		} else {
			c.reset()
		}
	}
}

func (n *nic) listen(_, address string) (net.Listener, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	l := &listener{nic: n, address: netip.MustParseAddrPort(address), queue: make(chan net.Conn, 256), closed: make(chan struct{})}
	if !n.dead {
		n.listeners[l.address] = l
	}
	return l, nil
}

func (n *nic) dial(ctx context.Context, _, address string) (net.Conn, error) {
	from, to := netip.AddrPortFrom(n.address, 50000), netip.MustParseAddrPort(address)
	n.mu.Lock()
	if !n.dead && n.parted(from, to) {
		n.mu.Unlock()
		<-ctx.Done()
		return nil, ctx.Err()
	}
	defer n.mu.Unlock()
	l := n.listeners[to]
	if n.dead || l == nil || l.nic.dead {
		return nil, syscall.ECONNREFUSED
	}
	near, far := &conn{nic: n, local: from}, &conn{nic: l.nic, local: to}
	near.peer, far.peer = far, near
	select {
	case l.queue <- far:
	default:
		return nil, syscall.ECONNREFUSED
	}
	n.conns[near], n.conns[far] = true, true
	return near, nil
}

type listener struct {
	nic     *nic
	address netip.AddrPort
	queue   chan net.Conn
	closed  chan struct{}
	closing sync.Once
}

func (l *listener) Accept() (net.Conn, error) {
	select {
	case c := <-l.queue:
		return c, nil
	case <-l.closed:
		return nil, net.ErrClosed
	}
}

func (l *listener) Close() error {
	l.closing.Do(func() {
		l.nic.mu.Lock()
		defer l.nic.mu.Unlock()
		if l.nic.listeners[l.address] == l {
			delete(l.nic.listeners, l.address)
		}
		for close(l.closed); ; {
			select {
			case c := <-l.queue:
				c.(*conn).reset()
			default:
				return
			}
		}
	})
	return nil
}

func (l *listener) Addr() net.Addr { return net.TCPAddrFromAddrPort(l.address) }

type conn struct {
	nic   *nic
	local netip.AddrPort
	peer  *conn

	unread   []byte
	deadline time.Time
	changed  chan struct{} // while somebody reads

	closed, ended, broken, silent bool
}

func (c *conn) notify() {
	if c.changed != nil {
		close(c.changed)
		c.changed = nil
	}
}

func (c *conn) reset() {
	for _, end := range []*conn{c, c.peer} {
		end.broken = true
		end.notify()
		delete(c.nic.conns, end)
	}
}

func (c *conn) Read(p []byte) (int, error) {
	c.nic.mu.Lock()
	defer c.nic.mu.Unlock()
	for {
		switch {
		case c.closed:
			return 0, net.ErrClosed
		case !c.deadline.IsZero() && !time.Now().Before(c.deadline):
			return 0, os.ErrDeadlineExceeded
		case len(c.unread) > 0 && !c.nic.dead:
			n := copy(p, c.unread)
			c.unread = c.unread[n:]
			return n, nil
		case c.broken:
			return 0, syscall.ECONNRESET
		case c.ended:
			return 0, io.EOF
		}
		if c.changed == nil {
			c.changed = make(chan struct{})
		}
		changed, late := c.changed, (<-chan time.Time)(nil)
		if !c.deadline.IsZero() {
			late = time.After(time.Until(c.deadline))
		}
		c.nic.mu.Unlock()
		select {
		case <-changed:
		case <-late:
		}
		c.nic.mu.Lock()
	}
}

// arrives reports whether what is sent now reaches the other end.
func (c *conn) arrives() bool {
	if c.nic.parted(c.local, c.peer.local) {
		c.silent, c.peer.silent = true, true
	}
	return !c.silent && !c.broken
}

func (c *conn) Write(p []byte) (int, error) {
	c.nic.mu.Lock()
	defer c.nic.mu.Unlock()
	switch {
	case c.closed:
		return 0, net.ErrClosed
	case c.broken:
		return 0, syscall.ECONNRESET
	case c.arrives():
		c.peer.unread = append(c.peer.unread, p...)
		c.peer.notify()
	}
	return len(p), nil
}

func (c *conn) Close() error {
	c.nic.mu.Lock()
	defer c.nic.mu.Unlock()
	c.closed = true
	c.notify()
	delete(c.nic.conns, c)
	if c.arrives() {
		c.peer.ended = true
		c.peer.notify()
	}
	return nil
}

func (c *conn) SetReadDeadline(t time.Time) error {
	c.nic.mu.Lock()
	defer c.nic.mu.Unlock()
	c.deadline = t
	c.notify()
	return nil
}

func (c *conn) SetDeadline(t time.Time) error  { return c.SetReadDeadline(t) }
func (*conn) SetWriteDeadline(time.Time) error { return nil } // no write waits
func (c *conn) LocalAddr() net.Addr            { return net.TCPAddrFromAddrPort(c.local) }
func (c *conn) RemoteAddr() net.Addr           { return net.TCPAddrFromAddrPort(c.peer.local) }

// gossip is a memberlist.Transport.
type gossip struct {
	*listener
	packets chan *memberlist.Packet
}

func (n *nic) gossip(address string) memberlist.Transport {
	l, _ := n.listen("tcp", address)
	g := &gossip{l.(*listener), make(chan *memberlist.Packet, 256)}
	n.mu.Lock()
	defer n.mu.Unlock()
	n.gossips[g.address] = g
	return g
}

func (g *gossip) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return g.address.Addr().AsSlice(), int(g.address.Port()), nil
}

func (g *gossip) WriteTo(data []byte, address string) (time.Time, error) {
	g.nic.mu.Lock()
	defer g.nic.mu.Unlock()
	to := g.nic.gossips[netip.MustParseAddrPort(address)]
	if to != nil && !g.nic.dead && !to.nic.dead && !g.nic.parted(g.address, to.address) {
		select {
		case to.packets <- &memberlist.Packet{Buf: slices.Clone(data), From: net.UDPAddrFromAddrPort(g.address), Timestamp: time.Now()}:
		default:
		}
	}
	return time.Now(), nil
}

func (g *gossip) DialTimeout(address string, timeout time.Duration) (net.Conn, error) {
	ctx, cancel := context.WithTimeout(context.Background(), timeout)
	defer cancel()
	return g.nic.dial(ctx, "tcp", address)
}

func (g *gossip) PacketCh() <-chan *memberlist.Packet { return g.packets }
func (g *gossip) StreamCh() <-chan net.Conn           { return g.queue }
func (g *gossip) Shutdown() error                     { return g.Close() }

var errDead = errors.New("the process is dead")
