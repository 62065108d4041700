package network

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"syscall"

	"github.com/google/nftables"
	"github.com/google/nftables/expr"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// Resolver is the guest's DNS server. The sockets that take the rest of its traffic
// are the very same, so a namespace has no other open port.
var Resolver = netip.AddrPortFrom(netip.MustParseAddr(protocol.WorkloadLink.HostIP), 53)

// A Diversion receives all TCP and UDP that the workload sends, to whatever address.
// Between one node's and the next's, new connections get no answer, and so go on trying.
type Diversion struct {
	// TCP's connections have the guest's destination as their local address.
	TCP *net.TCPListener

	udp *net.UDPConn
	ns  *Namespace
}

// socketBuffer bounds what the kernel holds for one of a guest's sockets, in each
// direction. It doubles this, to allow for its own overhead.
const socketBuffer = 192 << 10

// Narrow keeps the kernel from growing a diverted connection's buffers, which it does
// only once the node reads or writes. This cannot be left to the listener: the bound on
// its buffers would bound the window of all its connections, for good.
func Narrow(conn *net.TCPConn) {
	_, _ = conn.SetReadBuffer(socketBuffer), conn.SetWriteBuffer(socketBuffer)
}

// Divert returns a namespace's diversion, whether or not an earlier node had one there.
func (ns *Namespace) Divert() (d *Diversion, err error) {
	if d = ns.ahead.Swap(nil); d != nil {
		return d, nil
	}
	err = ns.Do(func() (err error) {
		d, err = ns.divert()
		return err
	})
	return d, err
}

// divert is called on a thread in the namespace.
func (ns *Namespace) divert() (*Diversion, error) {
	if !ns.diverted.Load() {
		if err := errors.Join(routeLocally(), installRules()); err != nil {
			return nil, fmt.Errorf("divert the guest's traffic, for which the host's kernel needs nf_tables, nft_tproxy and policy routing: %w", err)
		}
		ns.diverted.Store(true)
	}
	config := transparent()
	tcp, err := config.Listen(context.Background(), "tcp4", Resolver.String())
	if err != nil {
		return nil, err
	}
	udp, err := config.ListenPacket(context.Background(), "udp4", Resolver.String())
	if err != nil {
		return nil, errors.Join(err, tcp.Close())
	}
	return &Diversion{TCP: tcp.(*net.TCPListener), udp: udp.(*net.UDPConn), ns: ns}, nil
}

// Close closes the diversion's own sockets.
func (d *Diversion) Close() error { return errors.Join(d.TCP.Close(), d.udp.Close()) }

func transparent() *net.ListenConfig {
	config := &net.ListenConfig{
		KeepAlive: -1, // probes would wake an idle guest
		Control: func(network, _ string, raw syscall.RawConn) (err error) {
			controlErr := raw.Control(func(fd uintptr) {
				set := func(level, option, value int) error { return unix.SetsockoptInt(int(fd), level, option, value) }
				err = errors.Join(
					set(unix.SOL_IP, unix.IP_TRANSPARENT, 1), set(unix.SOL_SOCKET, unix.SO_REUSEADDR, 1),
					unix.BindToDevice(int(fd), WorkloadTap))
				if network == "udp4" {
					err = errors.Join(err, set(unix.SOL_IP, unix.IP_RECVORIGDSTADDR, 1),
						set(unix.SOL_SOCKET, unix.SO_RCVBUF, socketBuffer), set(unix.SOL_SOCKET, unix.SO_SNDBUF, socketBuffer))
				}
			})
			return errors.Join(controlErr, err)
		},
	}
	config.SetMultipathTCP(false)
	return config
}

// routeLocally keeps whatever the workload sends inside the namespace's own stack.
// Without it, a host that forwards would pass packets on to the control link.
func routeLocally() error {
	const table = 100
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer h.Close()
	if err := h.RouteReplace(allLocalRoute(table)); err != nil {
		return fmt.Errorf("add the workload's route: %w", err)
	}
	rule := netlink.NewRule()
	rule.IifName, rule.Table, rule.Priority = WorkloadTap, table, table
	if err := h.RuleAdd(rule); err != nil && !errors.Is(err, unix.EEXIST) {
		return fmt.Errorf("add the workload's routing rule: %w", err)
	}
	return nil
}

// installRules has these applied to all that the namespace receives:
//
//	iifname != workload0  accept
//	ip saddr != GUEST     drop
//	ip daddr HOST         accept
//	meta l4proto tcp      tproxy to :53 accept
//	meta l4proto udp      tproxy to :53 accept
//	meta l4proto icmp     drop    # or the namespace would answer a ping for anyone
func installRules() error {
	return replaceChain(&nftables.Chain{Name: "divert", Hooknum: nftables.ChainHookPrerouting}, func(addRule func(...expr.Any)) {
		add := func(load expr.Any, op expr.CmpOp, value []byte, then ...expr.Any) {
			addRule(append([]expr.Any{load, &expr.Cmp{Op: op, Register: 1, Data: value}}, then...)...)
		}
		address := func(offset uint32) expr.Any {
			return &expr.Payload{DestRegister: 1, Base: expr.PayloadBaseNetworkHeader, Offset: offset, Len: 4}
		}
		const source, destination = 12, 16
		accept, drop := &expr.Verdict{Kind: expr.VerdictAccept}, &expr.Verdict{Kind: expr.VerdictDrop}
		transport := &expr.Meta{Key: expr.MetaKeyL4PROTO, Register: 1}

		add(&expr.Meta{Key: expr.MetaKeyIIFNAME, Register: 1}, expr.CmpOpNeq, []byte(WorkloadTap+"\x00"), accept)
		add(address(source), expr.CmpOpNeq, net.ParseIP(protocol.WorkloadLink.GuestIP).To4(), drop)
		add(address(destination), expr.CmpOpEq, Resolver.Addr().AsSlice(), accept)
		for _, number := range []byte{unix.IPPROTO_TCP, unix.IPPROTO_UDP} {
			add(transport, expr.CmpOpEq, []byte{number},
				&expr.Immediate{Register: 1, Data: binary.BigEndian.AppendUint16(nil, Resolver.Port())},
				&expr.TProxy{Family: unix.NFPROTO_IPV4, RegPort: 1}, accept)
		}
		add(transport, expr.CmpOpEq, []byte{unix.IPPROTO_ICMP}, drop)
	})
}

// replaceChain gives a chain of the calling thread's namespace the rules that fill adds, in one transaction.
func replaceChain(chain *nftables.Chain, fill func(add func(...expr.Any))) error {
	conn, err := nftables.New(nftables.AsLasting())
	if err != nil {
		return err
	}
	// The kernel takes milliseconds to close this socket, which a new VM need not wait for.
	defer func() { go conn.CloseLasting() }() //nolint:errcheck // nothing is left to do about it
	chain.Table = conn.AddTable(&nftables.Table{Name: "kiln", Family: nftables.TableFamilyIPv4})
	chain.Type, chain.Priority = nftables.ChainTypeFilter, nftables.ChainPriorityMangle
	conn.FlushChain(conn.AddChain(chain))
	fill(func(rule ...expr.Any) { conn.AddRule(&nftables.Rule{Table: chain.Table, Chain: chain, Exprs: rule}) })
	if err := conn.Flush(); err != nil {
		return fmt.Errorf("install the rules: %w", err)
	}
	return nil
}
