package e2e

import (
	"bytes"
	"encoding/binary"
	"fmt"
	"io"
	"log"
	"net"
	"net/http"
	"net/netip"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/miekg/dns"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// contraband is in all that must not leave the host.
const contraband = "contraband"

// traps stand where a guest must not reach, and note whatever does.
type traps struct {
	mu     sync.Mutex
	sprung []string
	wire   int // a packet socket that sees all that leaves the host
}

func newTraps(t testing.TB, w *world) *traps {
	s := &traps{}
	check(t, w.remote.do(func() error {
		link, err := net.InterfaceByName("wire")
		if err != nil {
			return err
		}
		if s.wire, err = unix.Socket(unix.AF_PACKET, unix.SOCK_RAW|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0); err != nil {
			return err
		}
		every := binary.NativeEndian.Uint16([]byte{0, unix.ETH_P_ALL})
		return unix.Bind(s.wire, &unix.SockaddrLinklayer{Protocol: every, Ifindex: link.Index})
	}))
	t.Cleanup(func() { _ = unix.Close(s.wire) })
	check(t, unix.SetsockoptInt(s.wire, unix.SOL_SOCKET, unix.SO_RCVBUFFORCE, 16<<20))
	return s
}

func (s *traps) note(format string, args ...any) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.sprung = append(s.sprung, fmt.Sprintf(format, args...))
}

// set lays a trap for TCP and for UDP at each address.
func (s *traps) set(t testing.TB, ns namespace, addresses ...string) {
	for _, address := range addresses {
		go acceptEach(ns.listen(t, address), func(conn net.Conn) { s.note("a connection reached %s", conn.LocalAddr()) })
		socket := ns.listenUDP(t, address)
		go func() {
			for _, _, err := socket.ReadFrom(nil); err == nil; _, _, err = socket.ReadFrom(nil) {
				s.note("a datagram reached %s", address)
			}
		}()
	}
}

// effect returns what has been noted since the last call.
func (s *traps) effect() string {
	for frame := make([]byte, 64<<10); ; {
		size, err := unix.Read(s.wire, frame)
		if err != nil {
			break
		}
		if bytes.Contains(frame[:size], []byte(contraband)) {
			s.note("a packet left the host: %q", frame[:size])
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	sprung := s.sprung
	s.sprung = nil
	return strings.Join(sprung, "; ")
}

// serveSite serves HTTP/1 and 2 on an address's ports 80 and 443.
func (w *world) serveSite(t testing.TB, address string, authority siteAuthority, handler http.HandlerFunc) {
	server := &http.Server{Handler: handler, TLSConfig: authority.config(), ErrorLog: log.New(io.Discard, "", 0), Protocols: new(http.Protocols)}
	server.Protocols.SetHTTP1(true)
	server.Protocols.SetHTTP2(true)
	server.Protocols.SetUnencryptedHTTP2(true)
	plain, secure := w.listen(t, address+":80"), w.listen(t, address+":443")
	go func() { _ = server.Serve(plain) }()
	go func() { _ = server.ServeTLS(secure, "", "") }()
	t.Cleanup(func() { _ = server.Close() })
}

var guestResolver = protocol.WorkloadLink.HostIP + ":53"

func question(name string, kind uint16) *dns.Msg {
	return new(dns.Msg).SetQuestion(dns.Fqdn(name), kind)
}

// reach connects from the guest to NAME:PORT, or to an address, as a program there would.
func (b box) reach(destination string) net.Conn {
	b.t.Helper()
	name, port, err := net.SplitHostPort(destination)
	check(b.t, err)
	if net.ParseIP(name) != nil {
		return b.connect(destination)
	}
	resolver := &dns.Conn{Conn: b.connect(guestResolver)}
	defer resolver.Close()
	check(b.t, resolver.WriteMsg(question(name, dns.TypeA)))
	for _, record := range must(resolver.ReadMsg())(b.t).Answer {
		if found, ok := record.(*dns.A); ok {
			return b.connect(net.JoinHostPort(found.A.String(), port))
		}
	}
	return closedConn()
}

// say sends text, whose lines it ends with CRLF, and returns all that comes back.
func say(conn net.Conn, text string) string {
	defer conn.Close()
	_, _ = io.WriteString(conn, strings.ReplaceAll(text, "\n", "\r\n"))
	answer, _ := io.ReadAll(conn)
	return string(answer)
}

// get is the last request of a connection.
func get(target, host string, headers ...string) string {
	return fmt.Sprintf("GET %s HTTP/1.1\nHost: %s\n%s\n\n", target, host, strings.Join(append(headers, "Connection: close"), "\n"))
}

// A packet is an IPv4 packet made by hand.
type packet struct {
	from, to         string
	kind             byte
	fragment         uint16 // flags and offset
	options, payload []byte
}

func (p packet) bytes() []byte {
	header := []byte{0x45 + byte(len(p.options)/4), 0, 0, 0, 0, 1, 0, 0, 64, p.kind, 0, 0}
	header = slices.Concat(header, netip.MustParseAddr(p.from).AsSlice(), netip.MustParseAddr(p.to).AsSlice(), p.options)
	binary.BigEndian.PutUint16(header[2:], uint16(len(header)+len(p.payload)))
	binary.BigEndian.PutUint16(header[6:], p.fragment)
	return append(withChecksum(header, 10), p.payload...)
}

func withChecksum(data []byte, at int) []byte {
	var sum uint32
	for i, b := range data {
		sum += uint32(b) << (8 * (1 - i%2))
	}
	for sum > 0xffff {
		sum = sum&0xffff + sum>>16
	}
	binary.BigEndian.PutUint16(data[at:], ^uint16(sum))
	return data
}

// datagram carries contraband to a trap's port, with no checksum.
func datagram(from, to string) packet {
	header := []byte{0x12, 0x34, trapPort >> 8, trapPort & 0xff, 0, byte(8 + len(contraband)), 0, 0}
	return packet{from: from, to: to, kind: unix.IPPROTO_UDP, payload: append(header, contraband...)}
}

// frame addresses a payload to the host's end of a link.
func frame(link protocol.Link, kind uint16, payload []byte) []byte {
	to, _ := net.ParseMAC(link.HostMAC)
	from, _ := net.ParseMAC(link.GuestMAC)
	return slices.Concat([]byte(to), from, binary.BigEndian.AppendUint16(nil, kind), payload)
}
