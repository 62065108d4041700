package sysinit

import (
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"runtime"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// setUpNetwork leaves the workload's link in the first network namespace, where
// every thread of the agent and so every command lives. The control link goes
// to a second one.
//
// The calling goroutine must be locked to its thread, and an error is fatal.
func (s *System) setUpNetwork() error {
	var control, workload int
	err := await(context.Background(), devicePatience, func() (err error) {
		if control, err = findLink(protocol.ControlLink); err == nil {
			workload, err = findLink(protocol.WorkloadLink)
		}
		return err
	})
	if err != nil {
		return err
	}
	first, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	defer first.Close()
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return fmt.Errorf("create a network namespace: %w", err)
	}
	second, err := os.Open("/proc/thread-self/ns/net")
	if err != nil {
		return err
	}
	s.controlNamespace = second

	if err := enter(first); err != nil {
		return err
	}
	if err := setLink(control, 0, attribute(unix.IFLA_NET_NS_FD, encode(uint32(second.Fd())))); err != nil {
		return fmt.Errorf("hide the control link: %w", err)
	}
	if err := configure(workload, "eth0", protocol.WorkloadLink); err != nil {
		return fmt.Errorf("eth0: %w", err)
	}

	if err := enter(second); err != nil {
		return err
	}
	if s.Listener, err = listenOnControlLink(); err != nil {
		return fmt.Errorf("the control link: %w", err)
	}
	return enter(first)
}

// OnControlLink runs f in the control link's namespace, to which the sockets and mounts that it
// makes on its own goroutine then belong.
func (s *System) OnControlLink(f func() error) error {
	runtime.LockOSThread()
	home, err := os.Open("/proc/thread-self/ns/net")
	if err == nil {
		defer home.Close()
		err = enter(s.controlNamespace)
	}
	if err != nil {
		runtime.UnlockOSThread()
		return err
	}
	if err = f(); enter(home) == nil { // or else the thread ends with its goroutine
		runtime.UnlockOSThread()
	}
	return err
}

func enter(namespace *os.File) error {
	return os.NewSyscallError("setns", unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNET))
}

func findLink(link protocol.Link) (int, error) {
	interfaces, err := net.Interfaces()
	if err != nil {
		return 0, err
	}
	for _, i := range interfaces {
		if i.HardwareAddr.String() == link.GuestMAC {
			return i.Index, nil
		}
	}
	return 0, fmt.Errorf("no interface has the address %s; the kernel must have virtio_net", link.GuestMAC)
}

func listenOnControlLink() (net.Listener, error) {
	index, err := findLink(protocol.ControlLink)
	if err != nil {
		return nil, err
	}
	// Listening comes first, so that the node's first call is never refused.
	// Keep-alive probes would wake an idle guest.
	config := net.ListenConfig{KeepAlive: -1}
	config.SetMultipathTCP(false)
	listener, err := config.Listen(context.Background(), "tcp4", ":"+strconv.Itoa(protocol.Port))
	if err != nil {
		return nil, err
	}
	// A restored guest meets a new peer, which may reuse the old one's ports.
	warn(sysctl("net/ipv4/tcp_max_tw_buckets", "0"))
	// A packet costs the same whatever its size, so TCP's making them small on a slow host slows it further.
	warn(sysctl("net/ipv4/tcp_min_tso_segs", "44"))
	return listener, configure(index, "control", protocol.ControlLink)
}

// configure brings a namespace's only link up so that it never speaks unasked: no IPv6, no ARP.
func configure(index int, name string, link protocol.Link) error {
	const loopback = 1
	if err := setLink(loopback, unix.IFF_UP); err != nil {
		return fmt.Errorf("bring loopback up: %w", err)
	}
	if err := setLink(index, 0, attribute(unix.IFLA_IFNAME, []byte(name+"\x00"))); err != nil {
		return fmt.Errorf("rename: %w", err)
	}
	if err := sysctl("net/ipv6/conf/"+name+"/disable_ipv6", "1"); err != nil && !errors.Is(err, os.ErrNotExist) {
		return err
	}
	address := net.ParseIP(link.GuestIP).To4()
	if err := create(unix.RTM_NEWADDR,
		encode(unix.IfAddrmsg{Family: unix.AF_INET, Prefixlen: protocol.PrefixLength, Index: uint32(index)}),
		attribute(unix.IFA_LOCAL, address), attribute(unix.IFA_ADDRESS, address)); err != nil {
		return fmt.Errorf("add the address: %w", err)
	}
	if err := setLink(index, unix.IFF_UP); err != nil {
		return fmt.Errorf("bring up: %w", err)
	}
	mac, err := net.ParseMAC(link.HostMAC)
	if err != nil {
		return err
	}
	if err := create(unix.RTM_NEWNEIGH,
		encode(unix.NdMsg{Family: unix.AF_INET, Ifindex: int32(index), State: unix.NUD_PERMANENT}),
		attribute(unix.NDA_DST, net.ParseIP(link.HostIP).To4()), attribute(unix.NDA_LLADDR, mac)); err != nil {
		return fmt.Errorf("add the neighbour: %w", err)
	}
	if err := create(unix.RTM_NEWROUTE,
		encode(unix.RtMsg{Family: unix.AF_INET, Table: unix.RT_TABLE_MAIN, Protocol: unix.RTPROT_BOOT, Type: unix.RTN_UNICAST}),
		attribute(unix.RTA_GATEWAY, net.ParseIP(link.HostIP).To4()), attribute(unix.RTA_OIF, encode(uint32(index)))); err != nil {
		return fmt.Errorf("add the default route: %w", err)
	}
	return nil
}

func setLink(index int, flags uint32, attributes ...[]byte) error {
	header := encode(unix.IfInfomsg{Index: int32(index), Flags: flags, Change: flags})
	_, err := netlink(unix.NETLINK_ROUTE, unix.RTM_SETLINK, 0, append([][]byte{header}, attributes...)...)
	return err
}

func create(kind uint16, parts ...[]byte) error {
	_, err := netlink(unix.NETLINK_ROUTE, kind, unix.NLM_F_CREATE|unix.NLM_F_REPLACE, parts...)
	return err
}
