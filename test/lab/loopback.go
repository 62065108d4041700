package main

import (
	"fmt"
	"io"
	"net"
	"os"
	"strings"
)

// The lab has a network card only when --loopback is given. Its network is
// QEMU's own, in which relayAddress stands for this machine's 127.0.0.1.
const (
	labAddress   = "10.0.2.15/24"
	relayAddress = "10.0.2.100"
	// relayVerb is the first argument when QEMU runs this program as a relay.
	relayVerb = "relay-to-loopback"
)

func networkArgs(ports []uint16) []string {
	if len(ports) == 0 {
		return nil
	}
	// restrict=on drops every packet that no guestfwd rule names.
	var netdev strings.Builder
	netdev.WriteString("user,id=net,restrict=on,ipv6=off")
	for _, port := range ports {
		// A rule with a TCP target would carry one connection in all. With a
		// command, QEMU runs it anew for each.
		fmt.Fprintf(&netdev, ",guestfwd=tcp:%s:%d-cmd:/proc/%d/exe %s %d", relayAddress, port, os.Getpid(), relayVerb, port)
	}
	return []string{"-netdev", netdev.String(), "-device", "virtio-net-pci,netdev=net,romfile="}
}

// relay joins the lab's connection, which QEMU passes as standard input, to a
// port on this machine's loopback.
func relay(port string) error {
	lab, err := net.FileConn(os.Stdin)
	if err != nil {
		return err
	}
	defer lab.Close()
	server, err := net.Dial("tcp", net.JoinHostPort("127.0.0.1", port))
	if err != nil {
		return err
	}
	defer server.Close()
	go func() {
		_, _ = io.Copy(server, lab)
		_ = server.(*net.TCPConn).CloseWrite()
	}()
	_, err = io.Copy(lab, server)
	return err
}
