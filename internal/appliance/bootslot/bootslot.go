// Package bootslot keeps the appliance's two root slots: it writes a signed
// bundle into the idle one, and says which boots next.
//
// All its state is in the names of systemd-boot's entries on the ESP, so each
// change takes effect by one rename. docs/appliance.md is the manual.
package bootslot

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/durable"
)

// Places on a running appliance.
const (
	// RunDir is filled by the initramfs. It has the file slot, with the running
	// slot's name; trial, until that is blessed; and links a, b and disk to
	// the devices.
	RunDir = "/run/kiln-boot"
	// KeyDir holds, in PEM files, the keys that may sign an update.
	KeyDir = "/usr/lib/kiln/update-keys"

	espDir = "/efi"
)

// ErrNotAppliance means that this host did not boot from a slot.
var ErrNotAppliance = errors.New("this host is not a Kiln appliance")

// A State says what a slot holds.
type State string

// The states of a slot.
const (
	Empty  State = "empty"  // nothing that can boot
	Next   State = "next"   // the next boot tries it, once
	Trial  State = "trial"  // running, and not yet blessed
	Good   State = "good"   // blessed
	Failed State = "failed" // tried, and never blessed
)

// A Slot is one of the two roots.
type Slot struct {
	Name    string // a or b
	State   State
	Release Release // zero if Empty

	entry entry
}

// A Host is a running appliance. It is safe for concurrent use, even by
// several processes.
type Host struct {
	root    string
	running string
}

// Open returns this host, or ErrNotAppliance.
func Open() (*Host, error) { return OpenAt("/") }

// OpenAt is Open for a host whose files lie below root.
func OpenAt(root string) (*Host, error) {
	name, err := os.ReadFile(filepath.Join(root, RunDir, "slot"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotAppliance
	}
	if err != nil {
		return nil, err
	}
	return &Host{root: root, running: strings.TrimSpace(string(name))}, nil
}

func (h *Host) esp(name string) string { return filepath.Join(h.root, espDir, name) }

func (h *Host) run(name string) string { return filepath.Join(h.root, RunDir, name) }

// Status describes both slots.
func (h *Host) Status() (running, idle Slot, err error) {
	entries, err := readEntries(h.esp(entryDir))
	if err != nil {
		return running, idle, err
	}
	other := map[string]string{"a": "b", "b": "a"}[h.running]
	if running, err = h.describe(h.running, entries); err != nil {
		return running, idle, err
	}
	if running.State == Empty {
		return running, idle, fmt.Errorf("the running slot %s has no entry in %s", h.running, h.esp(entryDir))
	}
	idle, err = h.describe(other, entries)
	return running, idle, err
}

func (h *Host) describe(name string, entries map[string]entry) (Slot, error) {
	e, found := entries[name]
	s := Slot{Name: name, entry: e}
	switch {
	case !found:
		s.State = Empty
		return s, nil
	case e.counter == "":
		s.State = Good
	case name == h.running:
		s.State = Trial
	case e.spent():
		s.State = Failed
	default:
		s.State = Next
	}
	content, err := os.ReadFile(h.esp(releaseFile(name)))
	if err == nil {
		err = json.Unmarshal(content, &s.Release)
	}
	if err != nil {
		return s, fmt.Errorf("read the release of slot %s: %w", name, err)
	}
	return s, nil
}

// Bless makes the running slot good, so that later boots keep to it.
func (h *Host) Bless() error {
	running, _, err := h.Status()
	if err != nil {
		return err
	}
	if running.State == Trial {
		blessed := running.entry
		blessed.counter = ""
		// Of two callers at once, the second finds the entry gone.
		if err := h.rename(running.entry, blessed); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("bless slot %s: %w", running.Name, err)
		}
	}
	return os.RemoveAll(h.run("trial"))
}

// Rollback has the next boot try the idle slot, which must be Good. If that slot
// is Next, Rollback withdraws it instead, and leaves it Empty.
func (h *Host) Rollback() error {
	running, idle, unlock, err := h.begin()
	if err != nil {
		return err
	}
	defer unlock()
	switch idle.State {
	case Good:
		return h.rename(idle.entry, trialEntry(running, idle))
	case Next:
		return h.withdraw(idle)
	case Failed:
		return api.Errorf(api.CodeInvalidRequest, "the other slot holds %s, which failed its trial; update to a release that works", idle.Release.Version)
	}
	return api.Errorf(api.CodeInvalidRequest, "the other slot is empty, so there is no release to return to; update to the one that you want")
}

// begin claims the idle slot for a change.
func (h *Host) begin() (running, idle Slot, unlock func(), err error) {
	lock, err := os.Open(h.run("slot"))
	if err != nil {
		return running, idle, nil, err
	}
	if err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		err = api.Errorf(api.CodeAlreadyExists, "an update is being written; wait for it to end")
	}
	if err == nil {
		running, idle, err = h.Status()
	}
	if err == nil && running.State == Trial {
		// The idle slot is then the only one known to work.
		err = api.Errorf(api.CodeInvalidRequest, "%s is still on trial; wait for it to be found good, or reboot to return to the other slot", running.Release.Version)
	}
	if err != nil {
		return running, idle, nil, errors.Join(err, lock.Close())
	}
	return running, idle, func() { _ = lock.Close() }, nil
}

func (h *Host) rename(from, to entry) error {
	return durable.Rename(h.esp(from.path()), h.esp(to.path()))
}

// withdraw makes a slot Empty. A power cut in a rename on FAT can leave both
// names, so it removes every entry of the slot.
func (h *Host) withdraw(s Slot) error {
	for {
		entries, err := readEntries(h.esp(entryDir))
		if err != nil {
			return err
		}
		e, found := entries[s.Name]
		if !found {
			return durable.Sync(h.esp(entryDir))
		}
		if err := os.Remove(h.esp(e.path())); err != nil {
			return err
		}
	}
}
