package appliance

import (
	"bytes"
	"fmt"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"os/exec"
	"regexp"
	"testing"
)

// netboot starts a machine from release A's network-boot files.
func netboot(t *testing.T, config string, disks ...string) *machine {
	const server = "http://" + serverAddress
	routes := http.NewServeMux()
	routes.Handle("/", http.FileServer(http.Dir(releaseA(t).file("netboot"))))
	routes.HandleFunc("/host.toml", func(w http.ResponseWriter, _ *http.Request) { fmt.Fprint(w, config) })
	routes.HandleFunc("/rack.ipxe", func(w http.ResponseWriter, _ *http.Request) {
		fmt.Fprintln(w, "#!ipxe")
		if config != "" {
			fmt.Fprintln(w, "set kiln-config "+server+"/host.toml")
		}
		fmt.Fprintln(w, "chain "+server+"/boot.ipxe")
	})
	return boot(t, options{disks: disks, serverPort: serve(t, routes), ipxe: server + "/rack.ipxe"})
}

// serve returns a port for options.serverPort.
func serve(t *testing.T, routes http.Handler) int {
	web := httptest.NewServer(routes)
	t.Cleanup(web.Close)
	return web.Listener.Addr().(*net.TCPAddr).Port
}

// usedDisk returns a disk with somebody's data, and a check that it is still so.
func usedDisk(t *testing.T) (path string, intact func() bool) {
	wanted(t)
	data, source := bytes.Repeat([]byte("somebody's data "), 1<<18), t.TempDir()+"/data"
	must(t, os.WriteFile(source, data, 0o600))
	path = newDisk(t, source, 16<<30)
	return path, func() bool { return exec.Command("cmp", "-n", fmt.Sprint(len(data)), source, path).Run() == nil }
}

func TestUnattendedInstall(t *testing.T) {
	used, intact := usedDisk(t)
	config := regexp.MustCompile(`ssh_keys.*`).ReplaceAllString(hostConfig("[install]\ndisk = \"largest\""), "")
	m := netboot(t, config, used, newDisk(t, "", 32<<30))
	m.awaitConsole(t, "installed on /dev/vdb")
	m.awaitOff(t)

	// The config now comes from the ESP.
	m.ipxe, m.serverPort = "", 0
	m.powerOn(t)
	m.awaitBase(t)
	m.runsFirecracker(t, "served", "echo", "served")
	contains(t, "the console", m.console(), `"Kiln" from HD(1,GPT`)
	if regexp.MustCompile(`(?i)sshd\[|login:`).MatchString(m.console()) {
		t.Error("a host without SSH keys offers a login")
	}

	// An image that is written over the disk keeps the data.
	w := m.newWitness(t)
	m.mustKiln(t, "pause", w.id)
	m.cutPower()
	output(t, exec.Command("dd", "bs=1M", "conv=notrunc", "if="+releaseA(t).file("kiln.raw"), "of="+m.disks[1]))
	m.config = hostConfig("")
	m.powerOn(t)
	m.awaitConsole(t, "keeping the data")
	m.awaitBase(t)
	m.mustKiln(t, "resume", w.id)
	w.survives(t, m)
	if !intact() {
		t.Error("the other disk was written")
	}
}

func TestAttendedInstallAsksBeforeItErases(t *testing.T) {
	used, intact := usedDisk(t)
	m := netboot(t, "", used)
	answer := func(question, text string) {
		m.awaitConsole(t, question)
		_, err := fmt.Fprintln(m.keyboard, text)
		must(t, err)
	}
	answer("which disk", "/dev/vda")
	answer("holds data", "yes")
	answer("which disk", "/dev/vda")
	if !intact() {
		t.Fatal("the disk was written without leave")
	}
	answer("holds data", "wipe")
	m.awaitConsole(t, "installed on /dev/vda")
	m.awaitOff(t)
}
