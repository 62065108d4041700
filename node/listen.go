package node

import (
	"cmp"
	"fmt"
	"net"

	"github.com/kilnvm/kiln/internal/undo"
)

// listeners are a node's addresses. The main one serves whatever has none of its own.
type listeners struct{ main, operator, ingress net.Listener }

func listen(u *undo.Stack, config Config) (l listeners, err error) {
	for _, wanted := range []struct {
		to            *net.Listener
		address, flag string
	}{
		{&l.main, config.Listen, "--listen"},
		{&l.operator, config.OperatorListen, "--operator-listen"},
		{&l.ingress, config.Ingress.Listen, "--ingress-listen"},
	} {
		if wanted.address == "" {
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
