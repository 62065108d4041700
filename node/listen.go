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

func listen(u *undo.Stack, config Config) (l listeners, err error) {
	all := []struct {
		to            *net.Listener
		address, flag string
	}{
		{&l.main, config.Listen, "--listen"},
		{&l.operator, config.OperatorListen, "--operator-listen"},
		{&l.ingress, config.Ingress.Listen, "--ingress-listen"},
	}
	passed := slices.Clone(config.Sockets)
	for _, socket := range passed {
		u.Push(func() { _ = socket.Close() })
	}
	for _, wanted := range all {
		if i := slices.IndexFunc(passed, func(socket net.Listener) bool { return listensOn(socket, wanted.address) }); i >= 0 {
			*wanted.to = passed[i]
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
	for _, wanted := range all {
		if wanted.address == "" || *wanted.to != nil {
			continue
		}
		listener, err := net.Listen("tcp", wanted.address)
		if err != nil {
			return l, fmt.Errorf("%w; choose another address with %s", err, wanted.flag)
		}
		u.Push(func() { _ = listener.Close() })
		*wanted.to = listener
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

// inTheClear warns of what crosses the network, on a node without TLS.
func (l listeners) inTheClear() (warnings []string) {
	if !addressOf(l.main).IP.IsLoopback() || !l.forOperators().IP.IsLoopback() {
		warnings = append(warnings, "the API is open beyond this host without TLS, so keys travel in the clear; set [tls]")
	}
	if l.ingress != nil && !l.forPorts().IP.IsLoopback() {
		warnings = append(warnings, "sandboxes' ports are open beyond this host without TLS, so their tokens travel in the clear; set [tls]")
	}
	return warnings
}
