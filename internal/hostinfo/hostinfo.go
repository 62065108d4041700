// Package hostinfo answers what this host is and which VMMs it can run.
package hostinfo

import (
	"bufio"
	"cmp"
	"fmt"
	"io"
	"os"
	"regexp"
	"runtime"
	"slices"
	"strings"

	"golang.org/x/mod/semver"
	"golang.org/x/sys/unix"
)

// CPUModel names the processor closely enough to tell whether a memory snapshot
// from another host can run here, as in "AuthenticAMD/25/1": vendor, family and
// model. The marketing name is left out, since it varies with core count and
// clock rate among processors that a guest cannot tell apart.
func CPUModel() string { return readCPU().model() }

// Virtual reports whether this host is itself a guest, of a hypervisor or an emulator.
func Virtual() bool { return slices.Contains(strings.Fields(readCPU()["flags"]), "hypervisor") }

// KernelSeries returns the host kernel's major and minor version, as in "6.12".
func KernelSeries() string {
	var name unix.Utsname
	if err := unix.Uname(&name); err != nil {
		return "unknown"
	}
	return Series(unix.ByteSliceToString(name.Release[:]))
}

var seriesPattern = regexp.MustCompile(`^\d+\.\d+`)

// Series shortens a kernel's release to its first two numbers.
func Series(release string) string { return cmp.Or(seriesPattern.FindString(release), release) }

// OlderSeries reports whether one series of kernel came before another.
func OlderSeries(a, b string) bool { return semver.Compare("v"+a, "v"+b) < 0 }

// A cpu holds the fields of the first processor in /proc/cpuinfo.
type cpu map[string]string

func readCPU() cpu {
	f, err := os.Open("/proc/cpuinfo")
	if err != nil {
		return nil
	}
	defer f.Close()
	return parseCPU(f)
}

func parseCPU(r io.Reader) cpu {
	c := cpu{}
	for lines := bufio.NewScanner(r); lines.Scan() && lines.Text() != ""; {
		key, value, _ := strings.Cut(lines.Text(), ":")
		c[strings.TrimSpace(key)] = strings.TrimSpace(value)
	}
	return c
}

func (c cpu) model() string {
	switch {
	case c["vendor_id"] != "":
		return fmt.Sprintf("%s/%s/%s", c["vendor_id"], c["cpu family"], c["model"])
	case c["CPU implementer"] != "":
		return fmt.Sprintf("arm/%s/%s", c["CPU implementer"], c["CPU part"])
	}
	return "unknown/" + runtime.GOARCH
}
