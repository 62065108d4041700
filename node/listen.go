package node

import (
	"cmp"
	"fmt"
	"net"
	"slices"

	"github.com/kilnvm/kiln/internal/undo"
)

// listeners are a node's addresses. The main one serves whatever has none of its own.
type listeners struct{ main, operator, ingress net.Listener }

// An addressSetting is a key of the config that holds an address to listen on, or nothing.
type addressSetting struct {
	value     *string
	key, flag string
}

// addresses lists them in the order of the fields of listeners.
func (c *Config) addresses() [3]addressSetting {
	return [3]addressSetting{
		{&c.Listen, "listen", "--listen"},
		{&c.OperatorListen, "operator_listen", "--operator-listen"},
		{&c.Ingress.Listen, "ingress.listen", "--ingress-listen"},
	}
}

// resolveAddresses looks host names up once, so that the node listens on the very
// addresses by which it was judged.
func (c *Config) resolveAddresses() error {
	for _, setting := range c.addresses() {
		if *setting.value == "" {
			continue
		}
		address, err := net.ResolveTCPAddr("tcp", *setting.value)
		if err != nil {
			return fmt.Errorf("%s: %w; choose another address with %s", setting.key, err, setting.flag)
		}
		*setting.value = address.String()
	}
	return nil
}

func listen(u *undo.Stack, config Config) (l listeners, err error) {
	all, to := config.addresses(), [3]*net.Listener{&l.main, &l.operator, &l.ingress}
	passed := slices.Clone(config.Sockets)
	for _, socket := range passed {
		u.Push(func() { _ = socket.Close() })
	}
	for n, wanted := range all {
		if i := slices.IndexFunc(passed, func(socket net.Listener) bool { return listensOn(socket, *wanted.value) }); i >= 0 {
			*to[n] = passed[i]
			passed = slices.Delete(passed, i, i+1)
		}
	}
	if l.main == nil && len(passed) > 0 && config.Listen == DefaultConfig().Listen {
		l.main, passed = passed[0], passed[1:]
	}
	if len(passed) > 0 {
		return l, fmt.Errorf("systemd listens for the node on %s, which is none of listen (%s), operator_listen and ingress.listen; "+
			"make them agree with `systemctl edit kiln.socket`", passed[0].Addr(), config.Listen)
	}
	for n, wanted := range all {
		if *wanted.value == "" || *to[n] != nil {
			continue
		}
		listener, err := net.Listen("tcp", *wanted.value)
		if err != nil {
			return l, fmt.Errorf("%w; choose another address with %s", err, wanted.flag)
		}
		u.Push(func() { _ = listener.Close() })
		*to[n] = listener
	}
	return l, nil
}

// listensOn takes ":7070", "0.0.0.0:7070" and "[::]:7070" for one address, as net.Listen does.
func listensOn(socket net.Listener, address string) bool {
	want, err := net.ResolveTCPAddr("tcp", address)
	if err != nil {
		return false
	}
	has := addressOf(socket)
	return want.Port == has.Port && (want.IP.Equal(has.IP) || has.IP.IsUnspecified() && (want.IP == nil || want.IP.IsUnspecified()))
}

func (l listeners) forOperators() *net.TCPAddr { return addressOf(cmp.Or(l.operator, l.main)) }

func (l listeners) forPorts() *net.TCPAddr { return addressOf(cmp.Or(l.ingress, l.main)) }

func addressOf(listener net.Listener) *net.TCPAddr { return listener.Addr().(*net.TCPAddr) }
