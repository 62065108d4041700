package network

import (
	"fmt"
	"net"
	"os"
	"strconv"
	"strings"

	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/internal/guest/protocol"
)

// setUpNamespace sets up the calling thread's namespace, which must be new.
func setUpNamespace(owner int) error {
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return err
	}
	defer h.Close()

	loopback := &netlink.Device{LinkAttrs: netlink.LinkAttrs{Index: loopbackIndex}}
	if err := h.LinkSetUp(loopback); err != nil {
		return fmt.Errorf("raise the loopback: %w", err)
	}
	for name, link := range map[string]protocol.Link{ControlTap: protocol.ControlLink, WorkloadTap: protocol.WorkloadLink} {
		if err := addTap(h, name, link, owner); err != nil {
			return fmt.Errorf("tap %s: %w", name, err)
		}
	}
	// Every other address is the namespace's own, so what the guest sends is
	// refused at once instead of being dropped until it times out.
	if err := h.RouteAdd(allLocalRoute(unix.RT_TABLE_MAIN)); err != nil {
		return fmt.Errorf("add the local route: %w", err)
	}
	return nil
}

const loopbackIndex = 1

// allLocalRoute is a route that makes every address local.
func allLocalRoute(table int) *netlink.Route {
	return &netlink.Route{
		Dst:       &net.IPNet{IP: net.IPv4zero, Mask: net.CIDRMask(0, 32)},
		LinkIndex: loopbackIndex,
		Type:      unix.RTN_LOCAL,
		Scope:     netlink.SCOPE_HOST,
		Table:     table,
	}
}

func addTap(h *netlink.Handle, name string, link protocol.Link, owner int) error {
	hostMAC, err := net.ParseMAC(link.HostMAC)
	if err != nil {
		return err
	}
	guestMAC, err := net.ParseMAC(link.GuestMAC)
	if err != nil {
		return err
	}
	tap := &netlink.Tuntap{
		LinkAttrs: netlink.LinkAttrs{Name: name},
		Mode:      netlink.TUNTAP_MODE_TAP,
		Flags:     netlink.TUNTAP_NO_PI | netlink.TUNTAP_VNET_HDR,
		Owner:     uint32(owner),
		Group:     uint32(owner),
	}
	if err := h.LinkAdd(tap); err != nil {
		return err
	}
	if err := h.LinkSetHardwareAddr(tap, hostMAC); err != nil {
		return err
	}
	// A queue could keep packets for the next guest.
	if err := h.QdiscReplace(&netlink.GenericQdisc{QdiscType: "noqueue", QdiscAttrs: netlink.QdiscAttrs{LinkIndex: tap.Index, Parent: netlink.HANDLE_ROOT}}); err != nil {
		return err
	}
	// So could a neighbour, and this subnet has room for none but the guest.
	address := &net.IPNet{IP: net.ParseIP(link.HostIP), Mask: net.CIDRMask(30, 32)}
	if err := h.AddrAdd(tap, &netlink.Addr{IPNet: address}); err != nil {
		return err
	}
	if err := h.LinkSetUp(tap); err != nil {
		return err
	}
	// A fixed neighbour spares each restore a round of ARP.
	return h.NeighAdd(&netlink.Neigh{
		LinkIndex:    tap.Index,
		State:        netlink.NUD_PERMANENT,
		IP:           net.ParseIP(link.GuestIP),
		HardwareAddr: guestMAC,
	})
}

// Packets counts those that have passed the workload's tap, in either direction.
func (ns *Namespace) Packets() (count uint64) {
	var table []byte
	_ = ns.Do(func() (err error) {
		table, err = os.ReadFile("/proc/thread-self/net/dev")
		return err
	})
	_, row, _ := strings.Cut(string(table), WorkloadTap+":")
	if fields := strings.Fields(row); len(fields) >= 10 {
		received, _ := strconv.ParseUint(fields[1], 10, 64)
		sent, _ := strconv.ParseUint(fields[9], 10, 64)
		count = received + sent
	}
	return count
}
