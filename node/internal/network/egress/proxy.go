package egress

import (
	"cmp"
	"context"
	"crypto/tls"
	"crypto/x509"
	"errors"
	"fmt"
	"net"
	"strconv"

	"golang.org/x/net/proxy"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/network/egress/policy"
	"github.com/kilnvm/kiln/node/internal/network/egress/upstream"
)

// CheckProxy says what is wrong with a sandbox's own proxy. The node dials it, so the
// operator's ceiling holds for it, but the sandbox's policy does not.
func (s *Service) CheckProxy(ctx context.Context, tenant string, p api.Proxy) error {
	_, err := proxyTLS(p)
	switch _, port, _ := net.SplitHostPort(p.Address); {
	case port == "":
		err = fmt.Errorf("%.80q is not HOST:PORT", p.Address)
	case len(p.Username) > 255 || len(p.Password) > 255 || p.Username == "" && p.Password != "":
		err = errors.New("a user name and a password have up to 255 bytes each, and a password needs a user name")
	case err == nil:
		_, err = s.proxyAddresses(ctx, tenant, p)
	}
	if err != nil {
		return api.Errorf(api.CodeInvalidRequest, "proxy: %v", err)
	}
	return nil
}

// proxyTLS returns nil for a proxy that speaks none.
func proxyTLS(p api.Proxy) (*tls.Config, error) {
	if !p.TLS {
		if p.ServerName != "" || p.CA != "" {
			return nil, errors.New("a server name and a CA are for a proxy with TLS")
		}
		return nil, nil
	}
	host, _, _ := net.SplitHostPort(p.Address)
	config := &tls.Config{ServerName: cmp.Or(p.ServerName, host)}
	if p.CA != "" {
		if config.RootCAs = x509.NewCertPool(); !config.RootCAs.AppendCertsFromPEM([]byte(p.CA)) {
			return nil, errors.New("its CA is no certificate in PEM")
		}
	}
	return config, nil
}

// proxyAddresses returns those of a proxy's that the ceiling admits, of which there is at least one.
func (s *Service) proxyAddresses(ctx context.Context, tenant string, p api.Proxy) (admitted []policy.Destination, err error) {
	to, err := policy.ParseDestination("tcp://" + p.Address)
	if err != nil {
		return nil, err
	}
	ceiling, err := s.ceiling.Compile(nil)
	if err != nil {
		return nil, err
	}
	why := ceiling.Check(to).Refusal
	if why != "" {
		return nil, refusal(why)
	}
	candidates, err := s.candidates(ctx, tenant, to)
	for _, to := range candidates {
		if why = ceiling.Check(to).Refusal; why == "" {
			admitted = append(admitted, to)
		}
	}
	if err == nil && admitted == nil {
		err = refusal(why)
	}
	return admitted, err
}

// dialByProxy is dial for a destination that has been admitted. It never goes round the proxy.
func (f *flow) dialByProxy(ctx context.Context, p api.Proxy, to policy.Destination) (conn net.Conn, err error) {
	defer func() {
		d := decisionOn(to)
		if d.Allowed = true; err != nil {
			err = fmt.Errorf("the sandbox's proxy: %w", err)
			d.Reason = err.Error()
		}
		f.logAlways(d)
	}()
	addresses, err := f.proxyAddresses(ctx, f.guest.Tenant, p)
	for i, address := range addresses {
		if conn, err = f.attempt(ctx, address, i == len(addresses)-1); err == nil {
			break
		}
	}
	if err != nil {
		return nil, err
	}
	plain := conn
	stop := context.AfterFunc(ctx, func() { _ = plain.Close() })
	if config, _ := proxyTLS(p); config != nil { // CheckProxy has seen its error
		conn = tls.Client(plain, config)
	}
	var login *proxy.Auth
	if p.Username != "" {
		login = &proxy.Auth{User: p.Username, Password: p.Password}
	}
	err = upstream.Socks(conn, login, net.JoinHostPort(cmp.Or(to.Name, to.Addr.String()), strconv.Itoa(int(to.Port))))
	if !stop() {
		err = ctx.Err()
	}
	if err != nil {
		_ = plain.Close()
		return nil, err
	}
	return conn, nil
}

// setProxy ends the flows that began under another.
func (l *link) setProxy(p *api.Proxy) {
	if old := l.proxy.Swap(p); old != p && (old == nil || p == nil || *old != *p) {
		l.cut()
	}
}
