package cluster

import (
	"errors"
	"net"
	"net/netip"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/hashicorp/memberlist"
)

// A memoryNet carries gossip with no sockets, so that it can run on synctest's clock. A
// packet takes latency, and a stream no time.
type memoryNet struct {
	ports sync.Map // by address
	count int
}

const latency = 250 * time.Microsecond

type memoryPort struct {
	net     *memoryNet
	address netip.AddrPort
	packets chan *memberlist.Packet
	streams chan net.Conn
}

// start is like the function of that name, but its node takes no calls.
func (m *memoryNet) start(t testing.TB, config Config, adjustments ...func(*Cluster, *memberlist.Config)) *testNode {
	t.Helper()
	m.count++
	port := &memoryPort{
		net: m, address: netip.AddrPortFrom(netip.MustParseAddr("127.0.0.1"), uint16(10_000+m.count)),
		packets: make(chan *memberlist.Packet, 256), streams: make(chan net.Conn, 256),
	}
	m.ports.Store(port.address.String(), port)
	config.Gossip, config.Secrets = port.address.String(), []string{oldSecret}
	n := &testNode{wire: &wire{NodeAwareTransport: port}}
	var err error
	n.Cluster, err = open(t.Context(), config, func(c *Cluster, settings *memberlist.Config) {
		settings.Transport = n.wire
		for _, adjust := range adjustments {
			adjust(c, settings)
		}
	})
	if err != nil {
		t.Fatal(err)
	}
	t.Cleanup(n.kill)
	n.report()
	return n
}

func (p *memoryPort) FinalAdvertiseAddr(string, int) (net.IP, int, error) {
	return p.address.Addr().AsSlice(), int(p.address.Port()), nil
}

func (p *memoryPort) WriteToAddress(data []byte, to memberlist.Address) (time.Time, error) {
	if other, ok := p.net.ports.Load(to.Addr); ok {
		packet := &memberlist.Packet{Buf: slices.Clone(data), From: net.UDPAddrFromAddrPort(p.address), Timestamp: time.Now().Add(latency)}
		time.AfterFunc(latency, func() { trySend(other.(*memoryPort).packets, packet) })
	}
	return time.Now(), nil
}

func (p *memoryPort) DialAddressTimeout(to memberlist.Address, _ time.Duration) (net.Conn, error) {
	other, ok := p.net.ports.Load(to.Addr)
	if !ok {
		return nil, errors.New("refused")
	}
	near, far := net.Pipe()
	trySend(other.(*memoryPort).streams, far)
	return near, nil
}

func (p *memoryPort) WriteTo(data []byte, to string) (time.Time, error) {
	return p.WriteToAddress(data, memberlist.Address{Addr: to})
}

func (p *memoryPort) DialTimeout(to string, timeout time.Duration) (net.Conn, error) {
	return p.DialAddressTimeout(memberlist.Address{Addr: to}, timeout)
}

func (p *memoryPort) PacketCh() <-chan *memberlist.Packet { return p.packets }
func (p *memoryPort) StreamCh() <-chan net.Conn           { return p.streams }

func (p *memoryPort) Shutdown() error {
	p.net.ports.Delete(p.address.String())
	return nil
}
