package hostconfig

import (
	"cmp"
	"fmt"
	"net/netip"
	"path"
	"strings"
)

// NetworkDir is where networkd reads what Files renders.
const NetworkDir = "/run/systemd/network"

// NetworkFiles matches those files.
const NetworkFiles = NetworkDir + "/50-kiln-*"

// physical matches every Ethernet port, and wired all of them but a BMC's.
const physical = "Type=ether\nKind=!*\n"

var wired = physical + "Driver=!" + strings.Join(bmcDrivers, " ") + "\n"

// An uplink is a Network with its place among the others.
type uplink struct {
	Network
	rank       int    // 0 for the main one
	prefix     string // of its files' names
	bond, vlan string // the names of the links that it may add
	riders     string // settings for the other uplinks' VLANs on its port or bond
}

// Files renders networkd's files, by path. networkd gives a link the first, by name, that
// matches it, so further uplinks get their ports before the main one's wildcards apply.
func (all Networks) Files(m Machine) map[string]string {
	files := map[string]string{}
	main := uplink{Network: all.Network, prefix: "50-kiln-", bond: "kiln-bond", vlan: "kiln-vlan"}
	for i, name := range all.names() {
		u := uplink{Network: all.Uplinks[name], rank: i + 1, prefix: "50-kiln-0-" + name + "-", bond: "bond-" + name, vlan: "vlan-" + name}
		if u.render(files, m); len(u.Interfaces) == 0 {
			main.riders += "VLAN=" + u.vlan + "\n"
		}
	}
	main.render(files, m)
	files[path.Join(NetworkDir, "50-kiln-unused.network")] = "[Match]\n" + physical + "\n[Link]\nActivationPolicy=down\n"
	return files
}

func (u uplink) render(files map[string]string, m Machine) {
	add := func(name, content string) { files[path.Join(NetworkDir, u.prefix+name)] = content }
	// Each layer carries the one above it, and the top one has the addresses.
	above := u.addressing()
	carry := func(setting string) string {
		return u.link("no") + setting + "\nLinkLocalAddressing=no\nIPv6AcceptRA=no\n"
	}
	if u.VLAN != 0 {
		add("vlan.netdev", fmt.Sprintf("[NetDev]\nName=%s\nKind=vlan\n\n[VLAN]\nId=%d\n", u.vlan, u.VLAN))
		add("vlan.network", "[Match]\nName="+u.vlan+"\n"+above)
		above = carry("VLAN=" + u.vlan)
	}
	if u.riders != "" {
		above += "\n[Network]\n" + u.riders
	}
	if u.Bond != "" {
		// Left to itself, a bond takes the address of whichever port joins first.
		bond := fmt.Sprintf("[NetDev]\nName=%s\nKind=bond\nMACAddress=%s\n\n[Bond]\nMode=%s\nMIIMonitorSec=100ms\n", u.bond, cmp.Or(m.firstPort(u.Interfaces), "none"), u.Bond)
		if u.Bond == "802.3ad" {
			bond += "LACPTransmitRate=fast\nTransmitHashPolicy=layer3+4\n"
		}
		add("bond.netdev", bond)
		add("bond.link", "[Match]\nOriginalName="+u.bond+"\n\n[Link]\nMACAddressPolicy=none\n")
		add("bond.network", "[Match]\nName="+u.bond+"\n"+above)
		above = carry("Bond=" + u.bond)
	}
	if len(u.Interfaces) == 0 && u.rank == 0 {
		add("port.network", "[Match]\n"+wired+above)
	}
	for i, port := range u.Interfaces {
		match := physical + "Name=" + port
		if mac, ok := parseMAC(port); ok {
			match = physical + "PermanentMACAddress=" + mac
		} else if strings.ContainsAny(port, "*?[") {
			match = wired + "Name=" + port
		}
		add(fmt.Sprintf("port%d.network", i), "[Match]\n"+match+"\n"+above)
	}
}

// link ends in the section [Network].
func (u uplink) link(requiredForOnline string) string {
	text := "\n[Link]\nRequiredForOnline=" + requiredForOnline + "\n"
	if u.MTU != 0 {
		text += fmt.Sprintf("MTUBytes=%d\n", u.MTU)
	}
	return text + "\n[Network]\n"
}

func (u uplink) addressing() string {
	text := u.link("routable")
	if u.rank > 0 {
		text = u.link("no")
	}
	text += lines("DNS=", u.DNS)
	metric := 1024 + u.rank
	if len(u.Addresses) > 0 {
		text += lines("Address=", u.Addresses) + "IPv6AcceptRA=no\n" + u.defaultRoutes(metric)
	} else {
		// The host sets its name itself, since networkd could do so only through polkit.
		text += fmt.Sprintf("DHCP=yes\n\n[IPv6AcceptRA]\nRouteMetric=%d\n\n[DHCPv4]\nRouteMetric=%[1]d\nClientIdentifier=mac\nUseHostname=no\nUseDomains=yes\n", metric)
		if len(u.DNS) > 0 {
			text += "UseDNS=no\n"
		}
	}
	for _, route := range u.Routes {
		text += u.route(route.Via, "Destination="+route.To)
	}
	return text
}

// defaultRoutes also has a further uplink answer through its own gateway, since another network
// may drop packets from its addresses. Routes that are not default ones still come first.
func (u uplink) defaultRoutes(metric int) (text string) {
	for _, gateway := range u.Gateways {
		text += u.route(gateway, fmt.Sprint("Metric=", metric))
	}
	if u.rank == 0 || len(u.Gateways) == 0 {
		return text
	}
	table := fmt.Sprint("Table=", metric)
	for _, gateway := range u.Gateways {
		text += u.route(gateway, table)
	}
	for _, subnet := range u.subnets() {
		rule := "\n[RoutingPolicyRule]\nFrom=" + subnet.Addr().String() + "\n"
		text += rule + "Priority=100\nTable=main\nSuppressPrefixLength=0\n" + rule + "Priority=101\n" + table + "\n"
	}
	return text
}

func (u uplink) route(gateway, setting string) string {
	return fmt.Sprintf("\n[Route]\nGateway=%s\nGatewayOnLink=%t\n%s\n", gateway, u.OnLink || u.isOutside(netip.MustParseAddr(gateway)), setting)
}

func lines(prefix string, values []string) string {
	var text strings.Builder
	for _, value := range values {
		text.WriteString(prefix + strings.TrimSpace(value) + "\n")
	}
	return text.String()
}
