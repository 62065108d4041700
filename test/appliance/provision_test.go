package appliance

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
)

// seed returns an ISO 9660 image with a label and files, as cloud-init's users make one.
func seed(t *testing.T, label string, contents map[string]string) string {
	path := filepath.Join(tempDir(t), "seed.iso")
	output(t, exec.Command("genisoimage", "-quiet", "-J", "-r", "-V", label, "-o", path, files(t, contents)))
	return path
}

// spcr returns QEMU's arguments for a second serial port, which the firmware names as its console.
func spcr(t *testing.T, log string) []string {
	// The table's body has the port's type, then its address among the I/O ports, and at 22 its rate.
	body := make([]byte, 44)
	body[4], body[5], body[22] = 1, 8, 7
	binary.LittleEndian.PutUint64(body[8:], 0x2f8)
	path := filepath.Join(t.TempDir(), "spcr")
	must(t, os.WriteFile(path, body, 0o600))
	return []string{"-acpitable", "sig=SPCR,rev=2,data=" + path, "-serial", "file:" + log}
}

func TestAServerFromIronic(t *testing.T) {
	// Ironic moves the backup table to the disk's end, and adds a partition there.
	const diskSize, driveSize = 32 << 30, 64 << 20
	disk := newDisk(t, releaseA(t).file("kiln.raw"), diskSize)
	drive := seed(t, "config-2", map[string]string{"openstack/latest/user_data": hostConfig("hostname = 'ironic'"), "openstack/latest/meta_data.json": "{}"})
	output(t, exec.Command("sh", "-ec", `sfdisk --relocate gpt-bak-std "$0"; echo "$(($2 / 512)),+" | sfdisk --append "$0"; dd if="$1" of="$0" bs=1M seek=$(($2 >> 20)) conv=notrunc`,
		disk, drive, fmt.Sprint(diskSize-driveSize)))
	second := filepath.Join(home, "logs", t.Name()+"-ttyS1.log")
	bmc := []string{"-device", "qemu-xhci", "-netdev", "user,id=bmc,restrict=on,ipv6=off,net=169.254.3.0/24", "-device", "usb-net,netdev=bmc"}
	m := boot(t, options{disks: []string{disk}, qemu: append(spcr(t, second), bmc...), waitsForClock: true})
	m.awaitBase(t)
	w := m.newWitness(t)
	contains(t, "the status", m.mustKiln(t, "host", "status"), "ironic", "the config drive")

	t.Run("the console is on the firmware's port", func(t *testing.T) {
		m.await(t, "the summary", func() error {
			if text, _ := os.ReadFile(second); !strings.Contains(string(text), "serving http") || !strings.Contains(string(text), "making the data partition") {
				return errors.New("it is not on ttyS1")
			}
			return nil
		})
	})
	t.Run("a BMC's link is no uplink", func(t *testing.T) {
		link := strings.Fields(m.ssh(t, "name=$(ls /sys/bus/usb/devices/*/net); ip -brief link show $name"))
		if text, _ := os.ReadFile(second); link[1] != "DOWN" || strings.Contains(string(text), link[2]) {
			t.Errorf("the link is %q, or is on the console", link)
		}
	})
	t.Run("the node waits for the clock, but not for ever", func(t *testing.T) {
		journal := m.mustKiln(t, "host", "logs", "--unit", "kiln*", "-n", "1000")
		if gaveUp := strings.Index(journal, "no time server has answered"); gaveUp < 0 || gaveUp > strings.Index(journal, "node ready") {
			t.Errorf("the journal has:\n%s", journal)
		}
	})
	t.Run("a panic is kept", func(t *testing.T) {
		m.mustKiln(t, "pause", w.id)
		m.ssh(t, "systemd-run --on-active=1 --timer-property=AccuracySec=1 sh -c 'echo c >/proc/sysrq-trigger'")
		m.awaitStatus(t, "Last panic .*sysrq triggered crash")
		contains(t, "the metrics", m.metrics(t), "kiln_last_panic_timestamp_seconds")
		m.mustKiln(t, "resume", w.id)
		w.survives(t, m)
	})
}

func TestAServerFromNoCloudWithAStripeAndLargeSectors(t *testing.T) {
	im := small(t, "4k", "raw", "--sector-size", "4096")
	config := hostConfig("[data]\ndisk = 'transport=nvme, largest'\nraid = 'stripe'\ncount = 2")
	m := boot(t, options{
		disks: []string{newDisk(t, im.file("kiln.raw"), 5<<30)}, sector: 4096, lean: true,
		drives: []string{newDisk(t, "", 8<<30), newDisk(t, "", 6<<30), newDisk(t, "", 8<<30)},
		qemu: []string{
			"-drive", "if=none,id=seed,media=cdrom,file=" + seed(t, "cidata", map[string]string{"user-data": config, "meta-data": ""}),
			"-device", "virtio-scsi-pci", "-device", "scsi-cd,drive=seed",
		},
	})
	m.awaitBase(t)
	w := m.newWitness(t)
	m.mustKiln(t, "host", "reboot")
	w.survives(t, m)
	contains(t, "the status", m.awaitStatus(t, "raid0, 2 of 2 members working"), "the NoCloud drive")
	contains(t, "the disks", m.ssh(t, `df -BG --output=size /var/lib/kiln; echo "$(lsblk -no SERIAL,PTTYPE | grep drive1 | xargs)."`), "16G", "drive1.")
}
