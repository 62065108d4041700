package hostsetup

import (
	"errors"
	"io"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/appliance/hostconfig"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestUserDataIsTheConfig(t *testing.T) {
	for _, drive := range drives {
		m := newMachine(t)
		// The drive's files are there all along, since nothing is mounted.
		give := func(text string) Status {
			m.check(errors.Join(os.RemoveAll(m.path("/run")), m.write("/dev/disk/by-label/"+drive.label, ""), m.write(driveDir+"/"+drive.file, text)))
			m.check(errors.Join(m.Find(t.Context(), "", io.Discard), m.Apply(t.Context())))
			return m.status()
		}
		m.want(give("#cloud-config\nhostname: a\n").Config.Fault, drive.name, "for cloud-init")
		m.want(give(strings.Repeat("#", 2*hostconfig.MaxSize)).Config.Fault, "larger than 1 MiB")
		status := give(testenv.UTF16(named("seeded")))
		m.want(status.Hostname+status.Config.Source+m.asked, "seeded", drive.name, "-o ro,", "umount")
		m.check(m.write(esp, named("esp")))
		m.want(give(named("seeded")).Hostname, "esp")
	}
}

func TestASeedIsFetchedOverTheNetworkThatTheKernelIsToldOf(t *testing.T) {
	m := newMachine(t)
	var network string
	server := httptest.NewServer(http.HandlerFunc(func(w http.ResponseWriter, r *http.Request) {
		network = m.read(hostconfig.NetworkDir+"/50-kiln-bond.netdev") + m.read(hostconfig.NetworkDir+"/50-kiln-vlan.netdev")
		_, _ = io.WriteString(w, named(strings.ReplaceAll(r.URL.Path[1:], "/", "-")))
	}))
	defer server.Close()
	const bonded = " kiln.network.interfaces=eno1,eno2 kiln.network.bond=802.3ad kiln.network.vlan=100"
	m.check(m.write("/proc/cmdline", "ds=nocloud;h=other;s="+server.URL+"/first/"+bonded))
	m.want(m.boot("").Hostname, "first-user-data")
	m.want(network, "Mode=802.3ad", "Id=100")

	m.check(errors.Join(m.write("/proc/cmdline", ""), m.write("/sys/class/dmi/id/product_serial", "ds=nocloud-net;seedfrom="+server.URL+"/second\n")))
	m.want(m.boot("").Hostname, "second-user-data")
	for arguments, want := range map[string]string{
		"kiln.network.valn=1":     "there is no argument",
		"kiln.network.vlan=ten":   "no valid value",
		"kiln.network.vlan=10":    "kiln.network.interfaces",
		"kiln.network.dns=a,[b]=": "kiln.network.dns",
	} {
		m.check(m.write("/proc/cmdline", arguments))
		m.want(m.boot("").Config.Fault, want)
	}
}

func TestABondHasItsFirstPortsAddressAndNoBMC(t *testing.T) {
	m := newMachine(t)
	for name, port := range map[string][2]string{"ena": {"02:00:00:00:0b:0c", "cdc_ether"}, "eno1": {"52:54:00:00:00:01", "ice"}, "eno2": {"52:54:00:00:00:02", "ice"}} {
		dir := "/sys/class/net/" + name
		m.check(errors.Join(m.write(dir+"/address", port[0]), m.write(dir+"/device/uevent", ""), os.Symlink("../drivers/"+port[1], m.path(dir+"/device/driver"))))
	}
	for ports, want := range map[string]string{"'en*'": "01", "'eno9', 'eno2', 'eno1'": "02", "'52-54-00-00-00-02', 'en*'": "02"} {
		m.check(m.write(esp, named("{mac}")+"[network]\nbond = '802.3ad'\ninterfaces = ["+ports+"]"))
		m.want(m.boot("").Hostname+m.read(hostconfig.NetworkDir+"/50-kiln-bond.netdev"), "525400000001", "MACAddress=52:54:00:00:00:"+want)
	}
	m.check(m.write(esp, named("{mac}")+"[network]\nbond = '802.3ad'\ninterfaces = ['en*']"))
	m.boot("")
	m.want(m.read(hostconfig.NetworkDir+"/50-kiln-port0.network"), "Driver=!", "cdc_ether")
}
