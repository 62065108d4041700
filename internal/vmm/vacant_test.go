package vmm

import (
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/kilnvm/kiln/internal/network"
)

func TestASlotIsUsedAgainUnlessItsVMMHasDiedOrNobodyComes(t *testing.T) {
	if err := network.Probe(); err != nil {
		t.Skipf("this needs root: %v", err)
	}
	dir := t.TempDir()
	slots, err := OpenSlots(SlotsConfig{Dir: dir, Namespaces: true})
	check(t, err)
	t.Cleanup(slots.Close)
	left := func() []string {
		folders, _ := filepath.Glob(dir + "/*")
		files, _ := filepath.Glob(dir + "/*/*")
		return append(folders, files...)
	}

	first := sleeper(t, slots)
	namespace, err := first.Net.File().Stat()
	check(t, err)
	check(t, os.MkdirAll(filepath.Join(first.Dir, "jail", "root"), 0o700))
	if check(t, first.Release()); len(left()) != 1 {
		t.Fatalf("a vacant slot is %v, and should be an empty folder", left())
	}
	// The kernel frees the sockets that made the namespace a moment after they are closed.
	var next *Slot
	for deadline := time.Now().Add(vacantFor / 2); next == nil && time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		next = slots.vacancies.take()
	}
	if next == nil {
		t.Fatal("the slot is not offered again")
	}
	if again, err := next.Net.File().Stat(); err != nil || !os.SameFile(namespace, again) {
		t.Errorf("the slot has another namespace: %v", err)
	}
	check(t, next.Release())

	died := sleeper(t, slots)
	died.Process.Kill()
	if check(t, died.Release()); len(left()) > 0 {
		t.Errorf("a slot whose VMM has died leaves %v", left())
	}

	check(t, sleeper(t, slots).Release())
	vacancy := slots.vacancies.next()
	vacancy.until = time.Now()
	slots.vacancies.put(vacancy)
	for deadline := time.Now().Add(time.Minute); len(left()) > 0; time.Sleep(time.Millisecond) {
		if time.Now().After(deadline) {
			t.Fatalf("a slot that nobody has taken leaves %v", left())
		}
	}

	check(t, sleeper(t, slots).Release())
	if slots.Close(); len(left()) > 0 {
		t.Errorf("closing leaves %v", left())
	}
}
