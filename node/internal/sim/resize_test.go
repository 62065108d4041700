package sim

import (
	"fmt"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
)

// wantSize checks that the record and the guest agree on a size.
func (w *world) wantSize(h *host, id string, cpus, mib int) {
	w.t.Helper()
	w.eventually("the size", time.Minute, func() error {
		s, err := h.api().GetSandbox(w.ctx(), id)
		w.must(err)
		want, has := fmt.Sprint(cpus, "\n", mib), w.shell(h, id, "nproc; free")
		if has != want || s.CPUs != cpus || s.MemoryBytes != int64(mib)<<20 {
			return fmt.Errorf("the guest has %q and the record %+v, not %q", has, s.Size, want)
		}
		return nil
	})
}

func TestASandboxMovesToWhereItCanGrow(t *testing.T) {
	simulate(t, pair, 1, func(w *world) {
		w.withRoomFor(3)
		full, empty := w.hosts[0], w.hosts[1]
		w.newVolume(full, contested)
		id := w.create(full, withVolume(contested, false))
		w.create(full, api.CreateRequest{})
		w.shell(full, id, "echo alive >/dev/shm/word; echo kept >/v/file")

		_, err := full.api().UpdateSandbox(w.ctx(), id, api.UpdateRequest{Size: api.Size{CPUs: 4}})
		w.wantCode("a size for which no node has room", err, api.CodeNoCapacity)
		w.wantSize(full, id, 1, 128)

		s, err := empty.api().UpdateSandbox(w.ctx(), id, api.UpdateRequest{Size: api.Size{CPUs: 3, MemoryBytes: 1 << 30}, Labels: map[string]string{"a": "b"}})
		if w.must(err); s.Node != empty.id || s.State != api.StateRunning || s.Labels["a"] != "b" {
			w.failf("the sandbox is %+v", s)
		}
		w.wantSize(full, id, 3, 1024)
		if found := w.shell(full, id, "cat /dev/shm/word /v/file"); found != "alive\nkept" {
			w.failf("the sandbox has %q", found)
		}
		_, err = empty.api().CreateSandbox(w.ctx(), api.CreateRequest{Placement: api.Placement{Node: api.ThisNode}})
		w.wantCode("a create beside it", err, api.CodeNoCapacity)
	})
}

func TestAResizeThatIsCutShortIsFinished(t *testing.T) {
	simulate(t, lone, 1, func(w *world) {
		h := w.hosts[0]
		id := w.create(h, api.CreateRequest{})
		w.onPoint(func(p crashpoint.Point) {
			if p == crashpoint.ResizeBegun {
				go h.crash()
			}
		})
		if _, err := h.api().UpdateSandbox(w.ctx(), id, api.UpdateRequest{Size: api.Size{CPUs: 2, MemoryBytes: 512 << 20}}); err == nil {
			w.fatalf("the node has not crashed")
		}
		h.start()
		w.awaitReady()
		w.wantSize(h, id, 2, 512)
	})
}
