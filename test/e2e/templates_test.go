package e2e

import (
	"context"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
	img "github.com/kilnvm/kiln/test/testimage"
)

// bakeVersion builds busybox with a file /version, and deletes the name when the test ends.
func (n *testNode) bakeVersion(t *testing.T, request api.BuildRequest, version string) *api.Template {
	t.Helper()
	image := img.New(append(vmmtest.BusyboxLayer(t), img.File("version", version)))
	image.Cmd = []string{"serve"}
	built := must(n.bake(t, request, image.Archive(t)))(t)
	t.Cleanup(func() { _ = n.DeleteTemplate(context.Background(), built.Name) })
	return built
}

func (n *testNode) hasSnapshot(id string) bool {
	_, err := os.Stat(filepath.Join(n.dataDir, "snapshots", id))
	return err == nil
}

func TestTagsMoveAndBuildsStay(t *testing.T) {
	testenv.Slow(t)
	n, ctx := shared(t), t.Context()
	one := n.bakeVersion(t, api.BuildRequest{Name: "tagged"}, "one")
	running, paused := n.create(t, api.CreateRequest{Template: "tagged"}), n.create(t, api.CreateRequest{Template: "tagged:latest"})
	paused.startKeeper("kept")
	paused.pause(api.PauseRequest{})

	two := n.bakeVersion(t, api.BuildRequest{Name: "tagged"}, "two")
	n.create(t, api.CreateRequest{Template: "tagged"}).expect("cat /version", "two")
	pinned := n.create(t, api.CreateRequest{Template: one.BuildID})
	equal(t, "what a build id gives", pinned.Template+" "+pinned.BuildID+" "+pinned.sh("cat /version"), "tagged "+one.BuildID+" one")
	equal(t, "the builds", n.cli(t, "template", "builds", "tagged", "-q"), two.BuildID+"\n"+one.BuildID)

	n.cli(t, "template", "tag", one.BuildID, "v1", "tagged:latest")
	wantText(t, n.cli(t, "template", "ls"), "latest,v1")
	equal(t, "the build after going back", must(n.GetTemplate(ctx, "tagged"))(t).BuildID, one.BuildID)
	n.cli(t, "template", "untag", "tagged:latest")
	wantError(t, failure(n.CreateSandbox(ctx, api.CreateRequest{Template: "tagged"})), api.CodeTemplateNotFound, `no tag "latest"`, "kiln template builds")
	wantError(t, failure(n.TagTemplate(ctx, "tagged:v1", "no spaces")), api.CodeInvalidRequest, "cannot be a tag")

	n.cli(t, "template", "rm", "tagged")
	equal(t, "the builds left", len(must(n.ListBuilds(ctx, "tagged"))(t)), 0)
	running.expect("cat /version", "one")
	paused.resume()
	paused.expect(askKeeper+"; cat /version", "kept\none")
}

const sizeInGuest = `echo $(($(awk '/MemTotal/ { print $2 }' /proc/meminfo) > 200000)) $(($(df -k / | awk 'END { print $2 }') > 400000))`

// oneSize is the maximum of a template that has no room to grow in.
var oneSize = api.Maximum{MaxCPUs: 1, MaxMemoryBytes: 128 << 20}

func TestASizePastTheMaximumIsBakedOnFirstUse(t *testing.T) {
	testenv.Slow(t)
	n, ctx := shared(t), t.Context()
	built := n.bakeVersion(t, api.BuildRequest{Name: "sized", Maximum: oneSize, Start: "cat /proc/sys/kernel/random/uuid >/started", Ready: "test -s /started"}, "")
	size := api.Size{CPUs: 1, MemoryBytes: 256 << 20, DiskBytes: 512 << 20}

	early := n.ask(t, n.key, http.MethodPost, "/v1/sandboxes", `{"template": "sized", "memory_bytes": 268435455, "disk_bytes": 536870912, "no_wait": true}`)
	equal(t, "the answer to a create that does not wait", fmt.Sprint(early.status, " ", early.retryAfter), "503 1")
	wantText(t, early.body, string(api.CodeTemplatePreparing))
	var waiting errgroup.Group
	var created [2]*api.Sandbox
	for i := range created {
		waiting.Go(func() (err error) {
			created[i], err = n.CreateSandbox(ctx, api.CreateRequest{Template: "sized", Size: size})
			return err
		})
	}
	check(t, waiting.Wait())
	a, b := n.own(t, *created[0]), n.own(t, *created[1])
	equal(t, "the sandbox", fmt.Sprint(a.Size, a.StartedFrom, a.BuildID), fmt.Sprint(size, api.StartedFromSnapshot, built.BuildID))
	a.expect(sizeInGuest, "1 1")
	b.expect("cat /started", a.sh("cat /started")) // they share one bake
	equal(t, "the bakes", strings.Count(n.log(), `msg="baking a template again" template=sized`), 1)

	id := n.cliCreate(t, "create", "sized", "--memory", "256MiB", "--disk", "512MiB", "--no-wait")[0]
	equal(t, "the bake of a later create", must(n.GetSandbox(ctx, id))(t).BakeID, a.BakeID)
	n.create(t, api.CreateRequest{Template: "sized", NoWait: true}).expect(sizeInGuest, "0 0")
	equal(t, "the sizes listed", fmt.Sprint(must(n.GetTemplate(ctx, "sized"))(t).Sizes), fmt.Sprint([]api.Size{built.Size, size}))

	wantError(t, failure(n.CreateSandbox(ctx, api.CreateRequest{Template: "sized", Size: api.Size{MemoryBytes: 512}})), api.CodeInvalidRequest, "128MiB")
	checkpoint := &api.CheckpointRef{Sandbox: a.ID, Checkpoint: a.checkpoint(api.CheckpointRequest{}).ID}
	wantError(t, failure(n.CreateSandbox(ctx, api.CreateRequest{Checkpoint: checkpoint, Size: built.Size})), api.CodeInvalidRequest, "cannot shrink")
	must(n.BuildTemplate(ctx, api.BuildRequest{Name: "sized:frozen", Checkpoint: checkpoint}, nil, nil))(t)
	wantError(t, failure(n.CreateSandbox(ctx, api.CreateRequest{Template: "sized:frozen", Size: built.Size})), api.CodeNeedsBoot, "checkpoint")
}

// The node checks, as the test ends, that nothing is left.
func TestWhatTheCatalogKeepsIsBounded(t *testing.T) {
	testenv.Slow(t)
	ctx := t.Context()
	n := newNode(t, "[templates]\nunused_size = 0\nmax_sizes = 1\n")
	n.start(t)
	// Its start command fails with much memory, and hangs with a large disk.
	picky := api.BuildRequest{Name: "picky", Maximum: oneSize, Ready: "test -e /up", Start: `set -- $(` + sizeInGuest + `)
		[ $1 = 0 ] || { echo too roomy; exit 3; }; [ $2 = 0 ] || sleep 9999; touch /up`}
	first := n.bakeVersion(t, picky, "one")
	withMemory := func(mib int64) api.CreateRequest {
		return api.CreateRequest{Template: "picky", Size: api.Size{MemoryBytes: mib << 20}}
	}

	older := n.create(t, withMemory(130))
	older.pause(stored)
	newer := n.create(t, withMemory(132))
	equal(t, "which sizes are kept", fmt.Sprint(n.hasSnapshot(older.BakeID), n.hasSnapshot(newer.BakeID)), "false true")

	failing := withMemory(256)
	failing.NoWait = true
	var err error
	eventually(t, func() error {
		if _, err = n.CreateSandbox(ctx, failing); api.CodeOf(err) == api.CodeTemplatePreparing {
			return err
		}
		return nil
	})
	wantError(t, err, api.CodeBuildFailed, "too roomy")

	hanging := api.CreateRequest{Template: "picky", Size: api.Size{CPUs: 2, DiskBytes: 512 << 20}, NoWait: true}
	wantError(t, failure(n.CreateSandbox(ctx, hanging)), api.CodeTemplatePreparing)
	wantError(t, failure(n.CreateSandbox(ctx, withMemory(134))), api.CodeLimitReached, "being baked")
	n.stop(syscall.SIGKILL)
	n.start(t)
	n.wantNoStrays(t)
	equal(t, "the bake after a crash", n.create(t, withMemory(132)).BakeID, newer.BakeID)

	check(t, os.Truncate(filepath.Join(n.dataDir, "snapshots", newer.BakeID, "snapshot.json"), 1))
	n.create(t, withMemory(132)).expect("cat /version", "one")

	// The build is collected under a bake that would never end, and under its sandboxes.
	wantError(t, failure(n.CreateSandbox(ctx, hanging)), api.CodeTemplatePreparing)
	n.bakeVersion(t, picky, "two")
	eventually(t, func() error {
		if _, err := n.GetTemplate(ctx, first.BuildID); api.CodeOf(err) != api.CodeTemplateNotFound {
			return fmt.Errorf("the unused build is still there: %w", err)
		}
		return nil
	})
	n.wantNoStrays(t)
	n.dropLocalCopies(t)
	older.resume()
	older.expect("cat /version", "one")
	newer.expect("cat /version", "one")
}
