package appliance

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/appliance/recovery"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/releases"
)

func TestAnUpdateFromRelease1(t *testing.T) {
	wanted(t)
	checkout, err := releases.Checkout(t.Context(), 1)
	must(t, err)
	oldBin, config := filepath.Join(checkout, "bin"), leastConfig("[data]\nencrypt = 'tpm'")
	old, next := buildFrom(t, oldBin, "R1", "--only", "raw", "--base", vmmtest.Busybox(t)), bundle(t, "B")
	m := boot(t, options{disks: []string{newDisk(t, old.file("kiln.raw"), 32<<30)}, config: config, lean: true, summary: true, tpm: true})
	m.bin = oldBin
	m.awaitBase(t)
	w, paused := m.newWitness(t), m.newWitness(t)
	m.mustKiln(t, "pause", paused.id)
	// runs checks a host that has just changed its release.
	runs := func(slots string) {
		t.Helper()
		m.awaitSlots(t, slots)
		w.survives(t, m)
		if h, err := m.client.Host(t.Context()); err != nil || h.Config.Fault != "" || len(h.FailedUnits) > 0 {
			t.Errorf("the host is %+v, %v", h, err)
		}
	}

	// Release 1's CLI sees the update through over plain HTTP, and can show the warning.
	m.mustKiln(t, "host", "update", next)
	runs("b=B good, a=R1 good")
	m.mustKiln(t, "resume", paused.id)
	paused.survives(t, m)
	m.mustKiln(t, "rm", paused.id)
	contains(t, "the node's status", m.mustKiln(t, "status"), "plain HTTP", "has no recovery key", "kiln host apply-config")
	contains(t, "the stored config", m.ssh(t, "cat /var/lib/kiln/host.json"), "plain_http = true")
	m.mustKiln(t, "host", "rollback")
	runs("a=R1 good, b=B good")
	m.mustKiln(t, "host", "rollback")
	runs("b=B good, a=R1 good")

	m.bin = binDir
	status := m.mustKiln(t, "host", "status")
	named := regexp.MustCompile("plain HTTP.*`kiln (host apply-config .*)`").FindStringSubmatch(status)
	if named == nil {
		t.Fatalf("the status names no command:\n%s", status)
	}
	file := filepath.Join(t.TempDir(), "host.toml")
	_, recipient, err := recovery.NewKey()
	must(t, errors.Join(err, os.WriteFile(file, fmt.Appendf(nil, "recovery_recipients = [%q]\n%s", recipient, config), 0o600)))
	command := strings.NewReplacer("FILE", file, "HOST:7070", fmt.Sprint("127.0.0.1:", m.apiPort)).Replace(named[1])
	m.mustKiln(t, strings.Fields(command)...)
	plain := m.client
	m.pinFromConsole(t)
	contains(t, "the command", command, m.fingerprint)
	status = m.mustKiln(t, "host", "status")
	if contains(t, "the status", status, m.fingerprint, recipient, "the TPM, whatever boots"); strings.Contains(status, "Warning") {
		t.Errorf("the host still warns:\n%s", status)
	}
	w.survives(t, m)
	contains(t, "the SDKs' variables", m.mustKiln(t, "env"), "NODE_EXTRA_CA_CERTS", "https://")
	contains(t, "the host's own CLI", m.ssh(t, "kiln ls -q"), w.id)
	certificate, err := m.client.Certificate(t.Context())
	must(t, err)
	must(t, certificate.VerifyHostname("10.0.2.15"))

	// Release 1 is given the same key, and the wait for the reboot is pinned to it.
	m.mustKiln(t, "host", "rollback")
	runs("a=R1 good, b=B good")
	stranger, err := api.NewClient(m.url(), operatorKey, api.WithFingerprint(strings.Repeat("0", 64)))
	must(t, err)
	for name, c := range map[string]*api.Client{"plain HTTP": plain, "another fingerprint": stranger} {
		if _, err := c.Host(t.Context()); err == nil {
			t.Errorf("a client with %s reaches the host", name)
		}
	}
}
