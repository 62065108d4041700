package hostconfig

import (
	"cmp"
	"net"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
)

// Machine is what tells one server of a rack from the others.
type Machine struct {
	Serial string   // empty if the firmware has none
	MACs   []string // of the physical ports, in the order of their names

	ports map[string]string // their names, by MAC address
}

// bmcDrivers serve the USB link by which a BMC talks to its host. That link leads to no network, and
// often has the same address in every server.
var bmcDrivers = []string{"cdc_eem", "cdc_ether", "cdc_ncm", "cdc_subset", "rndis_host"}

// firstPort returns the MAC address of the first of some ports that the machine has, or "".
func (m Machine) firstPort(ports []string) string {
	for _, port := range ports {
		for _, mac := range m.MACs {
			if named, _ := filepath.Match(port, m.ports[mac]); named || canonical(port) == mac {
				return mac
			}
		}
	}
	return ""
}

// unsetSerial matches what vendors leave in place of a serial number.
var unsetSerial = regexp.MustCompile(`(?i)^(0*|0123456789|none|n/a|not specified|not applicable|default string|system serial number|to be filled by o\.e\.m\.)$`)

// Identify reads the machine's identity from the sysfs below root.
func Identify(root string) (m Machine) {
	read := func(path ...string) string {
		content, _ := os.ReadFile(filepath.Join(path...))
		return strings.TrimSpace(string(content))
	}
	if serial := read(root, "sys/class/dmi/id/product_serial"); !unsetSerial.MatchString(serial) {
		m.Serial = serial
	}
	m.ports = map[string]string{}
	devices, _ := filepath.Glob(filepath.Join(root, "sys/class/net/*/device"))
	for _, device := range devices {
		port := filepath.Dir(device)
		if driver, _ := os.Readlink(device + "/driver"); slices.Contains(bmcDrivers, filepath.Base(driver)) {
			continue
		}
		// A bond gives its ports one address.
		if mac := cmp.Or(read(port, "bonding_slave/perm_hwaddr"), read(port, "address")); mac != "" {
			m.MACs, m.ports[mac] = append(m.MACs, mac), filepath.Base(port)
		}
	}
	return m
}

// canonical lets an id be written in any case, and a MAC address with hyphens too.
func canonical(id string) string {
	if mac, ok := parseMAC(id); ok {
		return mac
	}
	return strings.ToLower(strings.TrimSpace(id))
}

func parseMAC(text string) (string, bool) {
	mac, err := net.ParseMAC(text)
	return mac.String(), err == nil && len(mac) == 6 && strings.ContainsAny(text, ":-")
}

var notInName = regexp.MustCompile(`[^a-z0-9]+`)

// Expand replaces {serial} and {mac} with forms that fit a host name or a URL. The
// first MAC address stands in for a serial number that is missing.
func (m Machine) Expand(pattern string) string {
	mac := "unknown"
	if len(m.MACs) > 0 {
		mac = strings.ReplaceAll(m.MACs[0], ":", "")
	}
	serial := notInName.ReplaceAllString(strings.ToLower(m.Serial), "-")
	serial = strings.Trim(serial[:min(len(serial), longestSerial)], "-")
	return strings.NewReplacer("{serial}", cmp.Or(serial, mac), "{mac}", mac).Replace(pattern)
}

const longestSerial = 40
