package e2e

import (
	"fmt"
	"os"
	"testing"

	"github.com/kilnvm/kiln/test/testenv"
)

func TestWebConsole(t *testing.T) {
	sdkFolder(t)
	notInLab(t, "a browser")
	chromium, n := testenv.Program(t, "chromium"), startNode(t, "")
	if must(n.Node(t.Context()))(t).Platform.Network != "tap" {
		t.Skip("shows egress decisions, and egress needs root")
	}
	n.sdk(t, fmt.Sprintf("CHROMIUM=%q BUSYBOX=%q SCREENSHOTS=%q node --test console.test.mjs", chromium, testenv.Program(t, "busybox"), os.Getenv("KILN_TEST_SCREENSHOTS")))
}
