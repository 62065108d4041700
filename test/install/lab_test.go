package install

import (
	"fmt"
	"os"
	"os/exec"
	"testing"

	"github.com/kilnvm/kiln/api"
)

// labPackages is where the lab sees the packages. The variable marks a throw-away host.
const labPackages, inLab = "/opt/packages", "KILN_TEST_PACKAGE_IN_LAB"

// againInLab runs the test in the lab, where it may install the versions 1.0 and 1.1.
func againInLab(t *testing.T, flags ...string) {
	dir := t.TempDir()
	pack(t, dir, "1.0", "-tarball=false")
	pack(t, dir, "1.1", "-tarball=false")
	self, err := os.Executable()
	check(t, err)
	check(t, labCommand(t, append(flags, "--put", dir+"="+labPackages, "--put", self+"=/opt/install.test", "--env", inLab+"=1",
		"--", "/opt/install.test", "-test.v", "-test.run=^"+t.Name()+"$")...).Run())
}

// A labHost is the lab, as such a test sees it.
type labHost struct{ t *testing.T }

func newLabHost(t *testing.T) labHost {
	h := labHost{t}
	t.Cleanup(func() {
		if t.Failed() {
			t.Log(h.sh("journalctl --no-pager --lines=60 --unit='kiln*'"))
		}
	})
	// What built the lab's disk left this to keep services from starting.
	h.sh("rm -f /usr/sbin/policy-rc.d")
	return h
}

func (h labHost) sh(script string) string {
	h.t.Helper()
	return output(h.t, exec.Command("sh", "-ec", script))
}

func (h labHost) expect(script, want string) {
	h.t.Helper()
	if got := h.sh(script); got != want {
		h.t.Errorf("%s printed %q, want %q", script, got, want)
	}
}

// configure restarts the node with more settings, and returns its operator's client.
func (h labHost) configure(settings string) *api.Client {
	h.sh(fmt.Sprintf(`printf '%s\noperator_key_sha256 = "%s"\n[sandbox]\nstart_timeout = "10m"\n[pool]\nslots = 1\n' >>/etc/kiln/node.toml; systemctl restart kiln`, settings, operatorHash))
	c, err := api.NewClient("http://127.0.0.1:7070", operatorKey)
	check(h.t, err)
	return c
}
