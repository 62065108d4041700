package hostsetup

import (
	"encoding/json"
	"io"
	"os"
	"regexp"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/appliance/bootslot"
	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/internal/uptime"
)

// release1Saved is savedFile as release 1 has it. test/appliance runs the real release.
type release1Saved struct {
	Format int    `json:"format"`
	Source string `json:"source"`
	Text   string `json:"text"`
	Boot   string `json:"boot"`
}

const (
	onS3       = "node.store = 's3://kiln/rack'\n"
	withSecret = "files.secret = '0123456789abcdef'\nnode.cluster.secret_file = '/run/kiln/files/secret'\n"
	trialFile  = bootslot.RunDir + "/trial"
)

// ranRelease1 returns a machine on which release 1 found text on the ESP.
func ranRelease1(t *testing.T, text string) *machine {
	m := newMachine(t)
	m.check(m.write(esp, text))
	m.check(m.store(savedFile, release1Saved{Format: 1, Source: esp, Text: text, Boot: digest(text)}))
	return m
}

func (m *machine) bootOnTrial() Status {
	m.t.Helper()
	m.check(os.RemoveAll(m.path("/run")))
	m.check(m.write(trialFile, ""))
	m.check(m.Find(m.t.Context(), "", io.Discard))
	m.check(m.Apply(m.t.Context()))
	return m.status()
}

func (m *machine) bless() Status {
	m.t.Helper()
	m.check(os.Remove(m.path(trialFile)))
	m.check(m.Migrate(m.t.Context()))
	return m.status()
}

// afterRollback returns the config with which release 1 would boot.
func (m *machine) afterRollback() string {
	m.t.Helper()
	var s release1Saved
	m.check(json.Unmarshal([]byte(m.read(savedFile)), &s))
	if s.Format != 1 || s.Boot != digest(m.read(esp)) {
		m.t.Errorf("release 1 would drop what was saved: %+v", s)
	}
	if strings.Contains(s.Text, "plain_http") || strings.Contains(s.Text, "unencrypted_store") {
		m.t.Errorf("release 1 would refuse:\n%s", s.Text)
	}
	return s.Text
}

func (m *machine) keep(text string) {
	m.t.Helper()
	m.try(text, func(sha256 string) { m.check(m.Confirm(m.t.Context(), sha256, uptime.Now())) })
}

func TestAnUpdatedHostDoesWhatItDidAndSaysHowToStop(t *testing.T) {
	old := named("old") + onS3
	m := ranRelease1(t, old)
	before := m.read(savedFile)
	asBefore := func(status Status) {
		t.Helper()
		if status.URL != "http://127.0.0.1:7070" || status.Config.Fault != "" || m.hostname != "old" {
			t.Errorf("the status is %+v", status)
		}
		m.want(m.read(hostconfig.NodeFile), "plain_http = true", "unencrypted_store = true")
	}
	asBefore(m.bootOnTrial())
	if files, _ := os.ReadDir(m.path("/var/lib/kiln")); len(files) != 1 || m.read(savedFile) != before {
		t.Errorf("the trial wrote to the data partition: %v", files)
	}

	warnings := strings.Join(m.bless().Config.Warnings, "\n")
	m.want(warnings, "plain HTTP", "S3 store in the clear", "kiln host apply-config FILE --new-url https://HOST:7070 --new-fingerprint ")
	migrated := m.read(savedFile)
	m.want(migrated, "plain_http = true", "unencrypted_store = true")
	for _, status := range []Status{m.boot(""), func() Status { m.bootOnTrial(); return m.bless() }()} {
		if asBefore(status); strings.Join(status.Config.Warnings, "\n") != warnings || m.read(savedFile) != migrated || m.afterRollback() != old {
			t.Errorf("a later boot changed something: %+v", status)
		}
	}

	// The same file means HTTPS once it is sent, which a client on http:// cannot confirm.
	safe, promised := old+withSecret, regexp.MustCompile(`[0-9a-f]{64}`).FindString(warnings)
	m.try(safe, func(string) {})
	asBefore(m.status())
	m.want(m.status().Config.Reverted, "--new-fingerprint "+promised, "plain_http = true")

	m.keep(safe)
	for _, status := range []Status{m.status(), m.boot("")} {
		if status.Config.Fingerprint != promised || status.Config.Warnings != nil || status.Config.Fault != "" || strings.Contains(m.read(hostconfig.NodeFile), "unencrypted") {
			t.Errorf("once it is safe: %+v", status)
		}
	}
	config, err := m.parse("release 1's", m.afterRollback())
	m.check(err)
	node, err := config.Render(nil)
	m.check(err)
	if fingerprint(config.TLS) != promised || !strings.Contains(node[hostconfig.NodeFile], "gossip = '127.0.0.1:0'") {
		t.Errorf("a rollback would open the host again:\n%s", node[hostconfig.NodeFile])
	}
}

func TestMigrationOpensOnlyWhatWasOpen(t *testing.T) {
	pair, err := newMachine(t).certificateOf(keyFile)
	if err != nil {
		t.Fatal(err)
	}
	withTLS := "tls.certificate = '''" + pair.Certificate + "'''\ntls.key = '''" + pair.Key + "'''\n"
	for name, test := range map[string]struct {
		text           string
		plain, inClear bool
	}{
		"the least":              {"", true, false},
		"a certificate":          {withTLS + onS3, false, true},
		"a fleet":                {withTLS + onS3 + withSecret + "node.cluster.gossip = ':7946'", false, false},
		"a secret that was idle": {onS3 + withSecret, true, true},
		"this machine's own":     {"[machines.'SN 7']\n" + withTLS + onS3, false, true},
		"another machine's":      {"[machines.other]\n" + withTLS + onS3, true, false},
	} {
		m := ranRelease1(t, named("old")+test.text)
		status := m.boot("")
		node, warnings := m.read(hostconfig.NodeFile), strings.Join(status.Config.Warnings, "\n")
		if status.Config.Fault != "" || strings.Contains(node, "plain_http") != test.plain || strings.Contains(warnings, "plain HTTP") != test.plain ||
			strings.Contains(node, "unencrypted_store") != test.inClear || strings.Contains(warnings, "S3") != test.inClear {
			t.Errorf("%s: %+v, and the node gets:\n%s", name, status, node)
		}
	}
}

func TestANewConfigIsNotMigrated(t *testing.T) {
	m := newMachine(t)
	m.check(m.write(esp, named("fresh")+onS3))
	if m.want(m.boot("").Config.Fault, esp, "needs a secret"); m.read(hostconfig.NodeFile) != "" {
		t.Error("a fresh host with an old config starts its node")
	}

	m = ranRelease1(t, named("old"))
	m.check(m.write(esp, named("edited")))
	if status := m.bootOnTrial(); !strings.HasPrefix(status.URL, "http:") || m.hostname != "old" || !strings.Contains(status.Config.Fault, "waits for the next boot") {
		t.Errorf("in the trial: %+v", status)
	}
	m.bless()
	m.check(m.write(esp, named("edited")+onS3))
	m.want(m.boot("").Config.Fault+m.hostname, "needs a secret", "old")
	m.check(m.write(esp, named("edited")))
	if status := m.boot(""); !strings.HasPrefix(status.URL, "https:") || m.hostname != "edited" || status.Config.Warnings != nil {
		t.Errorf("at the next boot: %+v", status)
	}
	m.want(m.afterRollback(), "BEGIN CERTIFICATE")

	m.keep(named("open") + onS3 + "node.unencrypted_store = true\ntls.plain_http = true")
	m.want(m.afterRollback(), "s3://kiln/rack")
}
