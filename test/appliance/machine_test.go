package appliance

import (
	"encoding/base64"
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

// serverAddress stands, in a machine's network, for this machine's loopback.
const serverAddress = "10.0.2.100"

// spared are units that cost an emulated boot much, and play no part in an update.
var spared = strings.Fields(`kiln-host-console.service systemd-resolved.service systemd-logind.service
	systemd-networkd-persistent-storage.service dev-hugepages.mount dev-mqueue.mount sys-kernel-debug.mount
	sys-kernel-tracing.mount sys-kernel-config.mount sys-fs-fuse-connections.mount modprobe@configfs.service
	modprobe@drm.service modprobe@efi_pstore.service modprobe@fuse.service systemd-pstore.service`)

// options describe a machine.
type options struct {
	// disks are files. Each has the serial number diskN.
	disks []string
	// config, unless empty, is given as the credential kiln.host. See hostConfig.
	config string
	// serverPort, unless zero, is a port of loopback that the machine reaches at
	// serverAddress:80.
	serverPort int
	// ipxe, unless empty, is the URL of a script. The machine boots iPXE, which
	// runs it, and goes off instead of restarting.
	ipxe            string
	tpm, secureBoot bool
	// lean leaves out the units in spared. It does not work with ipxe.
	lean bool
	// summary keeps the console's summary on a lean machine.
	summary bool
	// qemu holds further arguments.
	qemu []string
}

// A machine is an emulated server. Its options may be changed while it is off.
type machine struct {
	options
	// client has the operator's key.
	client *api.Client
	// fingerprint is what client and kiln pin. Without one they speak plain HTTP.
	fingerprint string
	bin         string // the folder of the program that kiln runs

	dir              string // the firmware's variables and the TPM's state
	apiPort, sshPort int
	log              string
	read             int // how much of the log awaitConsole has passed
	qemuProcess      *exec.Cmd
	keyboard         io.Writer
	off              chan struct{}
}

// boot switches a new machine on, and does not wait for it.
func boot(t *testing.T, o options) *machine {
	t.Helper()
	wanted(t)
	m := &machine{options: o, bin: binDir, dir: tempDir(t), apiPort: freePort(t), sshPort: freePort(t)}
	m.log = filepath.Join(home, "logs", strings.ReplaceAll(t.Name(), "/", "-")+".log")
	must(t, os.WriteFile(m.log, nil, 0o644))
	output(t, exec.Command("cp", emulator(t)+"/share/OVMF/OVMF_VARS_4M.fd", m.dir+"/variables"))
	var err error
	m.client, err = api.NewClient(m.url(), operatorKey)
	must(t, err)
	m.powerOn(t)
	t.Cleanup(m.cutPower)
	return m
}

// serving boots a release from a larger disk, and waits until it has a template.
func serving(t *testing.T, im image, config string) *machine {
	t.Helper()
	m := boot(t, options{disks: []string{newDisk(t, im.file("kiln.raw"), 32<<30)}, config: hostConfig(config)})
	m.awaitBase(t)
	return m
}

func (m *machine) url() string {
	if m.fingerprint != "" {
		return fmt.Sprint("https://127.0.0.1:", m.apiPort)
	}
	return fmt.Sprint("http://127.0.0.1:", m.apiPort)
}

// pinFromConsole waits for a fingerprint, and has the operator trust it from then on.
func (m *machine) pinFromConsole(t *testing.T) {
	t.Helper()
	const shown = `Fingerprint: +([0-9a-f]{64})`
	m.awaitConsole(t, shown)
	m.fingerprint = regexp.MustCompile(shown).FindStringSubmatch(m.console())[1]
	var err error
	m.client, err = api.NewClient(m.url(), operatorKey, api.WithFingerprint(m.fingerprint))
	must(t, err)
}

func freePort(t *testing.T) int {
	l, err := net.Listen("tcp", "127.0.0.1:0")
	must(t, err)
	defer l.Close()
	return l.Addr().(*net.TCPAddr).Port
}

func (m *machine) arguments(t *testing.T, usr string) []string {
	board, firmware := "q35,sata=off,smbus=off,vmport=off,i8042=off,smm=off", "OVMF_CODE_4M.fd"
	if m.secureBoot {
		board, firmware = strings.Replace(board, "smm=off", "smm=on", 1), "OVMF_CODE_4M.secboot.fd"
	}
	// restrict=on drops every packet that no rule here names.
	network := fmt.Sprintf("user,id=net,restrict=on,ipv6=off,hostname=leased,hostfwd=tcp:127.0.0.1:%d-:7070,hostfwd=tcp:127.0.0.1:%d-:22", m.apiPort, m.sshPort)
	if m.serverPort != 0 {
		network += fmt.Sprintf(",guestfwd=tcp:%s:80-cmd:/proc/%d/exe %s %d", serverAddress, os.Getpid(), relayVerb, m.serverPort)
	}
	args := []string{
		"-machine", board, "-serial", "stdio",
		"-drive", "if=pflash,format=raw,readonly=on,file=" + usr + "/share/OVMF/" + firmware,
		"-drive", "if=pflash,format=raw,file=" + m.dir + "/variables",
	}
	if m.ipxe != "" {
		network += ",bootfile=" + m.ipxe
		args = append(args, "-no-reboot", "-kernel", usr+"/lib/ipxe/ipxe.efi")
	}
	args = append(args, "-netdev", network, "-device", "virtio-net-pci,netdev=net,romfile=")
	for i, disk := range m.disks {
		// What QEMU has written outlives it, flushed or not.
		args = append(args, "-drive", fmt.Sprintf("if=none,id=disk%d,format=raw,cache=unsafe,discard=unmap,file=%s", i, disk),
			"-device", fmt.Sprintf("virtio-blk-pci,drive=disk%d,serial=disk%[1]d", i))
	}
	if m.config != "" {
		args = append(args, credential("kiln.host", m.config)...)
	}
	// A sound trial can outlast the usual limit on a busy machine.
	args = append(args, credential("systemd.unit-dropin.kiln-trial-deadline.timer", "[Timer]\nOnStartupSec=\nOnStartupSec=1h\n")...)
	if m.lean {
		masked := slices.DeleteFunc(slices.Clone(spared), func(unit string) bool { return m.summary && unit == "kiln-host-console.service" })
		args = append(args, "-smbios", "type=11,value=io.systemd.stub.kernel-cmdline-extra=systemd.mask="+strings.Join(masked, " systemd.mask="))
	}
	if m.tpm {
		args = append(args, startTPM(t, m.dir)...)
	}
	return append(args, m.qemu...)
}

func credential(name, text string) []string {
	return []string{"-smbios", "type=11,value=io.systemd.credential.binary:" + name + "=" + base64.StdEncoding.EncodeToString([]byte(text))}
}

func (m *machine) powerOn(t *testing.T) {
	t.Helper()
	usr := emulator(t)
	log, err := os.OpenFile(m.log, os.O_WRONLY|os.O_APPEND, 0)
	must(t, err)
	defer log.Close()
	cmd, off := qemuCommand(usr, m.arguments(t, usr)...), make(chan struct{})
	cmd.Stdout, cmd.Stderr = log, log
	m.keyboard, err = cmd.StdinPipe()
	must(t, err)
	must(t, cmd.Start())
	m.qemuProcess, m.off = cmd, off
	go func() {
		_ = cmd.Wait()
		close(off)
	}()
}

// cutPower loses whatever the machine has not written to its disks.
func (m *machine) cutPower() {
	_ = m.qemuProcess.Process.Kill()
	<-m.off
}

func (m *machine) isOff() bool {
	select {
	case <-m.off:
		return true
	default:
		return false
	}
}

func (m *machine) console() string {
	text, _ := os.ReadFile(m.log)
	return string(text)
}

// await repeats check until it returns nil.
func (m *machine) await(t *testing.T, what string, check func() error) {
	t.Helper()
	for start := time.Now(); ; time.Sleep(2 * time.Second) {
		off, err := m.isOff(), check()
		if err == nil {
			t.Logf("%s: after %.0f s", what, time.Since(start).Seconds())
			return
		}
		if off || time.Since(start) > patience {
			text := m.console()
			t.Fatalf("waiting for %s: %v (machine off: %t); %s ends:\n%s", what, err, off, m.log, text[max(0, len(text)-3000):])
		}
	}
}

// awaitConsole waits for a pattern to appear after the last one awaited.
func (m *machine) awaitConsole(t *testing.T, pattern string) {
	t.Helper()
	m.await(t, pattern, func() error {
		found := regexp.MustCompile(pattern).FindStringIndex(m.console()[m.read:])
		if found == nil {
			return fmt.Errorf("not on the console")
		}
		m.read += found[1]
		return nil
	})
}

// skipConsole has awaitConsole ignore all that has been printed so far.
func (m *machine) skipConsole() { m.read = len(m.console()) }

func (m *machine) awaitOff(t *testing.T) {
	t.Helper()
	m.await(t, "the machine to go off", func() error {
		if !m.isOff() {
			return fmt.Errorf("it is on")
		}
		return nil
	})
}
