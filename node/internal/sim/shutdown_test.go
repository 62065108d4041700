package sim

import (
	"slices"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/node"
)

// More sandboxes run than are paused at once, one is in mid-resume, and one pause fails at first.
func TestAShutdownPausesAllAndTellsOfItsProgress(t *testing.T) {
	const running = 20
	simulate(t, lonePrivate, 1, func(w *world) {
		h := w.hosts[0]
		var reports [][2]int
		h.stop()
		h.adjust = func(c *node.Config) {
			c.ShutdownProgress = func(paused, total int, _ time.Duration) { reports = append(reports, [2]int{paused, total}) }
		}
		h.start()
		w.awaitReady()
		var ids []string
		for range running + 1 {
			id := w.create(h, api.CreateRequest{})
			w.shell(h, id, "echo "+id+" >/dev/shm/kept")
			ids = append(ids, id)
		}
		_, err := h.api().Pause(w.ctx(), ids[0], api.PauseRequest{})
		w.must(err)
		resuming := make(chan struct{})
		w.onPoint(func(p crashpoint.Point) {
			if p == crashpoint.ResumeStarted {
				close(resuming)
				time.Sleep(10 * time.Second)
			}
		})
		go func() { _, _ = h.api().Resume(w.ctx(), ids[0], api.ResumeRequest{}) }()
		<-resuming
		w.onPoint(nil)
		var failed atomic.Bool
		h.onCommit(func() error {
			if failed.CompareAndSwap(false, true) {
				return syscall.EIO
			}
			return nil
		})

		w.must(h.latest().node.Shutdown(w.ctx()))
		if lost := h.killVMs(); lost != nil {
			w.failf("the shutdown leaves %v running", lost)
		}
		var want [][2]int
		for paused := range running {
			want = append(want, [2]int{paused, running})
		}
		if want = append(want, [2]int{0, 1}, [2]int{1, 1}); !slices.Equal(reports, want) {
			w.failf("the progress is %v, want %v", reports, want)
		}
		h.stop()
		h.start()
		w.awaitReady()
		for _, id := range ids {
			if got := w.shell(h, id, "cat /dev/shm/kept"); got != id {
				w.failf("%s comes back with %q", id, got)
			}
		}
	})
}
