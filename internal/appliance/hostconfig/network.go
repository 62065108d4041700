package hostconfig

import (
	"errors"
	"fmt"
	"net/netip"
	"regexp"
	"slices"
	"strings"
)

// Network is the host's one uplink: ports, then perhaps a bond, then perhaps a VLAN.
// The zero value is DHCP on every wired port.
type Network struct {
	// Interfaces holds names, which may have wildcards, and MAC addresses.
	Interfaces []string `toml:"interfaces"`
	Bond       string   `toml:"bond"` // its mode
	VLAN       int      `toml:"vlan"`
	MTU        int      `toml:"mtu"`
	// Addresses take the place of DHCP. Gateways count only with them.
	Addresses []string `toml:"addresses"`
	Gateways  []string `toml:"gateways"`
	DNS       []string `toml:"dns"`
}

// The links that a config can add.
const (
	BondLink = "kiln-bond"
	VLANLink = "kiln-vlan"
)

var (
	bondModes        = []string{"802.3ad", "active-backup", "balance-alb", "balance-rr", "balance-tlb", "balance-xor"}
	interfacePattern = regexp.MustCompile(`^[A-Za-z0-9*?_.\[\]-]{1,127}$`)
)

func (n Network) check() error {
	for _, port := range n.Interfaces {
		if _, mac := parseMAC(port); !mac && !interfacePattern.MatchString(port) {
			return fmt.Errorf(`network.interfaces: %.80q is neither a name, like "eno1" or "enp*", nor a MAC address`, port)
		}
	}
	switch {
	case n.Bond != "" && !slices.Contains(bondModes, n.Bond):
		return fmt.Errorf("network.bond: there is no mode %.80q; choose from %s", n.Bond, strings.Join(bondModes, ", "))
	case n.Bond != "" && len(n.Interfaces) == 0:
		return errors.New("network.bond needs network.interfaces, to say which ports it joins")
	case n.VLAN < 0 || n.VLAN > 4094:
		return fmt.Errorf("network.vlan is 1 to 4094, not %d", n.VLAN)
	case n.MTU != 0 && (n.MTU < 1280 || n.MTU > 65535):
		return fmt.Errorf("network.mtu is 1280 to 65535, not %d", n.MTU)
	case n.Bond == "" && (n.VLAN != 0 || len(n.Addresses) > 0) && len(n.Interfaces) != 1:
		return errors.New("a static address or a VLAN needs one port: name exactly one in network.interfaces, or join several with network.bond")
	}
	for _, server := range n.DNS {
		if ip, err := netip.ParseAddr(server); err != nil || ip.Zone() != "" {
			return fmt.Errorf("network.dns: %.80q is not an IP address", server)
		}
	}
	return n.checkAddresses()
}

func (n Network) checkAddresses() error {
	var subnets []netip.Prefix
	for _, address := range n.Addresses {
		subnet, err := netip.ParsePrefix(address)
		if err != nil || !subnet.Addr().IsGlobalUnicast() {
			return fmt.Errorf(`network.addresses: %.80q is not a host's address with its prefix length, like "192.0.2.10/24"`, address)
		}
		subnets = append(subnets, subnet)
	}
	for _, gateway := range n.Gateways {
		ip, err := netip.ParseAddr(gateway)
		if err != nil || ip.Zone() != "" {
			return fmt.Errorf("network.gateways: %.80q is not an IP address", gateway)
		}
		reachable := ip.Is6() && ip.IsLinkLocalUnicast() || slices.ContainsFunc(subnets, func(s netip.Prefix) bool { return s.Contains(ip) })
		if subnets != nil && !reachable {
			return fmt.Errorf("network.gateways: %s is in none of the subnets of network.addresses", ip)
		}
	}
	return nil
}

// uniqueValues lists what no two machines may share.
func (n Network) uniqueValues() (uniqueValues []string) {
	for _, address := range n.Addresses {
		uniqueValues = append(uniqueValues, "the address "+netip.MustParsePrefix(address).Addr().String())
	}
	return uniqueValues
}

// NetworkDir is where networkd reads what Files renders.
const NetworkDir = "/run/systemd/network"

// NetworkFiles matches the names of those files.
const NetworkFiles = "50-kiln-*"

// wired matches every physical Ethernet port.
const wired = "Type=ether\nKind=!*\n"

// Files renders networkd's files, by name. networkd gives a link the first, by name,
// that matches it.
func (n Network) Files() map[string]string {
	files := map[string]string{}
	// Each layer carries the one above it, and the top one has the addresses.
	above := n.addressing()
	carry := func(setting string) string {
		return "\n[Link]\nRequiredForOnline=no\n" + n.mtu() + "\n[Network]\n" + setting + "\nLinkLocalAddressing=no\nIPv6AcceptRA=no\n"
	}
	if n.VLAN != 0 {
		files["50-kiln-vlan.netdev"] = fmt.Sprintf("[NetDev]\nName=%s\nKind=vlan\n\n[VLAN]\nId=%d\n", VLANLink, n.VLAN)
		files["50-kiln-vlan.network"] = "[Match]\nName=" + VLANLink + "\n" + above
		above = carry("VLAN=" + VLANLink)
	}
	if n.Bond != "" {
		// The bond takes its first port's MAC address, which a DHCP server may know.
		files["50-kiln-bond.link"] = "[Match]\nOriginalName=" + BondLink + "\n\n[Link]\nMACAddressPolicy=none\n"
		files["50-kiln-bond.netdev"] = fmt.Sprintf("[NetDev]\nName=%s\nKind=bond\nMACAddress=none\n\n[Bond]\nMode=%s\nMIIMonitorSec=100ms\n", BondLink, n.Bond)
		if n.Bond == "802.3ad" {
			files["50-kiln-bond.netdev"] += "LACPTransmitRate=fast\nTransmitHashPolicy=layer3+4\n"
		}
		files["50-kiln-bond.network"] = "[Match]\nName=" + BondLink + "\n" + above
		above = carry("Bond=" + BondLink)
	}
	if len(n.Interfaces) == 0 {
		files["50-kiln-port.network"] = "[Match]\n" + wired + above
		return files
	}
	for i, port := range n.Interfaces {
		match := "Name=" + port
		if mac, ok := parseMAC(port); ok {
			match = "PermanentMACAddress=" + mac
		}
		files[fmt.Sprintf("50-kiln-port%d.network", i)] = "[Match]\n" + wired + match + "\n" + above
	}
	files["50-kiln-unused.network"] = "[Match]\n" + wired + "\n[Link]\nActivationPolicy=down\n"
	return files
}

func (n Network) mtu() string {
	if n.MTU == 0 {
		return ""
	}
	return fmt.Sprintf("MTUBytes=%d\n", n.MTU)
}

func (n Network) addressing() string {
	text := "\n[Link]\nRequiredForOnline=routable\n" + n.mtu() + "\n[Network]\n" + lines("DNS=", n.DNS)
	if len(n.Addresses) > 0 {
		return text + lines("Address=", n.Addresses) + lines("Gateway=", n.Gateways) + "IPv6AcceptRA=no\n"
	}
	// The host sets its name itself, since networkd could do so only through polkit.
	text += "DHCP=yes\n\n[DHCPv4]\nClientIdentifier=mac\nUseHostname=no\nUseDomains=yes\n"
	if len(n.DNS) > 0 {
		text += "UseDNS=no\n"
	}
	return text
}

func lines(prefix string, values []string) string {
	var text strings.Builder
	for _, value := range values {
		text.WriteString(prefix + strings.TrimSpace(value) + "\n")
	}
	return text.String()
}
