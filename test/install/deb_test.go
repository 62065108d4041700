package install

import (
	"context"
	"errors"
	"net/http"
	"os"
	"os/exec"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testimage"
)

func TestPackage(t *testing.T) {
	if os.Getenv(inLab) != "" {
		packageLifeCycle(t)
		return
	}
	wanted(t)
	againInLab(t)
}

func TestHostCheck(t *testing.T) {
	wanted(t)
	dir := t.TempDir()
	pack(t, dir, "1.0", "-tarball=false")
	output(t, exec.Command("cp", strings.TrimPrefix(testimage.New(vmmtest.BusyboxLayer(t)).Archive(t), "oci-archive:"), dir+"/busybox.tar"))
	check(t, labCommand(t, "--put", dir+"="+labPackages, "--", "sh", "-ec", `
		rm -f /usr/sbin/policy-rc.d; cd `+labPackages+`
		mkdir /data/kiln /var/lib/kiln; mount --bind /data/kiln /var/lib/kiln; dpkg -i kiln_*.deb
		printf '[sandbox]\nstart_timeout = "10m"\n[pool]\nslots = 1\nbase_max = 0\nbase_min = 0\n' >>/etc/kiln/node.toml; systemctl restart kiln
		kiln template build base --image oci-archive:busybox.tar --memory 128M --disk 256M
		kiln host check --samples 3 --creates 20 --memory 512M >report || { cat report; exit 1; }
		cat report
		for check in conformance containment bench burst large-guest; do grep -q "^pass  $check " report; done
		test -z "$(kiln ls -q)"`).Run())
}

func packageLifeCycle(t *testing.T) {
	host := newLabHost(t)
	sh, expect := host.sh, host.expect
	sh("dpkg -i " + labPackages + "/kiln_1.0_amd64.deb")
	expect("systemctl is-active kiln.socket kiln.service; systemctl is-enabled kiln.socket kiln.service", "active\nactive\nenabled\nenabled")
	expect("cd /usr/lib/systemd/system; systemd-analyze verify kiln.service kiln.socket kiln-vms.service kiln-clock.service kiln.slice", "")
	w := newWitness(t, host.configure(""), "firecracker")
	expect("kiln ls -q", w.id)
	expect("journalctl --quiet --output=cat KILN_SANDBOX="+w.id+" | cut -d ' ' -f 1 | uniq", api.EventCreated+"\ncall")
	expect("grep -h . $(pidof firecracker | sed -E 's#[0-9]+#/proc/&/cgroup#g') | cut -d / -f 2,3 | sort -u", "kiln.slice/kiln-vms.service")

	for _, change := range []struct{ what, script string }{
		{"a restart", "systemctl daemon-reload; systemctl restart kiln"},
		{"an upgrade", "dpkg -i " + labPackages + "/kiln_1.1_amd64.deb"},
	} {
		const nodePID = "systemctl show --value -p MainPID kiln"
		before, stop := sh(nodePID), knock()
		sh(change.script)
		answers, err := stop()
		if t.Logf("%d requests during %s", answers, change.what); err != nil || answers == 0 || sh(nodePID) == before {
			t.Errorf("during %s of the node %s: %v", change.what, before, err)
		}
		w.survives(t, change.what)
	}
	// An upgrade that finds the socket open without TLS says what to add, and ends no sandbox.
	const openSocket = "/etc/systemd/system/kiln.socket.d"
	said := sh("mkdir " + openSocket + `; printf '[Socket]\nListenStream=\nListenStream=7070\n' >` + openSocket + `/open.conf
		systemctl daemon-reload; systemctl restart kiln.socket kiln.service || true; dpkg -i ` + labPackages + "/kiln_1.1_amd64.deb")
	if !strings.Contains(said, "plain_http = true") {
		t.Errorf("the upgrade said: %s", said)
	}
	sh(`printf '[tls]\nplain_http = true\n' >>/etc/kiln/node.toml`)
	w.survives(t, "a config that was refused")
	sh("rm -r " + openSocket + "; systemctl daemon-reload; systemctl restart kiln.socket kiln.service")

	// Only the watchdog ends a node that hangs.
	sh(`mkdir /run/systemd/system/kiln.service.d; printf '[Service]\nWatchdogSec=20\nWatchdogSignal=KILL\n' >/run/systemd/system/kiln.service.d/short.conf
		systemctl daemon-reload; systemctl restart kiln; rm -r /run/systemd/system/kiln.service.d; systemctl kill --kill-whom=main --signal=STOP kiln`)
	w.survives(t, "a hang")
	expect("systemctl daemon-reload; journalctl --quiet --output=cat KILN_SANDBOX="+w.id+" | grep -c paused || true", "0")
	expect("cat /sys/fs/cgroup/kiln.slice/kiln-vms.service/kiln-*/slot-*/pids.max | grep -q '[0-9]' && echo limited", "limited")

	// This is what a shutdown does to the two units.
	expect("systemctl stop kiln-vms; pidof firecracker || systemctl start kiln", "")
	w.survives(t, "the end of its VM's unit")

	sh("dpkg --remove kiln")
	expect("pidof kiln firecracker || systemctl list-units --no-legend 'kiln*'", "")
	sh("dpkg -i " + labPackages + "/kiln_1.1_amd64.deb")
	w.survives(t, "a removal and a new installation")
	sh("dpkg --purge kiln")
	expect("pidof kiln firecracker || find /etc /usr /var /sys/fs/cgroup -name '*kiln*' -prune -print", "/var/lib/kiln")
}

// knock makes one new connection after another to the node, until stop is called.
func knock() (stop func() (answers int, err error)) {
	ctx, cancel := context.WithCancel(context.Background())
	client := &http.Client{Timeout: patience, Transport: &http.Transport{DisableKeepAlives: true}}
	answers, ended := 0, make(chan error)
	go func() {
		var err error
		for ; err == nil && ctx.Err() == nil; time.Sleep(20 * time.Millisecond) {
			var response *http.Response
			if response, err = client.Get("http://127.0.0.1:7070/healthz"); err == nil {
				if answers++; response.StatusCode/100 != 2 {
					err = errors.New(response.Status)
				}
				response.Body.Close()
			}
		}
		ended <- err
	}()
	return func() (int, error) {
		cancel()
		err := <-ended
		return answers, err
	}
}
