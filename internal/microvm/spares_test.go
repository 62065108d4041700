package microvm

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/internal/vmm"
)

// A slowDriver takes a second over each slot.
type slowDriver struct{ vmm.Driver }

func (slowDriver) Overhead() int64 { return 0 }

func (slowDriver) Prepare(context.Context, *vmm.Slot) (vmm.Start, error) {
	time.Sleep(time.Second)
	return nil, nil
}

func TestSparesFollowTheHostAndDemand(t *testing.T) {
	dir := t.TempDir()
	synctest.Test(t, func(t *testing.T) {
		h := NewHost(64)
		h.Driver = slowDriver{}
		var err error
		if h.Slots, err = vmm.OpenSlots(vmm.SlotsConfig{Dir: dir, Find: func(*vmm.Slot) {}}); err != nil {
			t.Fatal(err)
		}
		ctx, stop := context.WithCancel(t.Context())
		defer stop()
		go h.KeepSpares(20, func(err error) { t.Error(err) })(ctx)
		want := func(when string, after time.Duration, count int) {
			t.Helper()
			time.Sleep(after)
			synctest.Wait()
			if ready, _ := h.Spares(); ready != count {
				t.Errorf("%s there are %d spares, want %d", when, ready, count)
			}
		}
		want("after the time that one takes", time.Second, 20)

		busy := h.Traffic.Begin()
		for range 500 {
			h.spares.take(vmm.Shape{})
		}
		// The first round may have begun in mid-burst, and so be of any size.
		time.Sleep(2 * time.Second)
		synctest.Wait()
		if ready, _ := h.Spares(); ready < 31 || ready > 2*31 {
			t.Errorf("with one CPU busy and half left to the guests, two rounds have made %d spares", ready)
		}
		busy()
		want("after a burst", 5*time.Second, 80)
		want("a minute later", demandWindow+sparesRetry, 20)
		stop()
		want("at the end", 0, 0)
	})
}
