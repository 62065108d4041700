package hostconfig

import (
	"errors"
	"maps"
	"reflect"
	"slices"
	"strings"
	"testing"

	"github.com/pelletier/go-toml/v2"

	"github.com/kilnvm/kiln/test/testenv"
)

var key = `operator_key_sha256 = "` + strings.Repeat("aB", 32) + "\"\n"

var rack = key + `hostname = "r1-{serial}"
time_servers = ["ntp.example", "192.0.2.123"]
ssh_keys = ["ssh-ed25519 AAAAC3NzaC1lZDI1NTE5AAAAIAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAAA ops"]

[network]
interfaces = ["eno1", "52-54-00-AA-00-02"]
bond = "802.3ad"
vlan = 100
mtu = 9000
gateways = ["192.0.2.1"]
dns = ["192.0.2.53"]

[files]
token = "s.secret"

[node]
store = "s3://bucket/rack1"
operator_listen = "192.0.2.10:7071"
[node.cluster]
join = ["192.0.2.10"]
secret_file = "/run/kiln/files/token"

[machines."CZ 001"]
network.addresses = ["192.0.2.10/24"]
node.cluster.zone = "a"

[machines."52:54:00:AA:00:03"]
hostname = "third"
`

func mustParse(t *testing.T, text string) *Rack {
	t.Helper()
	r, err := Parse("host.toml", []byte(text), nil)
	if err != nil {
		t.Fatal(err)
	}
	return r
}

func TestEachMachineGetsItsOwnSettingsOverTheRacks(t *testing.T) {
	r := mustParse(t, rack)
	for _, test := range []struct {
		machine   Machine
		hostname  string
		addresses int
	}{
		{Machine{Serial: "cz 001", MACs: []string{"52:54:00:aa:00:03"}}, "r1-cz-001", 1},
		{Machine{Serial: "other", MACs: []string{"52:54:00:aa:00:09", "52:54:00:aa:00:03"}}, "third", 0},
		{Machine{MACs: []string{"52:54:00:aa:00:09"}}, "r1-525400aa0009", 0},
		{Machine{Serial: "../\n" + strings.Repeat("x", 99)}, "r1-" + strings.Repeat("x", 39), 0},
	} {
		c := r.For(test.machine)
		if name := test.machine.Expand(c.Hostname); name != test.hostname || len(c.Network.Addresses) != test.addresses || c.Network.VLAN != 100 {
			t.Errorf("%+v is %s, with %+v", test.machine, name, c.Network)
		}
	}
}

func renderAll(t *testing.T, c *Config, nodeDefaults string) map[string]string {
	files, err := c.Render([]byte(nodeDefaults))
	if err != nil {
		t.Fatal(err)
	}
	maps.Copy(files, c.Networks.Files(Machine{}))
	return files
}

// racked has the keys that release 1 lacks.
var racked = key + `recovery_recipients = ["age1ql3z7hjy54pw3hyww5ayyfg7zqgvc7w3j2elw8zmrj2kg5sfn9aqmcac8p"]
data = { disk = "transport=nvme, largest", raid = "mirror", count = 4, encrypt = "tpm" }
system.mirror = "size<=1T"
[network]
interfaces = ["eno1"]
addresses = ["192.0.2.10/24", "2001:db8::10/128"]
gateways = ["192.0.2.1"]
routes = [{ to = "2001:db8:7::/48", via = "2001:db8:1::1" }]
[uplinks.store]
vlan = 7
[uplinks.peers]
interfaces = ["ens*"]
bond = "802.3ad"
addresses = ["198.51.100.10/24"]
gateways = ["203.0.113.1"]
on_link = true
`

func TestRelease1IsGivenNoKeyThatItLacks(t *testing.T) {
	text, err := mustParse(t, racked).For(Machine{}).ForRelease1()
	for _, key := range []string{"recovery", "raid", "count", "system", "routes", "uplinks", "on_link"} {
		if err != nil || strings.Contains(text, key) {
			t.Errorf("%s is in the config (%v):\n%s", key, err, text)
		}
	}
}

func TestRender(t *testing.T) {
	files := renderAll(t, mustParse(t, rack).For(Machine{Serial: "CZ 001"}), "vmm = 'firecracker'\nstore = 'file:///s'")
	var node map[string]any
	if err := toml.Unmarshal([]byte(files[NodeFile]), &node); err != nil || !reflect.DeepEqual(node, map[string]any{
		"appliance": true, "operator_key_sha256": strings.Repeat("ab", 32), "vmm": "firecracker", "store": "s3://bucket/rack1",
		"listen": ":7070", "operator_listen": "192.0.2.10:7071",
		"cluster": map[string]any{"join": []any{"192.0.2.10"}, "secret_file": "/run/kiln/files/token", "zone": "a"},
	}) {
		t.Errorf("the node gets %v, %v", node, err)
	}
	// The lines of each file that decide what it does, in order.
	want := map[string]string{
		NodeFile: "", SSHKeysFile: "ssh-ed25519", FilesDir + "/token": "s.secret",
		TimeFile:                               "NTP=ntp.example 192.0.2.123",
		SocketFile:                             "ListenStream= ListenStream=7070 ListenStream=192.0.2.10:7071",
		NetworkDir + "/50-kiln-port0.network":  "Name=eno1 MTUBytes=9000 Bond=kiln-bond",
		NetworkDir + "/50-kiln-port1.network":  "PermanentMACAddress=52:54:00:aa:00:02 Bond=kiln-bond",
		NetworkDir + "/50-kiln-unused.network": "Type=ether ActivationPolicy=down",
		NetworkDir + "/50-kiln-bond.link":      "MACAddressPolicy=none",
		NetworkDir + "/50-kiln-bond.netdev":    "Name=kiln-bond Kind=bond Mode=802.3ad",
		NetworkDir + "/50-kiln-bond.network":   "Name=kiln-bond MTUBytes=9000 VLAN=kiln-vlan",
		NetworkDir + "/50-kiln-vlan.netdev":    "Name=kiln-vlan Kind=vlan Id=100",
		NetworkDir + "/50-kiln-vlan.network":   "Name=kiln-vlan DNS=192.0.2.53 Address=192.0.2.10/24 Gateway=192.0.2.1",
	}
	if got := slices.Sorted(maps.Keys(files)); !slices.Equal(got, slices.Sorted(maps.Keys(want))) {
		t.Fatalf("the files are %q", got)
	}
	for name, words := range want {
		rest := strings.Fields(files[name])
		for word := range strings.FieldsSeq(words) {
			i := slices.Index(rest, word)
			if i < 0 {
				t.Fatalf("%s lacks %s:\n%s", name, word, files[name])
			}
			rest = rest[i+1:]
		}
		if strings.Contains(files[name], "DHCP") {
			t.Errorf("%s asks for DHCP:\n%s", name, files[name])
		}
	}

	files = renderAll(t, mustParse(t, key).For(Machine{}), "")
	if len(files) != 3 || !strings.Contains(files[NetworkDir+"/50-kiln-port.network"], "DHCP=yes") {
		t.Errorf("the least config gives %q", files)
	}
}

func TestAsPeopleSaveIt(t *testing.T) {
	want := mustParse(t, rack)
	for name, saved := range map[string]string{
		"Windows":          "\ufeff" + strings.ReplaceAll(rack, "\n", "\r\n"),
		"UTF-16":           testenv.UTF16(rack),
		"spaced":           "\n\n" + strings.ReplaceAll(rack, "\n", " \t\n\n  "),
		"no final newline": strings.TrimSpace(rack),
		"with its version": "version = 1\n" + rack,
	} {
		if got := mustParse(t, saved); !reflect.DeepEqual(got, want) {
			t.Errorf("%s: got %+v", name, got.common)
		}
	}
}

func TestFaultsAreNamedAndSecretsAreNot(t *testing.T) {
	const port = "[network]\ninterfaces = ['eno1']\n"
	for text, want := range map[string]string{
		"":                                    "operator_key_sha256 is missing",
		"operator_key_sha256 = 'e2b_hunter2'": "holds a key, not its hash",
		"operator_key_sha256 = 'hunter2'":     "64 hexadecimal",
		"operator_key_sha256 = 'e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855'": "empty key",
		strings.Repeat("#", MaxSize+1):                                          "larger than",
		"version = 2\nnovelty = 1":                                              "has version 2",
		key + "store = 's3://b'":                                                `host.toml:2: there is no key "store"`,
		key + "[machines.a.network]\nvaln = 3":                                  `host.toml:3: there is no key "machines.a.network.valn"; the nearest is "machines.a.network.vlan"`,
		key + "[network]\nvlan = 'ten'":                                         "host.toml:3: ",
		key + "hostname = 'a_b'":                                                "not a host name",
		key + "hostname = '{serail}'":                                           "not a host name",
		key + `time_servers = ["a\nb"]`:                                         "time_servers",
		key + "ssh_keys = ['hunter2']":                                          "entry 1",
		key + "[tls]\nkey = 'hunter2'":                                          "PEM text of a pair",
		key + "[files]\n'../x' = 'hunter2'":                                     "cannot name a file",
		key + "[node.s3]\nca_file = '/run/kiln/files/ca'":                       `node.s3.ca_file names "/run/kiln/files/ca", but [files] has no "ca"`,
		key + "[node]\nVMM = 'qemu'":                                            "only Firecracker",
		key + "[node]\nlisten = 'localhost:1'":                                  "not an IP address and a port",
		key + "[node]\noperator_listen = '192.0.2.1:7070'":                      "has port 7070",
		key + "[node]\nstore = 's3://b'":                                        "`unencrypted_store = true`",
		key + "[machines.a.node]\nStore = ' S3://b'":                            `machines."a": an S3 store needs a secret`,
		key + "[node]\nrefused = 1":                                             "[node]: the node refuses",
		key + "[machines.a.node]\nrefused = 1":                                  `machines."a": [node]: the node refuses`,
		key + "[network]\ninterfaces = [\"a\\nDHCP=no\"]":                       "neither a name",
		key + "[network]\nbond = '802.3ad'":                                     "needs network.interfaces",
		key + "[network]\naddresses = ['192.0.2.2/24']":                         "needs one port",
		key + port + "bond = 'lacp'":                                            "choose from 802.3ad",
		key + port + "vlan = 4095":                                              "1 to 4094",
		key + port + "mtu = 100":                                                "network.mtu",
		key + port + "dns = ['dns.example']":                                    "network.dns",
		key + port + "addresses = ['192.0.2.2']":                                "prefix length",
		key + "recovery_recipients = ['hunter2']":                               "recovery_recipients: entry 1",
		key + "data.raid = 'mirror'":                                            "needs data.disk",
		key + "data = { disk = 'size>=1T', raid = '5' }":                        `write "mirror" or "stripe"`,
		key + "data = { disk = 'size>=1T', count = 2 }":                         "needs data.raid",
		key + "data = { disk = 'size>=1T', raid = 'mirror', count = 1 }":        "at least 2",
		key + "data = { disk = 'largest', raid = 'mirror' }":                    "how many",
		key + "system.mirror = 'other'":                                         "system.mirror",
		key + port + "routes = [{ to = '192.0.2.1/24', via = '192.0.2.1' }]":    "not a subnet",
		key + port + "routes = [{ to = '192.0.2.0/24' }]":                       "not an IP address",
		key + port + "routes = [{ to = '192.0.2.0/24', via = 'fe80::1' }]":      "the other IPv6",
		key + port + "[uplinks.'../a']\nvlan = 2":                               "cannot name one",
		key + port + "[uplinks.a]":                                              "interfaces of its own",
		key + port + "[uplinks.a]\nvlan = 5000":                                 "uplinks.a.vlan",
		key + port + "[uplinks.a]\ninterfaces = ['eno1']":                       "both have the port eno1",
		key + port + "vlan = 2\n[uplinks.a]\nvlan = 2":                          "both have the VLAN 2",
		key + "[uplinks.a]\nvlan = 2":                                           "name exactly one",
		key + "[machines.a]\n[machines.A]":                                      "both have the serial number",
		key + port + "addresses = ['192.0.2.2/24']\ngateways = ['192.0.3.1']":   "in none of the subnets",
		key + port + "addresses = ['192.0.2.2/24']\n[machines.a]\n[machines.b]": "both have the address 192.0.2.2",
	} {
		_, err := Parse("host.toml", []byte(text), func(node []byte) error {
			if strings.Contains(string(node), "refused") {
				return errors.New("the node refuses")
			}
			return nil
		})
		if err == nil || !strings.Contains(err.Error(), want) || strings.Contains(err.Error(), "hunter2") {
			t.Errorf("%.200q: got %v, want an error with %q", text, err, want)
		}
	}
}
