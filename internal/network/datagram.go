package network

import (
	"context"
	"encoding/binary"
	"errors"
	"net"
	"net/netip"

	"golang.org/x/net/icmp"
	"golang.org/x/net/ipv4"
	"golang.org/x/sys/unix"
)

// A Path is the two ends of a guest's datagram.
type Path struct{ Guest, Remote netip.AddrPort }

// Await waits until Receive has a datagram, or the diversion is closed.
func (d *Diversion) Await() {
	if raw, err := d.udp.SyscallConn(); err == nil {
		_ = raw.Read(func(fd uintptr) bool {
			_, _, err := unix.Recvfrom(int(fd), nil, unix.MSG_PEEK)
			return !errors.Is(err, unix.EAGAIN)
		})
	}
}

// Receive waits for the workload's next datagram.
func (d *Diversion) Receive(p []byte) (n int, path Path, err error) {
	control := make([]byte, unix.CmsgSpace(unix.SizeofSockaddrInet4))
	n, length, _, from, err := d.udp.ReadMsgUDPAddrPort(p, control)
	if err != nil {
		return 0, path, err
	}
	header, data, _, err := unix.ParseOneSocketControlMessage(control[:length])
	if err != nil {
		return 0, path, err
	}
	to, err := unix.ParseOrigDstAddr(&unix.SocketControlMessage{Header: header, Data: data})
	if to, ok := to.(*unix.SockaddrInet4); ok {
		path = Path{from, netip.AddrPortFrom(netip.AddrFrom4(to.Addr), uint16(to.Port))}
	}
	return n, path, err
}

// AnswerDNS sends a datagram back along a path whose remote port is 53.
func (d *Diversion) AnswerDNS(p []byte, path Path) error {
	_, _, err := d.udp.WriteMsgUDPAddrPort(p, unix.PktInfo4(&unix.Inet4Pktinfo{Spec_dst: path.Remote.Addr().As4()}), path.Guest)
	return err
}

// SendAs opens a socket whose datagrams reach the guest as if from remote. It receives
// nothing: the guest's own still go to Receive.
func (d *Diversion) SendAs(remote netip.AddrPort) (*net.UDPConn, error) {
	var conn net.PacketConn
	err := d.ns.Do(func() (err error) {
		conn, err = transparent().ListenPacket(context.Background(), "udp4", remote.String())
		return err
	})
	if err != nil {
		return nil, err
	}
	return conn.(*net.UDPConn), nil
}

// Prohibit tells the guest that a path is closed, so that it need not wait for an answer.
func (d *Diversion) Prohibit(path Path) error {
	// The guest finds its socket by the headers that the message quotes.
	quoted, err := (&ipv4.Header{
		Version: ipv4.Version, Len: ipv4.HeaderLen, TotalLen: ipv4.HeaderLen + 8, Protocol: unix.IPPROTO_UDP,
		Src: path.Guest.Addr().AsSlice(), Dst: path.Remote.Addr().AsSlice(),
	}).Marshal()
	if err != nil {
		return err
	}
	for _, word := range []uint16{path.Guest.Port(), path.Remote.Port(), 8, 0} {
		quoted = binary.BigEndian.AppendUint16(quoted, word)
	}
	const administrativelyProhibited = 13
	message, err := (&icmp.Message{
		Type: ipv4.ICMPTypeDestinationUnreachable, Code: administrativelyProhibited, Body: &icmp.DstUnreach{Data: quoted},
	}).Marshal(nil)
	if err != nil {
		return err
	}
	var conn net.Conn
	if err := d.ns.Do(func() (err error) {
		conn, err = net.DialIP("ip4:icmp", nil, &net.IPAddr{IP: path.Guest.Addr().AsSlice()})
		return err
	}); err != nil {
		return err
	}
	defer conn.Close()
	_, err = conn.Write(message)
	return err
}
