package vmm

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"sync"

	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/network"
)

// SlotsConfig says how well slots are to be kept apart.
type SlotsConfig struct {
	// Dir holds a folder for each slot in use.
	Dir string
	// Namespaces gives each slot a network namespace with taps.
	Namespaces bool
	// FirstUID is the user and group id of slot 0. Zero leaves VMMs with the
	// node's own.
	FirstUID int
	// Find is set only for VMMs that are no processes of the host, and so need no cgroup.
	// It attaches the one that runs in a slot, if any does.
	Find func(*Slot)
}

// Slots hands out the places for VMs. All that a slot holds is named by its
// number, so a new node can find what an old one left.
type Slots struct {
	config SlotsConfig

	// Cgroup is the parent of the slots' cgroups. If the host has none to offer
	// it is empty, and NoCgroup says why.
	Cgroup   cgroup.Group
	NoCgroup error

	diskErrors chan error
	vacancies  vacancies
	numa       *numa

	mu    sync.Mutex
	taken map[int]bool
}

// OpenSlots prepares config.Dir. Call Leftovers before the first Take.
func OpenSlots(config SlotsConfig) (*Slots, error) {
	if err := os.MkdirAll(config.Dir, 0o700); err != nil {
		return nil, err
	}
	s := &Slots{config: config, diskErrors: make(chan error, 1), numa: readNUMA(numaDir), taken: map[int]bool{}}
	if config.Find == nil {
		s.config.Find = findProcess
		s.Cgroup, s.NoCgroup = cgroup.NewRoot(fmt.Sprintf("kiln-%.4x", sha256.Sum256([]byte(config.Dir))))
	}
	return s, nil
}

// Close removes the vacant slots, and the parent cgroup unless VMs still run in it.
func (s *Slots) Close() {
	s.vacancies.close()
	if s.Cgroup != "" {
		_ = s.Cgroup.Remove()
	}
}

// Take prepares a slot: one that a VM has just left, or else a new one.
func (s *Slots) Take() (slot *Slot, err error) {
	if slot = s.vacancies.take(); slot == nil {
		slot = s.lowestFree()
		// The folder comes first, and goes last, so that it marks every slot that may hold anything.
		if err = os.Mkdir(slot.Dir, 0o700); err == nil && s.config.Namespaces {
			slot.Net, err = network.New(slot.UID)
		}
	}
	if err == nil && slot.Cgroup != "" {
		err = slot.Cgroup.Make()
		slot.Cgroup.SetIOWeight(cgroup.FullIOWeight)
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("prepare slot %d: %w", slot.Index, err), slot.Release())
	}
	return slot, nil
}

func (s *Slots) lowestFree() *Slot {
	s.mu.Lock()
	defer s.mu.Unlock()
	index := 0
	for s.taken[index] {
		index++
	}
	s.taken[index] = true
	return s.slot(index)
}

// Leftovers takes the slots that an earlier node was using. One whose VMM still
// runs has a Process. The caller adopts or releases each.
func (s *Slots) Leftovers() ([]*Slot, error) {
	entries, err := os.ReadDir(s.config.Dir)
	if err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	var slots []*Slot
	for _, entry := range entries {
		index, err := strconv.Atoi(entry.Name())
		if err != nil || s.taken[index] {
			continue
		}
		s.taken[index] = true
		slot := s.slot(index)
		if s.config.Find(slot); slot.Process != nil && s.config.Namespaces {
			// If the VMM has just died, adopting it fails, which is right.
			slot.Net, _ = network.Of(slot.Process.PID())
		}
		slots = append(slots, slot)
	}
	return slots, nil
}

func (s *Slots) slot(index int) *Slot {
	name := strconv.Itoa(index)
	slot := &Slot{Index: index, Dir: filepath.Join(s.config.Dir, name), UID: os.Geteuid(), slots: s}
	if s.config.FirstUID != 0 {
		slot.UID = s.config.FirstUID + index
	}
	if s.Cgroup != "" {
		slot.Cgroup = s.Cgroup.Child("slot-" + name)
	}
	return slot
}
