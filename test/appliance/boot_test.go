package appliance

import (
	"encoding/json"
	"os"
	"os/exec"
	"testing"

	"github.com/kilnvm/kiln/internal/doctor"
)

// full is the image that a partner ships, with the default template.
func full(t *testing.T) image {
	wanted(t)
	return build(t, "full", "--files", files(t, map[string]string{
		"usr/local/bin/partner": "#!/bin/sh\necho from the partner\n",
	}))
}

func TestFirstBoot(t *testing.T) {
	im := full(t)
	check := exec.Command("sha256sum", "--check", "SHA256SUMS")
	check.Dir = im.dir
	contains(t, "the checksums", output(t, check), "kiln.raw:", "kiln.raw.zst:", "kiln.bundle:", "netboot/initrd:", "packages.tsv:")
	compressed, err := os.Stat(im.file("kiln.raw.zst"))
	must(t, err)
	if t.Logf("the compressed image has %d MB", compressed.Size()/1e6); compressed.Size() >= 600e6 {
		t.Error("that is 600 MB or more")
	}

	disk := newDisk(t, "", 32<<30)
	write := exec.Command("sh", "-c", `zstd -dc "$0" | dd of="$1" bs=1M iflag=fullblock conv=notrunc,sparse`, im.file("kiln.raw.zst"), disk)
	output(t, write)
	m := boot(t, options{disks: []string{disk}, config: leastConfig(`hostname = "rack-1"`)})
	m.pinFromConsole(t)
	m.awaitBase(t)
	m.runsFirecracker(t, "42", "python3", "-c", "print(6 * 7)")

	contains(t, "the host", m.ssh(t, `
		hostname
		partner
		touch /usr/file 2>&1 || true
		veritysetup status root
		xfs_info /var/lib/kiln
		passwd --status root
		test -s /var/lib/kiln/system/journal/$(cat /efi/kiln/machine-id)/system.journal
		echo "failed units: $(systemctl --failed --no-legend)."
		echo "verify: $(systemd-analyze verify --man=no /usr/lib/systemd/system/{kiln*.*[^d],var-lib-kiln.mount} 2>&1)."
		echo "nx_huge_pages=$(cat /sys/module/kvm/parameters/nx_huge_pages)"
		sysctl() { echo "$1=$(cat /proc/sys/$1)"; }
		sysctl net/ipv4/ip_local_port_range
		sysctl kernel/numa_balancing
		echo "governor=$(cat /sys/module/cpufreq/parameters/default_governor)"`),
		"rack-1\n", "from the partner", "Read-only file system", "verified", im.RootHash, "reflink=1", "root L ",
		"failed units: .", "verify: .", "nx_huge_pages=never", "port_range=10000\t65535", "numa_balancing=0", "governor=performance")

	var findings []doctor.Finding
	must(t, json.Unmarshal([]byte(m.ssh(t, "kiln doctor --json")), &findings))
	for _, f := range findings {
		if f.Status != doctor.OK {
			t.Errorf("kiln doctor: %+v", f)
		}
	}
	if len(findings) == 0 {
		t.Error("kiln doctor checked nothing")
	}
}
