package appliance

import (
	"bytes"
	"cmp"
	"encoding/base64"
	"errors"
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
	// sector is the size of their sectors, unless it is 512.
	sector int
	// drives are files too, for NVMe with sectors of 4 KiB. Each has the serial number driveN.
	drives []string
	// config, unless empty, is given as the credential kiln.host. See hostConfig.
	config string
	// serverPort, unless zero, is a port of loopback that the machine reaches at
	// serverAddress:80.
	serverPort int
	// ipxe, unless empty, is the URL of a script. The machine boots iPXE, which
	// runs it, and goes off instead of restarting.
	ipxe string
	// signedIPXE is the program to run in place of Debian's.
	signedIPXE      string
	tpm, secureBoot bool
	// key is the operator's, unless that is operatorKey.
	key string
	// ports, unless nil, holds QEMU's arguments for the ports that lead to the netdev net.
	ports []string
	// waitsForClock keeps the wait for a time server, of which there is none.
	waitsForClock bool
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

	dir                           string // the firmware's variables and the TPM's state
	apiPort, sshPort, monitorPort int
	log                           string
	read                          int // how much of the log awaitConsole has passed
	qemuProcess                   *exec.Cmd
	keyboard                      io.Writer
	off                           chan struct{}
}

// boot switches a new machine on, and does not wait for it.
func boot(t *testing.T, o options) *machine {
	t.Helper()
	wanted(t)
	m := &machine{options: o, bin: binDir, dir: tempDir(t), apiPort: freePort(t), sshPort: freePort(t), monitorPort: freePort(t)}
	m.key = cmp.Or(m.key, operatorKey)
	m.log = filepath.Join(home, "logs", strings.ReplaceAll(t.Name(), "/", "-")+".log")
	must(t, os.WriteFile(m.log, nil, 0o644))
	output(t, exec.Command("cp", emulator(t)+"/share/OVMF/OVMF_VARS_4M.fd", m.dir+"/variables"))
	var err error
	m.client, err = api.NewClient(m.url(), m.key)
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
	m.awaitConsole(t, `Fingerprint: +[0-9a-f]{64}`)
	m.pin(t, m.console()[m.read-64:m.read])
}

func (m *machine) pin(t *testing.T, fingerprint string) {
	var err error
	m.fingerprint = fingerprint
	m.client, err = api.NewClient(m.url(), m.key, api.WithFingerprint(m.fingerprint))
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
		"-machine", board, "-serial", "stdio", "-monitor", fmt.Sprintf("tcp:127.0.0.1:%d,server=on,wait=off", m.monitorPort),
		"-drive", "if=pflash,format=raw,readonly=on,file=" + usr + "/share/OVMF/" + firmware,
		"-drive", "if=pflash,format=raw,file=" + m.dir + "/variables",
	}
	if m.ipxe != "" {
		network += ",bootfile=" + m.ipxe
		args = append(args, "-no-reboot", "-kernel", cmp.Or(m.signedIPXE, usr+"/lib/ipxe/ipxe.efi"))
	}
	if args = append(append(args, "-netdev", network), m.ports...); m.ports == nil {
		args = append(args, "-device", "virtio-net-pci,netdev=net,romfile=")
	}
	attach := func(device, name string, sector int, files []string) {
		for i, file := range files {
			// What QEMU has written outlives it, flushed or not.
			args = append(args, "-drive", fmt.Sprintf("if=none,id=%s%d,format=raw,cache=unsafe,discard=unmap,detect-zeroes=unmap,file=%s", name, i, file),
				"-device", fmt.Sprintf("%s,drive=%s%d,serial=%[2]s%[3]d,id=%[2]s%[3]d-device,logical_block_size=%d,physical_block_size=%[4]d", device, name, i, sector))
		}
	}
	attach("virtio-blk-pci", "disk", cmp.Or(m.sector, 512), m.disks)
	attach("nvme", "drive", 4096, m.drives)
	if !m.waitsForClock {
		args = append(args, credential("systemd.unit-dropin.kiln-clock.service", "[Unit]\nConditionPathExists=/absent\n")...)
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

// tell gives QEMU's monitor a command, which must print nothing.
func (m *machine) tell(t *testing.T, command string) {
	t.Helper()
	conn, err := net.Dial("tcp", fmt.Sprint("127.0.0.1:", m.monitorPort))
	must(t, err)
	defer conn.Close()
	_, err = fmt.Fprintln(conn, command)
	must(t, errors.Join(err, conn.SetDeadline(time.Now().Add(time.Minute))))
	var said []byte
	for piece := make([]byte, 4096); bytes.Count(said, []byte("(qemu) ")) < 2; {
		n, err := conn.Read(piece)
		must(t, err)
		said = append(said, piece[:n]...)
	}
	// After its greeting, it echoes the command.
	if lines := strings.Split(string(said), "\n"); len(lines) > 3 {
		t.Fatalf("%s: %q", command, lines[2:])
	}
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
