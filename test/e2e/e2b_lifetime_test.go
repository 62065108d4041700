package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

func TestE2BGivesNoDeadlineUnasked(t *testing.T) {
	sdkFolder(t)
	n := shared(t)
	b := n.create(t, api.CreateRequest{})
	python := func(call string) string {
		return fmt.Sprintf(`python -c 'from e2b import Sandbox; print(Sandbox.%s)'`, strings.ReplaceAll(call, "ID", fmt.Sprintf("%q, request_timeout=900", b.ID)))
	}
	wantTimeout := func(after string, want int64) {
		t.Helper()
		got := b.get()
		equal(t, "the state and timeout after "+after, fmt.Sprint(got.State, got.TimeoutSeconds, got.ExpiresAt.IsZero()), fmt.Sprint(api.StateRunning, want, want == 0))
	}
	// The command line has an older SDK, which sends a timeout of its own.
	for _, command := range []string{
		python("connect(ID)"),
		fmt.Sprintf(`node --input-type=module -e 'import { Sandbox } from "e2b"; await Sandbox.connect(%q, { requestTimeoutMs: 900000 })'`, b.ID),
		"e2b sandbox resume " + b.ID,
	} {
		b.pause(api.PauseRequest{})
		n.sdk(t, command)
		wantTimeout(command, 0)
	}
	n.sdk(t, python("connect(ID, timeout=3000)"))
	wantTimeout("a connect while it runs", 0)
	status, _ := n.asSDK(t, "POST /sandboxes/"+b.ID+"/timeout", "{}", "X-API-KEY", n.key)
	equal(t, "the answer to setting no timeout", status, 400)
	child := n.own(t, api.Sandbox{ID: strings.TrimSpace(n.sdk(t, python("fork(ID)[0].sandbox_id")))})
	equal(t, "the timeout of a fork", child.get().TimeoutSeconds, 0)

	b.pause(api.PauseRequest{})
	n.sdk(t, python("connect(ID, timeout=3000)"))
	wantTimeout("asking for one", 3000)
	b.pause(api.PauseRequest{})
	n.sdk(t, python("connect(ID)"))
	wantTimeout("asking for no shorter one", 3000)
}

func TestE2BPausedRetention(t *testing.T) {
	sdkFolder(t)
	shared(t).sdk(t, `python -c 'import datetime, e2b
box = e2b.Sandbox.create("busybox", timeout=3600, lifecycle={"on_timeout": "pause", "paused_retention": 7200}, request_timeout=900)
try:
    box.pause(request_timeout=900)
    info = box.get_info()
    assert (info.lifecycle["paused_retention"], info.paused_expires_at - info.end_at) == (7200, datetime.timedelta(hours=2)), info
    box.set_paused_retention(3_153_600_000)
    assert box.get_info().paused_expires_at.year > 2100
    box.set_paused_retention(None)
    info = box.get_info()
    assert (info.lifecycle["paused_retention"], info.paused_expires_at) == (None, None), info
finally:
    box.kill()'`)
}
