// Package hardware reads the health of a host's disks and memory, and its last panic.
package hardware

import (
	"fmt"
	"io/fs"
	"os"
	"path"
	"regexp"
	"strconv"
	"strings"

	"github.com/kilnvm/kiln/api"
)

// Read asks the kernel. What cannot be read is left out.
func Read() api.Hardware { return host{os.DirFS("/"), healthLog}.read() }

type host struct {
	files fs.FS
	// healthLog asks an NVMe controller, such as nvme0.
	healthLog func(controller string) ([]byte, error)
}

func (h host) read() api.Hardware {
	return api.Hardware{Arrays: h.arrays(), Drives: h.drives(), MemoryErrors: h.memoryErrors(), LastPanic: h.lastPanic()}
}

func (h host) text(name string) string {
	content, _ := fs.ReadFile(h.files, name)
	return strings.TrimSpace(string(content))
}

func (h host) number(name string) int64 {
	first, _, _ := strings.Cut(h.text(name), " ")
	n, _ := strconv.ParseInt(first, 10, 64)
	return n
}

func (h host) glob(pattern string) []string {
	names, _ := fs.Glob(h.files, pattern)
	return names
}

func (h host) arrays() (arrays []api.Array) {
	for _, dir := range h.glob("sys/block/md*/md") {
		a := api.Array{Name: path.Base(path.Dir(dir)), Level: h.text(dir + "/level"), Members: int(h.number(dir + "/raid_disks"))}
		for _, member := range h.glob(dir + "/dev-*") {
			// A stripe never marks a member, even one that has gone.
			_, gone := fs.Stat(h.files, member+"/block/dev")
			switch state := h.text(member + "/state"); {
			case strings.Contains(state, "faulty") || gone != nil:
				a.Failed = append(a.Failed, h.describeMember(member))
			case strings.Contains(state, "in_sync"):
				a.Working++
			}
		}
		var done, all float64
		if _, err := fmt.Sscanf(h.text(dir+"/sync_completed"), "%f / %f", &done, &all); err == nil && a.Working < a.Members {
			a.Rebuilt = max(done, 1) / max(all, 1)
		}
		if h.text(dir+"/array_state") == "broken" {
			a.Working, a.Problem = min(a.Working, a.Members-1), "it has lost more than it can do without"
		}
		if a.Members > 0 {
			arrays = append(arrays, a)
		}
	}
	return arrays
}

// describeMember adds the serial number, by which a disk is found in its rack.
func (h host) describeMember(dir string) string {
	name := strings.TrimPrefix(path.Base(dir), "dev-")
	for _, partition := range h.glob("sys/block/*/" + name) {
		for line := range strings.Lines(h.text("run/udev/data/b" + h.text(path.Dir(partition)+"/dev"))) {
			if key, serial, _ := strings.Cut(strings.TrimSpace(line), "="); key == "E:ID_SERIAL" {
				return name + " (" + serial + ")"
			}
		}
	}
	return name
}

func (h host) memoryErrors() (count *api.MemoryErrors) {
	for _, controller := range h.glob("sys/devices/system/edac/mc/mc*") {
		if count == nil {
			count = &api.MemoryErrors{}
		}
		count.Corrected += h.number(controller + "/ce_count")
		count.Uncorrected += h.number(controller + "/ue_count")
	}
	return count
}

// panicsDir is where systemd keeps what a dying kernel has left with the firmware.
const panicsDir = "var/lib/systemd/pstore"

var panicReason = regexp.MustCompile(`Kernel panic - not syncing: (.*)`)

func (h host) lastPanic() (last *api.Panic) {
	const most = 16 << 10
	_ = fs.WalkDir(h.files, panicsDir, func(name string, entry fs.DirEntry, err error) error {
		if err != nil || entry.Name() != "dmesg.txt" {
			return nil
		}
		info, err := entry.Info()
		if err != nil || last != nil && info.ModTime().Before(last.FoundAt) {
			return nil
		}
		log := h.text(name)
		if reason := panicReason.FindStringSubmatch(log); reason != nil {
			last = &api.Panic{FoundAt: info.ModTime().UTC(), Reason: reason[1], Log: strings.ToValidUTF8(log[max(0, len(log)-most):], "")}
		}
		return nil
	})
	return last
}
