package teardown

import (
	"log/slog"
	"os"
	"testing"
	"testing/synctest"

	"github.com/kilnvm/kiln/internal/microvm"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/node/internal/sandbox/disks"
)

// A lingering part of a slot closes only when it is let.
type lingering chan struct{}

func (l lingering) Close() error {
	<-l
	return nil
}

func TestACallerWaitsOnlyIfTheHostNeedsTheRoom(t *testing.T) {
	for _, short := range []bool{false, true} {
		synctest.Test(t, func(t *testing.T) {
			host, log := vmmtest.NewStandIn(t), slog.New(slog.DiscardHandler)
			vm, err := host.Start(t.Context(), microvm.Spec{Shape: vmmtest.Shape, Dir: host.StandInDisks(t)})
			if err != nil {
				t.Fatal(err)
			}
			set, err := disks.Open(t.TempDir(), "node", nil, log)
			if err != nil {
				t.Fatal(err)
			}
			name, flushed, err := set.Add(vm.Slot.MachineDir())
			if err != nil || flushed() != nil {
				t.Fatal(err)
			}
			slow, q := make(lingering), New(set, func() bool { return short }, log)
			vm.Slot.Own(slow)

			returned := make(chan struct{}, 1)
			go func() {
				q.Add(vm, name)
				returned <- struct{}{}
			}()
			if synctest.Wait(); len(returned) == 0 != short || vm.Slot.Process.Alive() {
				t.Errorf("with short %v, Add has returned %d times, and that the VMM lives is %v", short, len(returned), vm.Slot.Process.Alive())
			}
			close(slow)
			<-returned
			q.Close()
			for _, dir := range []string{vm.Slot.Dir, set.Dir(name)} {
				if _, err := os.Stat(dir); err == nil {
					t.Errorf("%s is left", dir)
				}
			}
		})
	}
}
