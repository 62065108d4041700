package firecracker

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/kilnvm/kiln/internal/cgroup"
	"github.com/kilnvm/kiln/internal/vmm"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

type living struct {
	vmm.Handle
	pid int
}

func (l living) PID() int  { return l.pid }
func (living) Alive() bool { return true }

func TestASweepCostsWhatIsNew(t *testing.T) {
	const old, added = 200, 50
	sweeper, children := &timerSweeper{proc: t.TempDir(), pending: map[string]*vmm.Slot{}}, ""
	write := func(path, text string) {
		check(t, os.MkdirAll(filepath.Dir(path), 0o700))
		check(t, os.WriteFile(path, []byte(text), 0o600))
	}
	groups := map[int]string{}
	for thread := 1000; thread < 1000+old+added; thread++ {
		write(fmt.Sprint(sweeper.proc, "/", thread, "/comm"), fmt.Sprintf("kvm-pit/%d\n", thread+5000))
		if children += fmt.Sprint(thread, " "); thread >= 1000+old {
			groups[thread] = t.TempDir()
			write(groups[thread]+"/cgroup.procs", "")
			slot := &vmm.Slot{Cgroup: cgroup.Group(groups[thread])}
			slot.Attach(living{pid: thread + 5000})
			sweeper.confine(slot)
		}
	}
	write(sweeper.proc+"/2/task/2/children", children)
	if looked := sweeper.sweep(); looked != added {
		t.Errorf("%d threads were looked at for %d new VMs", looked, added)
	}
	for thread, group := range groups {
		if moved, _ := os.ReadFile(group + "/cgroup.procs"); string(moved) != fmt.Sprint(thread) {
			t.Errorf("the cgroup of thread %d was given %q", thread, moved)
		}
	}
}
