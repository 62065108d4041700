package bootslot

import (
	"encoding/json"
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
)

const entryDir = "loader/entries"

func kernelFile(slot string) string  { return "EFI/kiln/" + slot + ".efi" }
func releaseFile(slot string) string { return "EFI/kiln/" + slot + ".json" }

// An entry is the name of a boot loader entry, such as kiln-7-b+1.conf.
//
// Entries have no sort-key, so systemd-boot picks the highest sequence number
// that has tries left, whatever the releases are called. It counts a try by
// renaming +1 to +0-1. The initramfs learns its slot from the same name.
type entry struct {
	sequence int
	slot     string
	counter  string // empty once blessed
}

var entryPattern = regexp.MustCompile(`^kiln-(\d{1,9})-([ab])(\+\d+(?:-\d+)?)?\.conf$`)

func parseEntry(name string) (e entry, ok bool) {
	m := entryPattern.FindStringSubmatch(name)
	if m == nil {
		return e, false
	}
	sequence, _ := strconv.Atoi(m[1])
	return entry{sequence: sequence, slot: m[2], counter: m[3]}, true
}

func (e entry) path() string {
	return fmt.Sprintf("%s/kiln-%d-%s%s.conf", entryDir, e.sequence, e.slot, e.counter)
}

func (e entry) outOfTries() bool { return strings.HasPrefix(e.counter, "+0") }

func (e entry) content(r Release) []byte {
	return fmt.Appendf(nil, "title Kiln %s (slot %s)\nefi /%s\n", r.Version, e.slot, kernelFile(e.slot))
}

// trialEntry names the entry that makes the idle slot the next to boot, once.
func trialEntry(running, idle Slot) entry {
	return entry{sequence: max(running.entry.sequence, idle.entry.sequence) + 1, slot: idle.Name, counter: "+1"}
}

// readEntries returns the newest entry of each slot; of two alike, the blessed one.
func readEntries(dir string) (map[string]entry, error) {
	files, err := os.ReadDir(dir)
	if err != nil {
		return nil, fmt.Errorf("read the boot entries: %w", err)
	}
	entries := map[string]entry{}
	for _, f := range files {
		e, ok := parseEntry(f.Name())
		if old, found := entries[e.slot]; ok && (!found || e.sequence > old.sequence || e.sequence == old.sequence && e.counter == "") {
			entries[e.slot] = e
		}
	}
	return entries, nil
}

// FirstFiles returns, by path, what a new ESP needs to boot a release from slot a.
func FirstFiles(r Release, loader, kernel []byte) (map[string][]byte, error) {
	described, err := json.Marshal(r)
	first := entry{sequence: 1, slot: "a"}
	return map[string][]byte{
		"EFI/BOOT/BOOTX64.EFI":  loader,
		"loader/loader.conf":    []byte("timeout 0\neditor no\n"),
		first.path():            first.content(r),
		kernelFile(first.slot):  kernel,
		releaseFile(first.slot): described,
	}, err
}
