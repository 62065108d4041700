package node

import (
	"fmt"
	"net"
)

// beyondLoopback names an address of the node's that other hosts can reach, if it has one.
func (c Config) beyondLoopback() string {
	for _, socket := range c.Sockets {
		if address := addressOf(socket); !address.IP.IsLoopback() {
			return fmt.Sprintf("systemd's socket (%s)", address)
		}
	}
	for _, setting := range c.addresses() {
		// resolveAddresses has left no name to look up.
		if host, _, err := net.SplitHostPort(*setting.value); err == nil && !net.ParseIP(host).IsLoopback() {
			return fmt.Sprintf("%s (%s)", setting.key, *setting.value)
		}
	}
	return ""
}

// checkPlainHTTP refuses to let keys and tokens cross a network in the clear unasked.
func (c Config) checkPlainHTTP() error {
	address := c.beyondLoopback()
	if address == "" || c.TLS.Certificate != "" || c.TLS.PlainHTTP {
		return nil
	}
	return fmt.Errorf("%s is open beyond this host without TLS, so keys and tokens would travel in the clear; "+
		"set certificate and key under [tls] in the node's config, or, if a proxy in front has TLS, add the line `plain_http = true` there", address)
}

// whyNoFallback says why the emulator, which is no security boundary, may not stand in
// for Firecracker unasked. It is empty for a lone node on loopback.
func (c Config) whyNoFallback() string {
	if c.Cluster.Gossip != "" {
		return "this node is in a fleet"
	}
	if address := c.beyondLoopback(); address != "" {
		return address + " is open beyond this host"
	}
	return ""
}
