package vmm

import (
	"io"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/network"
)

// A Slot is the place for one VM.
type Slot struct {
	Index   int
	Dir     string             // the node's own; a jail is a folder below it
	UID     int                // also the group id
	Cgroup  cgroup.Group       // empty without cgroup v2
	Net     *network.Namespace // nil without the privilege to make one
	Process *Process           // nil until Attach

	slots     *Slots
	limits    limits // what its cgroup is known to have
	allowance int64  // its cgroup's memory, once Limit has set that
	unplace   func() // see Place
	saves     atomic.Int32
	diskError atomic.Uint32

	mu          sync.Mutex
	machineDir  string
	drives      []Drive
	owned       []io.Closer
	connections []io.Closer
	gone        bool // the node has let go of it

	terminate  sync.Once
	sound      bool // its VMM lived until Terminate
	release    sync.Once
	releaseErr error
}

// Own has the slot close c when the node lets go of its VMM, or now if it has let go of the slot.
func (s *Slot) Own(c io.Closer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.gone {
		_ = c.Close()
		return
	}
	s.owned = append(s.owned, c)
}

// A CloserFunc lets a slot own a function.
type CloserFunc func()

// Close calls the function.
func (f CloserFunc) Close() error {
	f()
	return nil
}

// Connect is Own for a way into or out of the guest, which Disconnect closes too.
func (s *Slot) Connect(c io.Closer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.connections = append(s.connections, c)
}

// Disconnect cuts the guest off, until the next Connect.
func (s *Slot) Disconnect() { s.closeAll(&s.connections) }

func (s *Slot) closeAll(closers *[]io.Closer) {
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, c := range *closers {
		_ = c.Close()
	}
	*closers = nil
}

// Stage links the files of the drives, some others of spec.Dir and any snapshot's memory into root,
// where the VMM will look.
func (s *Slot) Stage(root string, spec Spec, others ...string) error {
	if err := os.Symlink(spec.Dir, filepath.Join(s.Dir, machineLink)); err != nil && spec.Asleep.IsZero() {
		return err
	}
	files := append([]string{BaseFile, DiskFile}, others...)
	for _, d := range s.Drives() {
		if !slices.Contains(files, d.File) {
			files = append(files, d.File)
		}
	}
	if err := Link(root, spec.Dir, files...); err != nil || spec.Snapshot == "" {
		return err
	}
	return Link(root, spec.Snapshot, MemoryFile, StateFile)
}

const machineLink = "machine"

// MachineDir returns the Spec.Dir of the slot's VM, which is how a new node
// learns whose VM it has found. It is empty for a slot that holds none.
func (s *Slot) MachineDir() string {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.machineDir == "" {
		s.machineDir, _ = os.Readlink(filepath.Join(s.Dir, machineLink))
	}
	return s.machineDir
}

// Drives lists those of the slot's VM that have a file.
func (s *Slot) Drives() []Drive {
	dir := s.MachineDir()
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.drives == nil {
		s.drives = DrivesIn(dir)
	}
	return s.drives
}

// DrivesChanged must follow when the VM's folder has got a bay's file.
func (s *Slot) DrivesChanged() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.drives = nil
}

// Link makes hard links in dst to the named files of src.
func Link(dst, src string, names ...string) error {
	for _, name := range names {
		if err := os.Link(filepath.Join(src, name), filepath.Join(dst, name)); err != nil {
			return err
		}
	}
	return nil
}

// Abandon lets go of the slot and leaves its VM running, for a later node.
func (s *Slot) Abandon() {
	s.letGo()
	if s.Net != nil {
		s.Net.Close()
	}
}

func (s *Slot) letGo() {
	s.Disconnect()
	s.mu.Lock()
	s.gone = true
	s.mu.Unlock()
	s.closeAll(&s.owned)
	if s.Process != nil {
		s.Process.Forget()
	}
}

// Terminate cuts the guest off and has its VMM end, which it does not wait for. Release must follow.
func (s *Slot) Terminate() {
	s.terminate.Do(func() {
		s.sound = s.Process != nil && s.Process.Alive() && s.Process.Terminate() == nil
		s.Disconnect()
	})
}

// Release kills the slot's VMM and removes all that it has left. After a failure the slot stays
// taken, so that nothing inherits its remains. Later calls do nothing.
func (s *Slot) Release() error {
	s.release.Do(func() { s.releaseErr = s.empty() })
	return s.releaseErr
}

func (s *Slot) empty() error {
	if s.Terminate(); s.Process != nil {
		s.Process.Kill()
	}
	s.letGo()
	if s.unplace != nil {
		s.unplace()
	}
	// A VMM that has ended by itself, or left a process behind, may have been subverted.
	if s.sound && s.Net != nil && (s.Cgroup == "" || !s.Cgroup.Populated()) {
		if vacant := s.vacate(); vacant != nil {
			s.slots.vacancies.add(vacant)
			return nil
		}
	}
	return s.remove()
}

// remove gives up all of a slot that has no VMM.
func (s *Slot) remove() error {
	if s.Net != nil {
		s.Net.Close()
	}
	if s.Cgroup != "" {
		if err := s.removeCgroup(); err != nil {
			return err
		}
	}
	if err := os.RemoveAll(s.Dir); err != nil {
		return err
	}
	s.slots.mu.Lock()
	defer s.slots.mu.Unlock()
	delete(s.slots.taken, s.Index)
	return nil
}

// removeCgroup allows for KVM's kernel threads, which leave a moment after the
// VMM, and for anything that a subverted VMM has started.
func (s *Slot) removeCgroup() error {
	err := s.Cgroup.Remove()
	for delay := time.Millisecond; err != nil && delay < 10*time.Second; delay *= 2 {
		_ = s.Cgroup.Set("cgroup.kill", 1)
		time.Sleep(delay)
		err = s.Cgroup.Remove()
	}
	return err
}
