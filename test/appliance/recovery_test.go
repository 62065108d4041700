package appliance

import (
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
)

// documented returns the first block of code below a heading of the manual.
func documented(t *testing.T, page, heading string) string {
	text, err := os.ReadFile("../../docs/" + page)
	must(t, err)
	block := regexp.MustCompile("(?s)\n#+ " + heading + "\n.*?```\\w*\n(.*?)```").FindSubmatch(text)
	if block == nil {
		t.Fatalf("%s has no code below %q", page, heading)
	}
	return strings.ReplaceAll(string(block[1]), "boot.example", serverAddress)
}

// A desk is the folder in which an operator follows the manual.
type desk string

// run has kiln suit its builds to the emulator.
func (d desk) run(t *testing.T, script string, env ...string) string {
	t.Helper()
	const shims = `sudo() { "$@"; }
kiln() {
	[ "$2" != build ] || set -- "$@" --only netboot --base "$BASE" --cmdline "$ARGUMENTS" --signing-key "$KEY"
	"$BIN/kiln" "$@"
}
`
	cmd := exec.Command("sh", "-ec", shims+script)
	cmd.Dir = string(d)
	cmd.Env = append(append(os.Environ(), env...), "BIN="+binDir, "BASE="+vmmtest.Busybox(t), "ARGUMENTS="+emulatedArgs(t), "KEY="+signingKey(t, "partner"))
	return output(t, cmd)
}

func (d desk) file(name string) string { return filepath.Join(string(d), name) }

func TestTheEncryptedInstallOutlivesItsFirmware(t *testing.T) {
	wanted(t)
	d := desk(tempDir(t))
	d.run(t, documented(t, "appliance-disks.md", "An encrypted install"))
	d.run(t, `printf %s "$MORE" >>rack.toml`, "MORE="+forTests(""))
	var configsFetched atomic.Int32
	routes := http.NewServeMux()
	routes.Handle("/netboot/", http.FileServer(http.Dir(d.file("dist/appliance"))))
	routes.HandleFunc("/rack.toml", func(w http.ResponseWriter, r *http.Request) {
		configsFetched.Add(1)
		http.ServeFile(w, r, d.file("rack.toml"))
	})
	for name, script := range map[string]string{
		"/rack.ipxe":   documented(t, "provisioning.md", "iPXE"),
		"/signed.ipxe": strings.TrimSpace(documented(t, "provisioning.md", "Under Secure Boot")) + " rdinit=/absent kiln.config=http://" + serverAddress + "/rack.toml\n",
	} {
		routes.HandleFunc(name, func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, script) })
	}
	m := boot(t, options{
		disks: []string{newDisk(t, "", 5<<30), newDisk(t, "", 16<<30)}, tpm: true, key: d.run(t, "cat operator.key"),
		serverPort: serve(t, routes), ipxe: "http://" + serverAddress + "/rack.ipxe",
	})
	m.awaitConsole(t, "installed on /dev/vda")
	m.awaitOff(t)

	// As on a server, the first boot follows at once, with Secure Boot still off.
	m.ipxe, m.lean, m.summary = "", true, true
	m.powerOn(t)
	m.pinFromConsole(t)
	m.awaitBase(t)
	own := m.fingerprint
	contains(t, "the status", m.mustKiln(t, "host", "status"), "the TPM, whatever boots", d.run(t, "grep -o 'age1[a-z0-9]*' rack.toml"))
	w := m.newWitness(t)
	// restart changes the server while it is off.
	restart := func(change func()) {
		m.mustKiln(t, "pause", w.id)
		m.cutPower()
		m.skipConsole()
		change()
		m.powerOn(t)
	}
	isKept := func() {
		t.Helper()
		m.pin(t, own)
		m.awaitBase(t)
		m.mustKiln(t, "resume", w.id)
		w.survives(t, m)
		if status := m.awaitStatus(t, "under these Secure Boot settings"); strings.Contains(status, "Bad config") || strings.Contains(status, "Failed units") {
			t.Errorf("the status is:\n%s", status)
		}
	}
	restart(func() { m.secureBoot = true })
	isKept()

	unlock := func() (usedKey string) {
		t.Helper()
		m.pinFromConsole(t)
		m.awaitConsole(t, "the data disk is locked")
		if _, err := m.client.Host(t.Context()); api.CodeOf(err) != api.CodeHostLocked {
			t.Errorf("the locked host answers %v", err)
		}
		lock, err := m.client.HostLock(t.Context())
		must(t, err)
		d.run(t, "kiln host new-recovery-key >other.key")
		out, _ := m.kiln(t, "host", "unlock", d.file("other.key"))
		contains(t, "the refusal", out, "not among the disk's recovery_recipients")
		if _, err := m.client.UnlockHost(t.Context(), api.UnlockRequest{Key: "cccccccc" + strings.Repeat("-cccccccc", 7)}); api.CodeOf(err) != api.CodeHostRefused {
			t.Errorf("a wrong key gives %v", err)
		}
		script := regexp.MustCompile(`KILN_FINGERPRINT=\S+`).ReplaceAllString(documented(t, "appliance-disks.md", "Unlocking"), "KILN_FINGERPRINT="+m.fingerprint)
		if out := d.run(t, script+"\n", "KILN_URL="+m.url(), "KILN_API_KEY="+m.key); out != "unlocked" {
			t.Errorf("the unlock printed %q", out)
		}
		isKept()
		return lock.SealedKey
	}
	// A firmware update revokes somebody else's certificate.
	d.run(t, `openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=Revoked -keyout revoked.key -out revoked.crt
		cert-to-efi-sig-list revoked.crt revoked.esl
		sign-efi-sig-list -k db.key -c db.crt dbx revoked.esl dbx.auth`)
	update, err := os.ReadFile(d.file("dbx.auth"))
	must(t, err)
	m.ssh(t, "echo "+base64.StdEncoding.EncodeToString(append([]byte{0x27, 0, 0, 0}, update...))+` | base64 -d >/run/dbx
		dd if=/run/dbx of=/sys/firmware/efi/efivars/dbx-d719b2cb-3d3a-4596-a3bc-dad00e67656f bs=1M`)
	restart(func() {})
	first := unlock()

	// A new board has another TPM.
	restart(func() { must(t, os.Remove(filepath.Join(m.dir, "tpm2-00.permall"))) })
	if unlock() == first {
		t.Error("the recovery key has served twice")
	}
	restart(func() {})
	isKept()
	if slots := m.ssh(t, "systemd-cryptenroll /dev/vdb1"); strings.Count(slots, "\n") != 2 {
		t.Errorf("the disk has the keys:\n%s", slots)
	}

	// The signed installer boots under those settings, and takes no arguments from the network.
	d.run(t, `sbsign --key db.key --cert db.crt --output ipxe.efi "$IPXE"`, "IPXE="+emulator(t)+"/lib/ipxe/ipxe.efi")
	configsFetched.Store(0)
	restart(func() {
		m.ipxe, m.signedIPXE, m.lean = "http://"+serverAddress+"/signed.ipxe", d.file("ipxe.efi"), false
	})
	m.awaitConsole(t, "which disk")
	if configsFetched.Load() > 0 {
		t.Error("the signed installer took its arguments from iPXE")
	}
}
