package appliance

import (
	"os"
	"os/exec"
	"path/filepath"
	"testing"

	"github.com/kilnvm/kiln/internal/appliance/recovery"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestSecureBootWithAnEncryptedDataDisk(t *testing.T) {
	wanted(t)
	key, certificate := filepath.Join(t.TempDir(), "db.key"), filepath.Join(t.TempDir(), "db.crt")
	output(t, exec.Command(testenv.Program(t, "openssl"), "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=Partner", "-keyout", key, "-out", certificate))
	signing := []string{"--secure-boot-key", key, "--secure-boot-cert", certificate}
	first, next := small(t, "signed-1", "raw", signing...), bundle(t, "signed-2", signing...)

	// The system disk has no room for data.
	info, err := os.Stat(first.file("kiln.raw"))
	must(t, err)
	_, recipient, err := recovery.NewKey()
	must(t, err)
	m := boot(t, options{
		disks:  []string{newDisk(t, first.file("kiln.raw"), info.Size()), newDisk(t, "", 16<<30)},
		config: hostConfig("recovery_recipients = ['" + recipient + "']\n[data]\ndisk = \"serial=disk1\"\nencrypt = \"tpm\""),
		tpm:    true, secureBoot: true,
	})
	m.awaitBase(t)
	contains(t, "the host", m.ssh(t, `
		echo SecureBoot $(od -An -tu1 -j4 /sys/firmware/efi/efivars/SecureBoot-*)
		findmnt -no SOURCE /var/lib/kiln
		cryptsetup status kiln-data
		cryptsetup luksDump /dev/vdb1`),
		"SecureBoot 1", "/dev/mapper/kiln-data", "no_read_workqueue no_write_workqueue", "systemd-tpm2", "tpm2-hash-pcrs:   7", "systemd-recovery")

	w := m.newWitness(t)
	m.mustKiln(t, "host", "update", next)
	m.awaitSlots(t, "b=signed-2 good, a=signed-1 good")
	w.survives(t, m)
}
