package hostconfig

import (
	"bufio"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// networkd warns, by file and line, of each setting that it cannot use.
func TestNetworkdTakesEverySetting(t *testing.T) {
	const networkd = "/lib/systemd/systemd-networkd"
	if _, err := os.Stat(networkd); err != nil || exec.Command("unshare", "--net", "--mount", "true").Run() != nil {
		t.Skip("needs systemd-networkd, and the right to make namespaces")
	}
	for _, network := range []Networks{
		{Network: Network{DNS: []string{"192.0.2.53"}}},
		mustParse(t, racked).common.Networks,
		{Network: Network{
			Interfaces: []string{"en*", "52:54:00:aa:00:02"}, Bond: "802.3ad", VLAN: 100, MTU: 9000,
			Addresses: []string{"192.0.2.10/24", "2001:db8::10/64"}, Gateways: []string{"192.0.2.1", "fe80::1"},
		}},
	} {
		dir, files := t.TempDir(), network.Files(Machine{MACs: []string{"52:54:00:aa:00:02"}})
		files["50-kiln-witness.network"] = "[Match]\nName=absent\n[Network]\nNonsense=yes\n"
		for name, content := range files {
			if err := os.WriteFile(filepath.Join(dir, filepath.Base(name)), []byte(content), 0o644); err != nil {
				t.Fatal(err)
			}
		}
		cmd := exec.Command("unshare", "--net", "--mount", "sh", "-ec",
			`mount -t tmpfs -o mode=755 run /run; mkdir -p $1; cp "$2"/* $1; exec timeout 60 $0 2>&1`, networkd, NetworkDir, dir)
		cmd.Env = append(os.Environ(), "SYSTEMD_LOG_TARGET=console")
		output, err := cmd.StdoutPipe()
		if err == nil {
			err = cmd.Start()
		}
		if err != nil {
			t.Fatal(err)
		}
		var complaints []string
		for lines := bufio.NewScanner(output); lines.Scan() && !strings.Contains(lines.Text(), "Enumeration completed"); {
			if strings.Contains(lines.Text(), "/50-kiln-") {
				complaints = append(complaints, lines.Text())
			}
		}
		_, _ = cmd.Process.Signal(os.Interrupt), cmd.Wait()
		if len(complaints) != 1 || !strings.Contains(complaints[0], "Nonsense") {
			t.Errorf("of %+v networkd says %q, and should object only to the witness", network, complaints)
		}
	}
}
