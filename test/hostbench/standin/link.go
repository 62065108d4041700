package main

import (
	"encoding/binary"

	"golang.org/x/sys/unix"
)

// The places of a frame's headers: virtio's, Ethernet's, IPv4's and TCP's.
const (
	ethernetAt   = 12
	ipAt         = ethernetAt + 14
	tcpAt        = ipAt + 20
	frameHeaders = tcpAt + 20
)

// TCP's flags.
const fin, syn, rst, ack = 0x01, 0x02, 0x04, 0x10

var wire = binary.BigEndian

// attachTap makes the calls that Firecracker does.
func attachTap(name string) int {
	fd, request := must(unix.Open("/dev/net/tun", unix.O_RDWR, 0)), must(unix.NewIfreq(name))
	request.SetUint16(unix.IFF_TAP | unix.IFF_NO_PI | unix.IFF_VNET_HDR)
	check(unix.IoctlIfreq(fd, unix.TUNSETIFF, request))
	check(unix.IoctlSetPointerInt(fd, unix.TUNSETVNETHDRSZ, ethernetAt))
	check(unix.IoctlSetInt(fd, unix.TUNSETOFFLOAD, unix.TUN_F_CSUM|unix.TUN_F_TSO4))
	return fd
}

// A link is as much of a TCP server as a tap needs, which loses and reorders nothing.
type link struct {
	tap     int
	conns   map[uint16]*conn // by the node's port
	answer  func(request) string
	dropSYN bool
}

type conn struct {
	sent, received uint32 // sequence numbers
	request        []byte
}

func (l *link) receive(frame []byte) {
	if len(frame) < frameHeaders || wire.Uint16(frame[ipAt-2:]) != unix.ETH_P_IP || frame[ipAt+9] != unix.IPPROTO_TCP {
		return
	}
	tcp := frame[tcpAt:]
	port, sequence, flags, data := wire.Uint16(tcp), wire.Uint32(tcp[4:]), tcp[13], tcp[tcp[12]>>4*4:]
	switch c := l.conns[port]; {
	case flags&syn != 0 && l.dropSYN:
		l.dropSYN = false
	case flags&syn != 0:
		l.conns[port] = &conn{sent: 1, received: sequence + 1}
		l.reply(frame, &conn{received: sequence + 1}, syn|ack, "")
	case c == nil:
	case flags&(fin|rst) != 0:
		delete(l.conns, port)
		if flags&rst == 0 {
			l.reply(frame, c, rst, "")
		}
	case len(data) > 0:
		if sequence == c.received {
			c.received, c.request = sequence+uint32(len(data)), append(c.request, data...)
		}
		var answer string
		if r, whole := parseRequest(c.request); whole {
			answer, c.request = l.answer(r), nil
		}
		l.reply(frame, c, ack, answer)
	}
}

// reply sends a segment back to where a frame came from.
func (l *link) reply(to []byte, c *conn, flags byte, data string) {
	frame := append(make([]byte, frameHeaders), data...)
	swap := func(at, size int) {
		copy(frame[at:], to[at+size:at+2*size])
		copy(frame[at+size:], to[at:at+size])
	}
	swap(ethernetAt, 6)
	swap(ipAt+12, 4)
	swap(tcpAt, 2)
	// The host takes TCP's checksum on trust, if virtio's header says where it would go.
	frame[0], frame[6], frame[8] = unix.VIRTIO_NET_HDR_F_NEEDS_CSUM, tcpAt-ethernetAt, 16
	wire.PutUint16(frame[ipAt-2:], unix.ETH_P_IP)

	ip, tcp := frame[ipAt:tcpAt], frame[tcpAt:]
	ip[0], ip[8], ip[9] = 0x45, 64, unix.IPPROTO_TCP
	wire.PutUint16(ip[2:], uint16(len(frame)-ipAt))
	var sum uint32
	for i := 0; i < len(ip); i += 2 {
		sum += uint32(wire.Uint16(ip[i:]))
	}
	wire.PutUint16(ip[10:], ^uint16(sum%0xffff))

	wire.PutUint32(tcp[4:], c.sent)
	wire.PutUint32(tcp[8:], c.received)
	tcp[12], tcp[13] = 5<<4, flags
	wire.PutUint16(tcp[14:], 0xffff)
	must(unix.Write(l.tap, frame))
	c.sent += uint32(len(data))
}
