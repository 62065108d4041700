package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

// briefWaits is for a node that is to refuse E2B's routes, or a call that wakes a sandbox.
const briefWaits = smallSandboxes + "wait_for_room = '1s'\n"

func TestAFullNodeHasRequestsWait(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "[admission]\ncpus = 1\ncpu_overcommit = 1\ndisk_reserve = '256MiB'"+briefWaits)
	first := n.create(t, api.CreateRequest{})
	wantError(t, failure(n.CreateSandbox(t.Context(), api.CreateRequest{Template: busybox})), api.CodeNoCapacity)

	t.Run("E2B's SDKs", func(t *testing.T) {
		said := n.sdk(t, `python -c 'import e2b
try: e2b.Sandbox.create("`+busybox+`")
except e2b.RateLimitException as e: print(e)'
		node --input-type=module -e 'import { Sandbox, RateLimitError } from "e2b"
await Sandbox.create("`+busybox+`").catch((e) => console.log(e instanceof RateLimitError && e.message))'`)
		equal(t, "the answers that Harbor tries again on", strings.Count(said, "maximum number of concurrent"), 2)
		equal(t, "the refusals, if neither SDK has tried again", must(n.Node(t.Context()))(t).Refused[api.CodeNoCapacity], 3)
	})

	var output strings.Builder
	run := n.command(t.Context(), "run", "--wait-for-room", "10m", busybox, "--", "echo", "served")
	run.Stdout, run.Stderr = &output, t.Output()
	check(t, run.Start())
	eventually(t, func() error {
		if waiting := must(n.Node(t.Context()))(t).Waiting; waiting != 1 {
			return fmt.Errorf("%d wait", waiting)
		}
		return nil
	})
	first.pause(api.PauseRequest{})
	// The resume stands behind the run, which deletes its sandbox.
	if _, stderr, status := n.kiln(t, "", "resume", "--wait-for-room", "10m", first.ID); status != 0 {
		t.Fatal(stderr)
	}
	check(t, run.Wait())
	equal(t, "the output", output.String(), "served\n")
	first.expect("echo back", "back")
}
