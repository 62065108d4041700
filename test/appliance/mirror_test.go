package appliance

import (
	"slices"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/internal/appliance/recovery"
)

// A ledger is a sandbox that keeps writing numbered files to its disk.
type ledger struct{ witness }

func (m *machine) newLedger(t *testing.T) ledger {
	l := ledger{m.newWitness(t)}
	m.mustKiln(t, "exec", "-d", l.id, "--", "sh", "-ec",
		`mkdir /ledger; cd /ledger; while :; do head -c 65536 /dev/urandom >$((i += 1)); sync; md5sum $i >>/sums; busybox usleep 2000000; done`)
	return l
}

// holds waits for more files, and reads them all from the host's disk.
func (l ledger) holds(t *testing.T, m *machine) {
	t.Helper()
	l.survives(t, m)
	m.mustKiln(t, "exec", l.id, "--", "sh", "-ec", `n=$(wc -l </sums); while [ "$(wc -l </sums)" -lt $((n + 2)) ]; do busybox usleep 500000; done`)
	m.ssh(t, "sync; echo 3 >/proc/sys/vm/drop_caches")
	m.mustKiln(t, "exec", l.id, "--", "sh", "-ec", `echo 3 >/proc/sys/vm/drop_caches; cd /ledger; md5sum -c /sums`)
}

func TestADataMirrorLosesAMember(t *testing.T) {
	m := boot(t, options{
		disks: []string{newDisk(t, releaseA(t).file("kiln.raw"), 32<<30)}, drives: []string{newDisk(t, "", 8<<30), newDisk(t, "", 8<<30)},
		config: hostConfig("[data]\ndisk = 'transport=nvme'\nraid = 'mirror'"), lean: true,
	})
	m.awaitBase(t)
	l := m.newLedger(t)
	contains(t, "the status", m.awaitStatus(t, `Array md0 +raid1, 2 of 2 members working\n`), "drive0, 0% worn")

	m.tell(t, "qom-set /machine/peripheral/drive1-device smart_critical_warning 4")
	m.tell(t, "drive_del drive0")
	l.holds(t, m)
	m.awaitStatus(t, `Warning +the array md0 has 1 of 2 members working; failed: nvme\dn1p1 \(.*drive0`)
	m.awaitStatus(t, `Warning +the drive nvme\d \(.*drive1\) says that it is no longer reliable`)
	contains(t, "the metrics", m.metrics(t), `kiln_array_members{array="md0",figure="working"} 1`, `kiln_array_members{array="md0",figure="wanted"} 2`, `serial="drive1"} 1`)
	m.runsFirecracker(t, "new", "echo", "new")

	swap := func(drives ...string) {
		m.mustKiln(t, "pause", l.id)
		m.cutPower()
		m.drives = drives
		m.powerOn(t)
		m.awaitBase(t)
		m.mustKiln(t, "resume", l.id)
	}
	// Once it is whole again, the member that has been rebuilt has to do alone.
	outlives := func(other string) {
		m.awaitStatus(t, `2 of 2 members working\n`)
		m.tell(t, "drive_del "+other)
		l.holds(t, m)
	}
	// The first comes back, having fallen behind. A blank one that is a little smaller replaces the second.
	swap(m.drives...)
	outlives("drive1")
	swap(m.drives[0], newDisk(t, "", 8<<30-32<<20))
	outlives("drive0")

	// Two members that have each gone on alone are not made one.
	both := m.drives
	for _, drives := range [][]string{both[:1], both} {
		m.cutPower()
		m.drives = drives
		m.powerOn(t)
		m.awaitBase(t)
	}
	m.awaitStatus(t, "1 of 2 members working; .* may hold data that the array lacks")
}

func TestAnEncryptedMirrorOfFourDisks(t *testing.T) {
	disks := []string{newDisk(t, releaseA(t).file("kiln.raw"), 5<<30)}
	for range 4 {
		disks = append(disks, newDisk(t, "", 8<<30))
	}
	_, recipient, err := recovery.NewKey()
	must(t, err)
	config := "recovery_recipients = ['" + recipient + "']\ndata = { disk = 'serial=disk*', raid = 'mirror', encrypt = 'tpm' }"
	m := boot(t, options{disks: disks, config: hostConfig(config), tpm: true, lean: true})
	m.awaitBase(t)
	l := m.newLedger(t)
	m.tell(t, "drive_del disk2")
	l.holds(t, m)
	m.awaitStatus(t, "raid10, 3 of 4 members working")
	m.mustKiln(t, "pause", l.id)
	m.cutPower()
	m.disks = slices.Delete(disks, 2, 3)
	m.powerOn(t)
	m.awaitBase(t)
	m.mustKiln(t, "resume", l.id)
	l.holds(t, m)
}

func TestASystemMirrorLosesEitherDisk(t *testing.T) {
	next := bundle(t, "B")
	m := boot(t, options{
		disks:  []string{newDisk(t, releaseA(t).file("kiln.raw"), 12<<30), newDisk(t, "", 12<<30)},
		config: hostConfig("[system]\nmirror = 'size>=10G'"), lean: true,
	})
	m.awaitBase(t)
	l := m.newLedger(t)
	const whole = `(?s)Array md0 +raid1, 2 of 2.*Array system +raid1, 2 of 2`
	m.awaitStatus(t, whole)
	m.skipConsole()
	m.mustKiln(t, "host", "update", next)
	m.awaitConsole(t, "the system is mirrored on /dev/vdb")
	identity := m.ssh(t, "cat /etc/machine-id")

	// The host reads all of its root, and restarts its node, without the disk that it booted from.
	m.tell(t, "drive_del disk0")
	l.holds(t, m)
	m.awaitStatus(t, `Warning +the array system has 1 of 2 members working; the disk that the host booted from has failed`)
	m.ssh(t, "dd if=/dev/mapper/root of=/dev/null bs=1M iflag=direct; systemctl restart kiln")
	l.holds(t, m)

	// The other disk boots the update, and fills a blank one, which then boots alone.
	for _, keep := range []int{1, 0} {
		m.mustKiln(t, "pause", l.id)
		m.cutPower()
		m.disks[1-keep] = newDisk(t, "", 12<<30)
		m.powerOn(t)
		m.awaitBase(t)
		m.mustKiln(t, "resume", l.id)
		l.holds(t, m)
		if status := m.mustKiln(t, "host", "status"); !strings.Contains(status, "slot b, good: B") || m.ssh(t, "cat /etc/machine-id") != identity {
			t.Errorf("disk %d boots another host:\n%s", keep, status)
		}
		if keep == 1 {
			m.awaitStatus(t, whole)
		}
	}
}

func TestASystemMirrorThatIsAddedLaterKeepsTheData(t *testing.T) {
	m := boot(t, options{disks: []string{newDisk(t, releaseA(t).file("kiln.raw"), 12<<30), newDisk(t, "", 12<<30)}, config: hostConfig(""), lean: true})
	m.awaitBase(t)
	w := m.newWitness(t)
	m.mustKiln(t, "host", "apply-config", files(t, map[string]string{"host.toml": hostConfig("[system]\nmirror = 'size>=10G'")})+"/host.toml")
	m.awaitStatus(t, "Array system +raid1, 2 of 2")
	m.mustKiln(t, "pause", w.id)
	m.cutPower()

	// The firmware now prefers the disk that has no data.
	slices.Reverse(m.disks)
	m.powerOn(t)
	m.awaitBase(t)
	contains(t, "the disks", m.ssh(t, "readlink /run/kiln-boot/disk /run/kiln-boot/data"), "/dev/vda\n/dev/vdb4")
	m.mustKiln(t, "resume", w.id)
	w.survives(t, m)
}
