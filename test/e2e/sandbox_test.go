package e2e

import (
	"context"
	"fmt"
	"io"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/rootfs"
)

const busybox = "busybox"

func (n *testNode) bakeBusybox(t testing.TB) {
	t.Helper()
	must(n.bake(t, api.BuildRequest{Name: busybox}, vmmtest.Busybox(t)))(t)
}

// bake uploads a local image and builds a template of it.
func (n *testNode) bake(t testing.TB, request api.BuildRequest, image string) (*api.Template, error) {
	r, w := io.Pipe()
	defer r.Close()
	go func() { w.CloseWithError(rootfs.Export(t.Context(), image, w, rootfs.Options{})) }()
	return n.BuildTemplate(t.Context(), request, r, func(string) {})
}

// A box is a sandbox with what a test does to it. Its methods end the test on error.
type box struct {
	api.Sandbox
	node *testNode
	t    testing.TB
}

// create makes a sandbox, of busybox unless told otherwise, until the test ends.
func (n *testNode) create(t testing.TB, request api.CreateRequest) box {
	t.Helper()
	if request.Template == "" && request.Checkpoint == nil {
		request.Template = busybox
	}
	return n.own(t, *must(n.CreateSandbox(t.Context(), request))(t))
}

// own deletes a sandbox when the test ends.
func (n *testNode) own(t testing.TB, s api.Sandbox) box {
	t.Cleanup(func() {
		if !n.running() {
			return
		}
		ctx, cancel := context.WithTimeout(context.Background(), patience)
		defer cancel()
		if err := n.DeleteSandbox(ctx, s.ID); !goneFromHere(err) {
			t.Errorf("delete %s: %v", s.ID, err)
		}
	})
	return box{s, n, t}
}

// goneFromHere reads the outcome of a delete, on a node that may have lost the sandbox to
// another.
func goneFromHere(err error) bool {
	return err == nil || api.CodeOf(err) == api.CodeSandboxNotFound || api.CodeOf(err) == api.CodeSandboxElsewhere
}

// in returns the same sandbox for use in a subtest.
func (b box) in(t testing.TB) box {
	b.t = t
	return b
}

func (b box) exec(request api.ExecRequest) (*api.ExecResult, error) {
	ctx, cancel := context.WithTimeout(b.t.Context(), 3*patience)
	defer cancel()
	return b.node.Exec(ctx, b.ID, request)
}

// sh runs a script that must succeed, and returns its trimmed output.
func (b box) sh(script string) string {
	b.t.Helper()
	result := must(b.exec(api.ExecRequest{Shell: script}))(b.t)
	if result.Code != 0 {
		b.t.Fatalf("%s: %+v\n%s%s", script, result.Exit, result.Stdout, result.Stderr)
	}
	return strings.TrimSpace(result.Stdout)
}

// expect checks what a script prints.
func (b box) expect(script, want string) {
	b.t.Helper()
	equal(b.t, "the output of "+script, b.sh(script), want)
}

func (b box) start(request api.ExecRequest) *api.Process {
	b.t.Helper()
	return must(b.node.StartProcess(b.t.Context(), b.ID, request))(b.t)
}

func (b box) get() *api.Sandbox {
	b.t.Helper()
	return must(b.node.GetSandbox(b.t.Context(), b.ID))(b.t)
}

func (b box) pause(request api.PauseRequest) *api.Sandbox {
	b.t.Helper()
	return must(b.node.Pause(b.t.Context(), b.ID, request))(b.t)
}

func (b box) resume() *api.Sandbox {
	b.t.Helper()
	return must(b.node.Resume(b.t.Context(), b.ID, api.ResumeRequest{}))(b.t)
}

// cycle pauses and resumes.
func (b box) cycle() {
	b.t.Helper()
	b.pause(api.PauseRequest{})
	b.resume()
}

func (b box) fork(count int) []box {
	b.t.Helper()
	var children []box
	for _, child := range must(b.node.Fork(b.t.Context(), b.ID, api.ForkRequest{Count: count}))(b.t) {
		children = append(children, b.node.own(b.t, child))
	}
	return children
}

func (b box) checkpoint(request api.CheckpointRequest) *api.Checkpoint {
	b.t.Helper()
	return must(b.node.CreateCheckpoint(b.t.Context(), b.ID, request))(b.t)
}

func (b box) delete() {
	b.t.Helper()
	check(b.t, b.node.DeleteSandbox(b.t.Context(), b.ID))
}

// await waits for a state, and returns the sandbox in it.
func (b box) await(state api.State) (s *api.Sandbox) {
	b.t.Helper()
	eventually(b.t, func() error {
		if s = b.get(); s.State != state {
			return fmt.Errorf("%s is %s, not %s", b.ID, s.State, state)
		}
		return nil
	})
	return s
}

func (b box) awaitGone() {
	b.t.Helper()
	eventually(b.t, func() error {
		if s, err := b.node.GetSandbox(b.t.Context(), b.ID); api.CodeOf(err) != api.CodeSandboxNotFound {
			return fmt.Errorf("%s is still there: %+v, %w", b.ID, s, err)
		}
		return nil
	})
}

// startKeeper starts a process that holds a word in its memory and nowhere else,
// so that a test can tell whether the very same process is still alive.
func (b box) startKeeper(word string) {
	b.t.Helper()
	b.sh(`mkfifo /run/ask /run/tell; (kept=` + word + `
		while read -r new </run/ask; do kept=${new:-$kept}; echo "$kept" >/run/tell; done) >/dev/null 2>&1 &`)
}

// askKeeper prints the keeper's word, or fails if there is no keeper.
const askKeeper = `test -p /run/ask && echo >/run/ask && cat /run/tell`

// tellKeeper gives the keeper a new word.
func tellKeeper(word string) string { return "echo " + word + " >/run/ask && cat /run/tell" }
