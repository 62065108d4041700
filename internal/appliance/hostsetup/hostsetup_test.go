package hostsetup

import (
	"context"
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/uptime"
)

// A machine is a host in a folder, with a systemd that notes what it is asked.
type machine struct {
	*Host
	t *testing.T

	mu       sync.Mutex
	hostname string
	asked    string
	nodeDies bool
}

func (m *machine) Run(_ context.Context, argv ...string) (string, error) {
	m.mu.Lock()
	defer m.mu.Unlock()
	line := strings.Join(argv, " ")
	m.asked += line + "\n"
	if m.nodeDies && line == "systemctl restart kiln.service" {
		return "", errors.New("the job failed")
	}
	if m.nodeDies && argv[0] == "journalctl" {
		return "kiln: no such bucket\n", nil
	}
	return "", nil
}

func (m *machine) SetHostname(name string) error { m.hostname = name; return nil }

func (m *machine) RemoveLink(string) error { return nil }

func newMachine(t *testing.T) *machine {
	m := &machine{t: t}
	m.Host = &Host{Machine: Machine{m, t.TempDir()}}
	m.check(m.write("/sys/class/dmi/id/product_serial", "SN 7\n"))
	return m
}

func (m *machine) check(err error) {
	m.t.Helper()
	if err != nil {
		m.t.Fatal(err)
	}
}

func (m *machine) boot(credentials string) Status {
	m.t.Helper()
	m.check(os.RemoveAll(m.path("/run")))
	m.check(m.Find(m.t.Context(), credentials, io.Discard))
	m.check(m.Apply(m.t.Context()))
	return m.status()
}

func (m *machine) status() Status {
	m.t.Helper()
	status, err := m.Status()
	m.check(err)
	return status
}

func (m *machine) want(text string, phrases ...string) {
	m.t.Helper()
	for _, phrase := range phrases {
		if !strings.Contains(text, phrase) {
			m.t.Errorf("%q is not in:\n%s", phrase, text)
		}
	}
}

func named(hostname string) string {
	return "operator_key_sha256 = '" + strings.Repeat("ab", 32) + "'\nhostname = '" + hostname + "'\n"
}

const esp = "/efi/" + hostconfig.ESPFile

func TestEachSourceInItsTurn(t *testing.T) {
	m := newMachine(t)
	m.want(m.boot("").Config.Fault, "there is no config")
	if m.hostname != "kiln-sn-7" || m.read(hostconfig.NodeFile) != "" {
		t.Errorf("with no config the host is %s, and its node gets %q", m.hostname, m.read(hostconfig.NodeFile))
	}

	failures := 1
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		if failures--; failures == 0 {
			w.WriteHeader(http.StatusBadGateway)
		} else if r.URL.Path != "/sn-7.toml" || failures < -1 {
			w.WriteHeader(http.StatusNotFound)
		}
		_, _ = io.WriteString(w, named("url"))
	}))
	defer server.Close()
	m.check(m.write("/proc/cmdline", "quiet kiln.config="+server.URL+"/{serial}.toml?token=hunter2\n"))
	if status := m.boot(""); m.hostname != "url" || status.Config.Source != server.URL+"/sn-7.toml" {
		t.Errorf("from a URL: %+v", status)
	}
	if status := m.boot(""); m.hostname != "url" || !strings.HasSuffix(status.Config.Fault, "/sn-7.toml: the server answered 404 Not Found") {
		t.Errorf("when the URL has gone: %+v", status)
	}

	m.check(m.write(esp, named("esp")))
	m.want(m.boot(m.path("/credentials")).Hostname, "esp")
	m.check(m.write("/credentials/kiln.host", named("credential")))
	m.want(m.boot(m.path("/credentials")).Hostname, "credential")
}

func TestDHCPNamesAHostThatHasNoName(t *testing.T) {
	m := newMachine(t)
	m.check(m.write(esp, named("")))
	m.want(m.boot("").Hostname, "kiln-sn-7")
	m.check(m.write("/run/systemd/netif/leases/2", "ADDRESS=192.0.2.9\nHOSTNAME=leased\n"))
	m.check(m.Apply(t.Context()))
	m.want(m.hostname, "leased")
}

func TestTheConsoleNamesABadConfig(t *testing.T) {
	m := newMachine(t)
	m.check(errors.Join(m.write(esp, named("a")+"\"\\u001b[2J\" = 1"), m.write("/etc/os-release", "IMAGE_VERSION=\"2026.3\"\n")))
	m.boot("")
	m.want(Console{m.Machine}.summary(t.Context(), http.DefaultClient), "Kiln 2026.3\n", "kiln-sn-7", esp+`:3: there is no key "\x1b[2J"`, "needs a valid config")
	m.want(m.read(hostconfig.NetworkDir+"/50-kiln-port.network"), "DHCP=yes")
}

// try plays the trial's unit. meanwhile runs once the config can be confirmed.
func (m *machine) try(text string, meanwhile func(sha256 string)) {
	m.t.Helper()
	sha256, err := m.Propose(m.t.Context(), text, time.Hour)
	m.check(err)
	if _, err := m.Propose(m.t.Context(), text, time.Hour); api.CodeOf(err) != api.CodeHostBusy {
		m.t.Errorf("a second proposal: %v", err)
	}
	if err := m.Confirm(m.t.Context(), sha256, uptime.Now()); api.CodeOf(err) != api.CodeHostBusy {
		m.t.Errorf("a confirmation before the config is applied: %v", err)
	}
	m.asked = ""
	ctx, timeIsUp := context.WithCancel(m.t.Context())
	ended := make(chan error, 1)
	go func() { ended <- m.Try(ctx) }()
	for len(ended) == 0 && m.status().Config.ConfirmBy.IsZero() {
		time.Sleep(time.Millisecond)
	}
	if len(ended) == 0 {
		meanwhile(sha256)
	}
	timeIsUp()
	<-ended
	m.check(m.Revert(m.t.Context()))
}

func TestAConnectionFromBeforeAConfigCannotConfirmIt(t *testing.T) {
	m := newMachine(t)
	m.check(m.write(esp, named("first")))
	m.boot("")
	connections := map[string]time.Duration{"of no known age": 0, "from before the proposal": uptime.Now()}
	m.try(named("one-way")+"[network]\ninterfaces = ['eno1']\nvlan = 9", func(sha256 string) {
		var p proposal
		m.check(m.load(proposalFile, &p))
		connections["from the last moment before"] = p.Applied - 1
		for name, connected := range connections {
			for _, digest := range []string{sha256, ""} {
				if err := m.Confirm(t.Context(), digest, connected); api.CodeOf(err) != api.CodeHostBusy {
					t.Errorf("a connection %s: %v", name, err)
				}
			}
		}
	})
	m.want(m.hostname+m.status().Config.Reverted, "first", "nobody confirmed it in time")
}

func TestAConfigIsKeptOnlyIfItIsConfirmed(t *testing.T) {
	m := newMachine(t)
	m.check(m.write(esp, named("first")))
	m.boot("")
	const vlanFile = hostconfig.NetworkDir + "/50-kiln-vlan.netdev"

	if _, err := m.Propose(t.Context(), named("first")+"data.encrypt = 'tpm'", time.Hour); api.CodeOf(err) != api.CodeInvalidRequest {
		t.Errorf("a change of [data]: %v", err)
	}

	var cutOff string
	m.try(named("cut-off")+"[network]\ninterfaces = ['eno1']\nvlan = 9", func(sha256 string) {
		cutOff = sha256
		m.want(m.hostname+m.read(vlanFile), "cut-off", "Id=9")
		if err := m.Confirm(t.Context(), digest("another"), uptime.Now()); api.CodeOf(err) != api.CodeHostRefused {
			t.Errorf("confirming another config: %v", err)
		}
	})
	if m.hostname != "first" || m.read(vlanFile) != "" || strings.Count(m.asked, "restart systemd-networkd") != 2 || strings.Contains(m.asked, "kiln.service") {
		t.Errorf("after the revert the host is %s, and systemd was asked:\n%s", m.hostname, m.asked)
	}
	m.want(m.Confirm(t.Context(), cutOff, uptime.Now()).Error(), "nobody confirmed it in time")

	m.nodeDies = true
	m.try(named("no-node")+"[node]\nstore = 's3://absent'\nunencrypted_store = true", func(string) { t.Error("a config that stops the node can be confirmed") })
	m.want(m.hostname+m.status().Config.Reverted, "first", "the node did not start: no such bucket")
	m.nodeDies = false

	m.try(named("second")+"[node]\nlisten = ':443'", func(sha256 string) {
		m.check(m.Confirm(t.Context(), sha256, uptime.Now()))
		m.check(m.Confirm(t.Context(), sha256, uptime.Now()))
	})
	m.want(m.hostname+m.asked, "second", "daemon-reload\nsystemctl restart kiln.service kiln.socket")
	if status := m.boot(""); m.hostname != "second" || status.URL != "https://127.0.0.1:443" || status.Config.Reverted != "" {
		t.Errorf("after a reboot: %+v", status)
	}

	m.check(m.write(esp, "broken"))
	m.want(m.boot("").Config.Fault+m.hostname, esp+":1", "second")
	m.check(m.write(esp, named("third")))
	m.want(m.boot("").Hostname, "third")
}
