package vmm

import (
	"os"
	"path/filepath"
	"slices"

	"github.com/kilnvm/kiln/internal/network"
)

// SleepFolder is in a slot, and has what was saved of its machine for its last sleep.
const SleepFolder = "sleep"

// DropVMM ends the slot's VMM, if it has one, and removes all that it has left but for SleepFolder. The
// guest's Process, its namespace and the connections there go on, and the slot can be prepared again.
func (s *Slot) DropVMM() (err error) {
	s.process().putToSleep()
	s.closeAll(&s.owned)
	s.CountPlace(Shape{})                          // which is nowhere
	if s.Net == nil && s.slots.config.Namespaces { // it ended with an earlier node
		if s.Net, err = network.New(s.UID); err != nil {
			return err
		}
	}
	if s.Cgroup != "" {
		if err := s.Cgroup.Make(); err != nil {
			return err
		}
	}
	return s.clear(SleepFolder, machineLink)
}

// clear empties the slot's folder.
func (s *Slot) clear(keep ...string) error {
	entries, err := os.ReadDir(s.Dir)
	for i := 0; i < len(entries) && err == nil; i++ {
		if !slices.Contains(keep, entries[i].Name()) {
			err = os.RemoveAll(filepath.Join(s.Dir, entries[i].Name()))
		}
	}
	return err
}

func (p *Process) putToSleep() {
	p.mu.Lock()
	p.asleep = true
	last := p.vmm
	p.mu.Unlock()
	if last == nil {
		return
	}
	used := last.Usage()
	if last.Terminate() == nil {
		<-last.exited
	}
	p.mu.Lock()
	p.vmm, p.earlierCPU = nil, p.earlierCPU+used.CPU
	p.mu.Unlock()
	last.Forget()
}

// Woken follows DropVMM once another VMM has the guest, whose end is again that of the Process.
func (p *Process) Woken() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.asleep = false
	p.endWithVMM()
}
