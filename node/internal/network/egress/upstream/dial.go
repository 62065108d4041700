// Package upstream is the node's own way to the world: DNS servers, a source address,
// and perhaps a proxy. It applies no policy.
package upstream

import (
	"bufio"
	"bytes"
	"context"
	"encoding/base64"
	"errors"
	"fmt"
	"io"
	"net"
	"net/http"
	"net/netip"
	"net/url"
	"slices"
	"syscall"

	"golang.org/x/net/proxy"
	"golang.org/x/sys/unix"
)

// A Dialer connects to addresses, never to names: a proxy that resolved a name could
// reach an address that nobody had checked.
type Dialer struct {
	sources []netip.Addr
	proxy   *url.URL
	ports   *ports
}

// NewDialer takes at most one source address of each family, and a proxy's URL or "".
func NewDialer(sources []string, proxyURL string) (*Dialer, error) {
	ports, err := hostPorts()
	if err != nil {
		return nil, err
	}
	d := &Dialer{ports: ports}
	for _, source := range sources {
		addr, err := netip.ParseAddr(source)
		if err != nil || slices.ContainsFunc(d.sources, func(other netip.Addr) bool { return other.Is4() == addr.Is4() }) {
			return nil, fmt.Errorf("source: cannot use %q; give at most one IPv4 and one IPv6 address", source)
		}
		probe, err := net.ListenUDP("udp", &net.UDPAddr{IP: addr.AsSlice()})
		if err != nil {
			return nil, fmt.Errorf("source: %s is not one of this host's addresses: %w", addr, err)
		}
		_ = probe.Close()
		d.sources = append(d.sources, addr)
	}
	if proxyURL == "" {
		return d, nil
	}
	if d.proxy, err = url.Parse(proxyURL); err != nil || d.proxy.Port() == "" || d.proxy.Scheme != "socks5" && d.proxy.Scheme != "http" {
		// The URL is left out, since it may hold a password.
		return nil, errors.New("proxy: write socks5://[USER:PASSWORD@]HOST:PORT or http://[USER:PASSWORD@]HOST:PORT")
	}
	return d, nil
}

// Dial returns a *TCPConn if the network is "tcp". Its errors are fit for a guest to read.
func (d *Dialer) Dial(ctx context.Context, tenant, network string, to netip.AddrPort) (net.Conn, error) {
	if d.proxy == nil {
		conn, err := d.direct(ctx, tenant, network, to)
		return conn, withoutAddresses(err)
	}
	if network != "tcp" {
		return nil, errors.New("the node's upstream proxy carries no UDP")
	}
	conn, err := d.dialProxy(ctx, tenant)
	if err != nil {
		return nil, fmt.Errorf("the node's upstream proxy: %w", withoutAddresses(err))
	}
	stop := context.AfterFunc(ctx, func() { _ = conn.Close() })
	if d.proxy.Scheme == "socks5" {
		err = d.socks(conn, to)
	} else {
		err = d.connect(conn, to)
	}
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = conn.Close()
		return nil, fmt.Errorf("the node's upstream proxy: %w", withoutAddresses(err))
	}
	return conn, nil
}

func withoutAddresses(err error) error {
	if op, ok := errors.AsType[*net.OpError](err); ok {
		return withoutAddresses(op.Err)
	}
	if lookup, ok := errors.AsType[*net.DNSError](err); ok {
		return errors.New(lookup.Err)
	}
	return err
}

func (d *Dialer) direct(ctx context.Context, tenant, network string, to netip.AddrPort) (net.Conn, error) {
	var dialer net.Dialer
	if len(d.sources) > 0 {
		i := slices.IndexFunc(d.sources, func(source netip.Addr) bool { return source.Is4() == to.Addr().Is4() })
		if i < 0 {
			return nil, fmt.Errorf("the node has no source address from which to reach %s", to.Addr())
		}
		dialer.LocalAddr = &net.UDPAddr{IP: d.sources[i].AsSlice()}
		if network == "tcp" {
			dialer.LocalAddr = &net.TCPAddr{IP: d.sources[i].AsSlice()}
		}
	}
	if network == "tcp" {
		dialer.Control = func(_, _ string, raw syscall.RawConn) error {
			return raw.Control(func(fd uintptr) {
				// A source address must not limit the node to one connection for each port.
				_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_IP, unix.IP_BIND_ADDRESS_NO_PORT, 1)
				// What a slow server has not taken waits in the guest, not here.
				_ = unix.SetsockoptInt(int(fd), unix.IPPROTO_TCP, unix.TCP_NOTSENT_LOWAT, 256<<10)
			})
		}
	}
	return d.ports.dial(ctx, &dialer, tenant, network, to)
}

func (d *Dialer) dialProxy(ctx context.Context, tenant string) (conn net.Conn, err error) {
	addrs, err := net.DefaultResolver.LookupNetIP(ctx, "ip", d.proxy.Hostname())
	if err != nil {
		return nil, err
	}
	port, err := net.LookupPort("tcp", d.proxy.Port())
	if err != nil {
		return nil, err
	}
	for _, addr := range addrs {
		if conn, err = d.direct(ctx, tenant, "tcp", netip.AddrPortFrom(addr.Unmap(), uint16(port))); err == nil {
			break
		}
	}
	return conn, err
}

// dialled hands the SOCKS client a connection that is already open, which can then be
// spliced without the client's wrapper.
type dialled struct{ conn net.Conn }

func (d dialled) Dial(_, _ string) (net.Conn, error) { return d.conn, nil }

// Socks has the SOCKS5 server at the other end of conn connect it to an address. login may be nil.
func Socks(conn net.Conn, login *proxy.Auth, address string) error {
	client, err := proxy.SOCKS5("tcp", conn.RemoteAddr().String(), login, dialled{conn})
	if err == nil {
		_, err = client.Dial("tcp", address)
	}
	return withoutAddresses(err)
}

func (d *Dialer) socks(conn net.Conn, to netip.AddrPort) error {
	var login *proxy.Auth
	if user := d.proxy.User; user != nil {
		login = &proxy.Auth{User: user.Username()}
		login.Password, _ = user.Password()
	}
	return Socks(conn, login, to.String())
}

func (d *Dialer) connect(conn net.Conn, to netip.AddrPort) error {
	request := fmt.Sprintf("CONNECT %s HTTP/1.1\r\nHost: %[1]s\r\n", to)
	if user := d.proxy.User; user != nil {
		password, _ := user.Password()
		request += "Proxy-Authorization: Basic " + base64.StdEncoding.EncodeToString([]byte(user.Username()+":"+password)) + "\r\n"
	}
	if _, err := io.WriteString(conn, request+"\r\n"); err != nil {
		return err
	}
	// A server that speaks first may be right behind the header, so nothing is read ahead.
	var head []byte
	for next := make([]byte, 1); !bytes.HasSuffix(head, []byte("\r\n\r\n")) && len(head) < 16<<10; head = append(head, next[0]) {
		if _, err := io.ReadFull(conn, next); err != nil {
			return err
		}
	}
	reply, err := http.ReadResponse(bufio.NewReader(bytes.NewReader(head)), &http.Request{Method: http.MethodConnect})
	if err != nil {
		return err
	}
	defer reply.Body.Close()
	if reply.StatusCode/100 != 2 {
		return fmt.Errorf("it answered %d %s", reply.StatusCode, http.StatusText(reply.StatusCode))
	}
	return nil
}
