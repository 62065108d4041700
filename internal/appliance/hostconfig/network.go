package hostconfig

import (
	"cmp"
	"fmt"
	"maps"
	"net/netip"
	"regexp"
	"slices"
	"strconv"
	"strings"
)

// Networks are all of a host's uplinks. The zero value is DHCP on every wired port.
type Networks struct {
	// Network is the main one, whose default route comes first.
	Network Network            `toml:"network"`
	Uplinks map[string]Network `toml:"uplinks,omitempty"`
}

// A Network is one uplink: ports, then perhaps a bond, then perhaps a VLAN.
type Network struct {
	// Interfaces holds names, which may have wildcards, and MAC addresses. A further uplink
	// with none is a VLAN on the main one's port or bond.
	Interfaces []string `toml:"interfaces"`
	Bond       string   `toml:"bond"` // its mode
	VLAN       int      `toml:"vlan"`
	MTU        int      `toml:"mtu"`
	// Addresses take the place of DHCP. Gateways count only with them.
	Addresses []string `toml:"addresses"`
	Gateways  []string `toml:"gateways"`
	// OnLink allows gateways outside the subnets of Addresses.
	OnLink bool     `toml:"on_link,omitempty"`
	Routes []Route  `toml:"routes,omitempty"`
	DNS    []string `toml:"dns"`
}

// A Route leads to a subnet through a gateway.
type Route struct {
	To  string `toml:"to"`
	Via string `toml:"via"`
}

var (
	bondModes        = []string{"802.3ad", "active-backup", "balance-alb", "balance-rr", "balance-tlb", "balance-xor"}
	interfacePattern = regexp.MustCompile(`^[A-Za-z0-9*?_.\[\]-]{1,127}$`)
	// uplinkPattern leaves room in a link's name, which has 15 characters at most.
	uplinkPattern = regexp.MustCompile(`^[a-z][a-z0-9]{0,9}$`)
)

func (all Networks) names() []string { return slices.Sorted(maps.Keys(all.Uplinks)) }

func (all Networks) check() error {
	err, owners := all.Network.check("network"), map[string]string{}
	for _, claim := range all.Network.claims(true) {
		owners[claim] = "network"
	}
	for _, name := range all.names() {
		n, table := all.Uplinks[name], "uplinks."+name
		if !uplinkPattern.MatchString(name) {
			return fmt.Errorf("uplinks: %.80q cannot name one; use up to 10 small letters and digits", name)
		}
		err = cmp.Or(err, n.checkBeside(all.Network, table))
		for _, claim := range n.claims(len(n.Interfaces) == 0) {
			if other, taken := owners[claim]; taken && other != table {
				return cmp.Or(err, fmt.Errorf("%s and %s both have %.80s", other, table, claim))
			}
			owners[claim] = table
		}
	}
	return err
}

// claims lists what no two uplinks may share: ports, and VLANs on the main one's.
func (n Network) claims(onMain bool) (claims []string) {
	for _, port := range n.Interfaces {
		claims = append(claims, "the port "+canonical(port))
	}
	if onMain {
		claims = append(claims, fmt.Sprint("the VLAN ", n.VLAN))
	}
	return claims
}

// checkBeside is check for a further uplink.
func (n Network) checkBeside(main Network, table string) error {
	switch {
	case len(n.Interfaces) > 0:
	case n.VLAN == 0 || n.Bond != "":
		return fmt.Errorf("%s needs interfaces of its own, or else a vlan on those of [network]", table)
	case main.Bond == "" && len(main.Interfaces) != 1:
		return fmt.Errorf("%s is a VLAN on the port of [network]: name exactly one in network.interfaces, or join several with network.bond", table)
	default:
		n.Interfaces, n.Bond = main.Interfaces, main.Bond
	}
	return n.check(table)
}

// check names each fault by its key, below that of the uplink's table.
func (n Network) check(table string) error {
	for _, port := range n.Interfaces {
		if _, mac := parseMAC(port); !mac && !interfacePattern.MatchString(port) {
			return fmt.Errorf(`%s.interfaces: %.80q is neither a name, like "eno1" or "enp*", nor a MAC address`, table, port)
		}
	}
	switch {
	case n.Bond != "" && !slices.Contains(bondModes, n.Bond):
		return fmt.Errorf("%s.bond: there is no mode %.80q; choose from %s", table, n.Bond, strings.Join(bondModes, ", "))
	case n.Bond != "" && len(n.Interfaces) == 0:
		return fmt.Errorf("%s.bond needs %[1]s.interfaces, to say which ports it joins", table)
	case n.VLAN < 0 || n.VLAN > 4094:
		return fmt.Errorf("%s.vlan is 1 to 4094, not %d", table, n.VLAN)
	case n.MTU != 0 && (n.MTU < 1280 || n.MTU > 65535):
		return fmt.Errorf("%s.mtu is 1280 to 65535, not %d", table, n.MTU)
	case n.Bond == "" && (n.VLAN != 0 || len(n.Addresses) > 0) && len(n.Interfaces) != 1:
		return fmt.Errorf("a static address or a VLAN needs one port: name exactly one in %s.interfaces, or join several with %[1]s.bond", table)
	}
	for _, server := range n.DNS {
		if ip, err := netip.ParseAddr(server); err != nil || ip.Zone() != "" {
			return fmt.Errorf("%s.dns: %.80q is not an IP address", table, server)
		}
	}
	for _, address := range n.Addresses {
		if subnet, err := netip.ParsePrefix(address); err != nil || !subnet.Addr().IsGlobalUnicast() {
			return fmt.Errorf(`%s.addresses: %.80q is not a host's address with its prefix length, like "192.0.2.10/24"`, table, address)
		}
	}
	return n.checkRoutes(table)
}

func (n Network) checkRoutes(table string) error {
	for _, gateway := range n.Gateways {
		if err := n.checkGateway(gateway); err != nil {
			return fmt.Errorf("%s.gateways: %w", table, err)
		}
	}
	for _, route := range n.Routes {
		to, err := netip.ParsePrefix(route.To)
		if err != nil || to != to.Masked() {
			return fmt.Errorf(`%s.routes: to = %.80q is not a subnet, like "198.51.100.0/24"`, table, route.To)
		}
		if err := n.checkGateway(route.Via); err != nil {
			return fmt.Errorf("%s.routes: via: %w", table, err)
		}
		if netip.MustParseAddr(route.Via).Is4() != to.Addr().Is4() {
			return fmt.Errorf("%s.routes: of %s and %s, one is IPv4 and the other IPv6", table, route.To, route.Via)
		}
	}
	return nil
}

// checkGateway takes one that is outside the subnets for a slip, unless the config says that it
// is not, or an address has no subnet round it.
func (n Network) checkGateway(gateway string) error {
	ip, err := netip.ParseAddr(gateway)
	if err != nil || ip.Zone() != "" {
		return fmt.Errorf("%.80q is not an IP address", gateway)
	}
	alone := slices.ContainsFunc(n.subnets(), func(s netip.Prefix) bool { return s.IsSingleIP() && s.Addr().Is4() == ip.Is4() })
	if n.isOutside(ip) && !n.OnLink && !alone {
		return fmt.Errorf("%s is in none of the subnets of the addresses; if it is on the link all the same, add on_link = true", ip)
	}
	return nil
}

func (n Network) subnets() (subnets []netip.Prefix) {
	for _, address := range n.Addresses {
		subnets = append(subnets, netip.MustParsePrefix(address))
	}
	return subnets
}

func (n Network) isOutside(gateway netip.Addr) bool {
	inside := gateway.Is6() && gateway.IsLinkLocalUnicast() || slices.ContainsFunc(n.subnets(), func(s netip.Prefix) bool { return s.Contains(gateway) })
	return len(n.Addresses) > 0 && !inside
}

func (all Networks) staticAddresses() (addresses []string) {
	subnets := all.Network.subnets()
	for _, name := range all.names() {
		subnets = append(subnets, all.Uplinks[name].subnets()...)
	}
	for _, subnet := range subnets {
		addresses = append(addresses, subnet.Addr().String())
	}
	return addresses
}

// uniqueValues lists what no two machines may share.
func (all Networks) uniqueValues() (uniqueValues []string) {
	for _, address := range all.staticAddresses() {
		uniqueValues = append(uniqueValues, "the address "+address)
	}
	return uniqueValues
}

// HasBond reports whether Files depends on the machine's ports.
func (all Networks) HasBond() bool {
	return all.Network.Bond != "" || slices.ContainsFunc(all.names(), func(name string) bool { return all.Uplinks[name].Bond != "" })
}

// argumentPrefix begins the kernel's arguments that stand for the keys of [network].
const argumentPrefix = "kiln.network."

// NetworkOfArguments reads the network over which a config is to be fetched.
func NetworkOfArguments(arguments []string) (n Network, err error) {
	lists := map[string]*[]string{"interfaces": &n.Interfaces, "addresses": &n.Addresses, "gateways": &n.Gateways, "dns": &n.DNS}
	numbers := map[string]*int{"vlan": &n.VLAN, "mtu": &n.MTU}
	for _, argument := range arguments {
		setting, ours := strings.CutPrefix(argument, argumentPrefix)
		switch key, value, _ := strings.Cut(setting, "="); {
		case !ours:
		case lists[key] != nil:
			*lists[key] = strings.Split(value, ",")
		case numbers[key] != nil:
			*numbers[key], err = strconv.Atoi(value)
		case key == "on_link":
			n.OnLink, err = strconv.ParseBool(value)
		case key == "bond":
			n.Bond = value
		default:
			return Network{}, fmt.Errorf("there is no argument %.80q; after %s write interfaces, bond, vlan, mtu, addresses, gateways, on_link or dns", argument, argumentPrefix)
		}
		if err != nil {
			return Network{}, fmt.Errorf("the argument %.80q has no valid value", argument)
		}
	}
	return n, n.check(strings.TrimSuffix(argumentPrefix, "."))
}
