package appliance

import (
	"crypto/sha256"
	"crypto/x509"
	"encoding/pem"
	"fmt"
	"net/http"
	"net/http/httptest"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestTheConsoleNamesABadConfig(t *testing.T) {
	m := boot(t, options{disks: []string{newDisk(t, releaseA(t).file("kiln.raw"), 32<<30)}, config: hostConfig("[network]\nvaln = 7")})
	m.awaitConsole(t, `Address: +10\.0\.2\.15/24\s+Bad config: +the credential kiln\.host:4: there is no key "network\.valn".*\s+Health: +the node needs a valid config`)
}

func TestTheSecondDay(t *testing.T) {
	m := serving(t, releaseA(t), "")
	m.awaitConsole(t, `Kiln A\s+Host: +leased\s(.*\n)*? +Address: +10\.0\.2\.15/24\s+Config: +the credential kiln\.host .*\s+Health: +serving`)
	w := m.newWitness(t)
	contains(t, "the status", m.mustKiln(t, "host", "status"), "leased", "10.0.2.15/24", "slot a, good: A")
	contains(t, "the journal", m.mustKiln(t, "host", "logs", "--unit", "kiln", "--sandbox", w.id), "kiln: "+api.EventCreated)

	apply := func(config string, flags ...string) (string, error) {
		file := filepath.Join(t.TempDir(), "host.toml")
		must(t, os.WriteFile(file, []byte(config), 0o600))
		return m.kiln(t, append([]string{"host", "apply-config", file}, flags...)...)
	}
	refused := func(config, reason string, flags ...string) {
		t.Helper()
		out, err := apply(config, flags...)
		if contains(t, "the refusal", out, reason); err == nil {
			t.Errorf("the host took:\n%s", config)
		}
	}
	kept := func(config string, flags ...string) {
		t.Helper()
		if out, err := apply(config, flags...); err != nil {
			t.Fatalf("%v: %s", err, out)
		}
	}
	const bond = "[network]\ninterfaces = ['en*']\nbond = 'active-backup'\naddresses = ['10.0.2.15/24']\ngateways = ['10.0.2.2']\n"

	refused(hostConfig("[node]\nstoer = ''"), `[node]: there is no key "stoer"`)
	refused(hostConfig("[node]\nkernel = '/absent'"), "the node did not start: open kernel")
	refused(hostConfig("[files]\n'node.env' = 'OTEL_TRACES_EXPORTER=zipkin'"), `OTEL_TRACES_EXPORTER is "zipkin"`)
	// Nothing outside speaks this VLAN.
	refused(hostConfig(bond+"vlan = 7"), "nobody confirmed it in time", "--within", "10s")
	contains(t, "networkd's journal", m.mustKiln(t, "host", "logs", "--unit", "systemd-networkd"), "kiln-vlan: Gained carrier")
	w.survives(t, m)

	bonded := hostConfig("hostname = 'bonded'\ntime_servers = ['192.0.2.123']\n" + bond)
	kept(bonded)
	contains(t, "the reboot", m.mustKiln(t, "host", "reboot"), "A")
	w.survives(t, m)
	contains(t, "the last boot's journal", m.mustKiln(t, "host", "logs", "--previous", "--sandbox", w.id), "the host is stopping")
	contains(t, "the host", m.ssh(t, "hostname; networkctl status kiln-bond; timedatectl show-timesync"), "bonded\n", "active-backup", "10.0.2.15", "SystemNTPServers=192.0.2.123")

	// Go's own test certificate names 127.0.0.1.
	server := httptest.NewTLSServer(http.NotFoundHandler())
	server.Close()
	der, err := x509.MarshalPKCS8PrivateKey(server.TLS.Certificates[0].PrivateKey)
	must(t, err)
	certificate := pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw})
	caFile := filepath.Join(t.TempDir(), "ca.pem")
	must(t, os.WriteFile(caFile, certificate, 0o600))
	newKey, secure := "e2b_"+strings.Repeat("5", 40), strings.Replace(m.url(), "http:", "https:", 1)
	t.Setenv("KILN_CA_FILE", caFile)
	t.Setenv("KILN_NEW_API_KEY", newKey)
	hash := func(key string) string { return fmt.Sprintf("%x", sha256.Sum256([]byte(key))) }
	m.skipConsole()
	kept(strings.Replace(bonded, hash(operatorKey), hash(newKey), 1)+
		fmt.Sprintf("certificate = '''%s'''\nkey = '''%s'''\n", certificate, pem.EncodeToMemory(&pem.Block{Type: "PRIVATE KEY", Bytes: der})), "--new-url", secure)
	m.awaitConsole(t, "serving https")
	for key, want := range map[string]api.Code{operatorKey: api.CodeUnauthorized, newKey: ""} {
		c, err := api.NewClient(secure, key, api.WithHTTPClient(server.Client()))
		must(t, err)
		if h, err := c.Host(t.Context()); api.CodeOf(err) != want || want == "" && (err != nil || len(h.FailedUnits) > 0) {
			t.Errorf("got %+v, %v; want the code %q", h, err, want)
		}
	}
}
