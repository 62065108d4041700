package e2e

import (
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestEgress(t *testing.T) {
	w := newWorld(t)
	w.listen(t, "203.0.113.10:80")
	must(w.host.dial(t.Context(), "203.0.113.10:80"))(t).Close()
	n := w.startNode(t, "")
	b := n.create(t, api.CreateRequest{})
	n.stop(syscall.SIGKILL)
	n.start(t)
	b.expect("echo hi", "hi")
}
