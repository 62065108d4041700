package e2e

import (
	"errors"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestABakeWithAnOlderAgentIsMadeAgain(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	old := n.create(t, api.CreateRequest{})
	n.stop(syscall.SIGTERM)
	n.rewriteHistory(t, "agent", "unknown") // release 1 wrote no such field
	n.start(t)
	eventually(t, func() error {
		if n.hasSnapshot(old.BakeID) {
			return errors.New("the old bake is still there")
		}
		return nil
	})
	renewed := n.create(t, api.CreateRequest{})
	equal(t, "the build", renewed.BuildID, old.BuildID)
	renewed.expect("echo new", "new")
	old.expect("echo old", "old")
}
