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

// Slots is the two boot slots of a running appliance. It is safe for concurrent use, even by
// several processes.
type Slots struct {
	root    string
	running string
}

// Open returns this host, or ErrNotAppliance.
func Open() (*Slots, error) { return OpenAt("/") }

// OpenAt is Open for a host whose files lie below root.
func OpenAt(root string) (*Slots, error) {
	name, err := os.ReadFile(filepath.Join(root, RunDir, "slot"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNotAppliance
	}
	if err != nil {
		return nil, err
	}
	return &Slots{root: root, running: strings.TrimSpace(string(name))}, nil
}

func (s *Slots) esp(name string) string { return filepath.Join(s.root, espDir, name) }

func (s *Slots) run(name string) string { return filepath.Join(s.root, RunDir, name) }

// Status describes both slots.
func (s *Slots) Status() (running, idle Slot, err error) {
	entries, err := readEntries(s.esp(entryDir))
	if err != nil {
		return running, idle, err
	}
	other := map[string]string{"a": "b", "b": "a"}[s.running]
	if running, err = s.describe(s.running, entries); err != nil {
		return running, idle, err
	}
	if running.State == Empty {
		return running, idle, fmt.Errorf("the running slot %s has no entry in %s", s.running, s.esp(entryDir))
	}
	idle, err = s.describe(other, entries)
	return running, idle, err
}

func (s *Slots) describe(name string, entries map[string]entry) (Slot, error) {
	e, found := entries[name]
	slot := Slot{Name: name, entry: e}
	switch {
	case !found:
		slot.State = Empty
		return slot, nil
	case e.counter == "":
		slot.State = Good
	case name == s.running:
		slot.State = Trial
	case e.outOfTries():
		slot.State = Failed
	default:
		slot.State = Next
	}
	content, err := os.ReadFile(s.esp(releaseFile(name)))
	if err == nil {
		err = json.Unmarshal(content, &slot.Release)
	}
	if err != nil {
		return slot, fmt.Errorf("read the release of slot %s: %w", name, err)
	}
	return slot, nil
}

// MarkGood makes the running slot good, so that later boots keep to it.
func (s *Slots) MarkGood() error {
	running, _, err := s.Status()
	if err != nil {
		return err
	}
	if running.State == Trial {
		blessed := running.entry
		blessed.counter = ""
		// Of two callers at once, the second finds the entry gone.
		if err := s.rename(running.entry, blessed); err != nil && !errors.Is(err, fs.ErrNotExist) {
			return fmt.Errorf("bless slot %s: %w", running.Name, err)
		}
	}
	return os.RemoveAll(s.run("trial"))
}

// Rollback has the next boot try the idle slot, which must be Good. If that slot
// is Next, Rollback withdraws it instead, and leaves it Empty.
func (s *Slots) Rollback() error {
	running, idle, unlock, err := s.begin()
	if err != nil {
		return err
	}
	defer unlock()
	switch idle.State {
	case Good:
		return s.rename(idle.entry, trialEntry(running, idle))
	case Next:
		return s.markEmpty(idle)
	case Failed:
		return api.Errorf(api.CodeInvalidRequest, "the other slot holds %s, which failed its trial; update to a release that works", idle.Release.Version)
	}
	return api.Errorf(api.CodeInvalidRequest, "the other slot is empty, so there is no release to return to; update to the one that you want")
}

// begin locks the idle slot for a change.
func (s *Slots) begin() (running, idle Slot, unlock func(), err error) {
	lock, err := os.Open(s.run("slot"))
	if err != nil {
		return running, idle, nil, err
	}
	if err = unix.Flock(int(lock.Fd()), unix.LOCK_EX|unix.LOCK_NB); errors.Is(err, unix.EWOULDBLOCK) {
		err = api.Errorf(api.CodeAlreadyExists, "an update is being written; wait for it to end")
	}
	if err == nil {
		running, idle, err = s.Status()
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

func (s *Slots) rename(from, to entry) error {
	return durable.Rename(s.esp(from.path()), s.esp(to.path()))
}

// markEmpty makes a slot Empty. A power cut in a rename on FAT can leave both
// names, so it removes every entry of the slot.
func (s *Slots) markEmpty(slot Slot) error {
	for {
		entries, err := readEntries(s.esp(entryDir))
		if err != nil {
			return err
		}
		e, found := entries[slot.Name]
		if !found {
			return durable.Sync(s.esp(entryDir))
		}
		if err := os.Remove(s.esp(e.path())); err != nil {
			return err
		}
	}
}
