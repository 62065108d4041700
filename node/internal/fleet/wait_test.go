package fleet

import (
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/admission"
)

// createOnceThereIsRoom has a create wait on full nodes until free names one that is to have room.
func createOnceThereIsRoom(t *testing.T, through *node, key string, free func() *node) {
	t.Helper()
	for _, n := range through.world.nodes {
		n.refuseWith(api.CodeNoCapacity)
	}
	made := make(chan api.Sandbox)
	go func() {
		s, err := through.Create(admission.WithWait(t.Context(), admission.For(time.Minute)), tenant, api.CreateRequest{IdempotencyKey: key})
		equal(t, "the create's error", err, nil)
		made <- s
	}()
	roomy := free()
	roomy.refuse.Store(nil)
	equal(t, "the node", (<-made).Node, roomy.self)
	equal(t, "the sandboxes", len(through.world.find(func(*record) bool { return true })), 1)
}

func TestAWaitingCreateReachesANodeWithNoQueue(t *testing.T) {
	w := newWorld(t, 2)
	a, b := w.nodes[0], w.nodes[1]
	b.release1.Store(true)
	createOnceThereIsRoom(t, a, "key", func() *node {
		eventually(t, "a second refusal", func() bool { return b.starts.Load() > 1 })
		return b
	})
}

func TestAWaitingCreateReachesANodeBeyondItsQueues(t *testing.T) {
	w := newWorld(t, maxQueues+1)
	createOnceThereIsRoom(t, w.nodes[0], "", func() (outside *node) {
		eventually(t, "the queues to be joined", func() bool {
			joined := 0
			for _, n := range w.nodes {
				if n.waiting.Load() > 0 {
					joined++
				} else {
					outside = n
				}
			}
			return joined == maxQueues
		})
		return outside
	})
}
