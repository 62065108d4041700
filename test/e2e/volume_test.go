package e2e

import (
	"cmp"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

// volume makes one with a name of its own. It goes with the test, after the sandboxes that are made later.
func (n *testNode) volume(t testing.TB, request api.VolumeRequest) string {
	t.Helper()
	request.Name = "v" + strings.ToLower(rand.Text()[:8])
	must(n.CreateVolume(t.Context(), request))(t)
	return n.ownVolume(t, request.Name)
}

func (n *testNode) ownVolume(t testing.TB, name string) string {
	t.Cleanup(func() {
		if !n.running() || t.Failed() {
			return
		}
		if err := n.DeleteVolume(context.Background(), name); err != nil && api.CodeOf(err) != api.CodeVolumeNotFound {
			t.Errorf("delete the volume %s: %v", name, err)
		}
	})
	return name
}

// mounting and reading ask for a sandbox that has a volume at /v.
func mounting(volume string) api.CreateRequest {
	return api.CreateRequest{Template: busybox, Volumes: []api.Mount{{Volume: volume, Path: "/v"}}}
}

func reading(volume string) api.CreateRequest {
	return api.CreateRequest{Template: busybox, Volumes: []api.Mount{{Volume: volume, Path: "/v", ReadOnly: true}}}
}

func (n *testNode) volumeFile(t testing.TB, volume, path string) string {
	t.Helper()
	file := must(n.ReadVolumeFile(t.Context(), volume, path))(t)
	defer file.Close()
	return strings.TrimSpace(string(must(io.ReadAll(file))(t)))
}

// startScribe starts a process that keeps a file open, and adds to it each line that scribe gives it.
func (b box) startScribe(path string) {
	b.t.Helper()
	b.sh(`mkfifo /run/line /run/written; (exec 3>>` + path + `
		while read -r line </run/line; do echo "$line" >&3; echo $? >/run/written; done) >/dev/null 2>&1 &`)
}

func (b box) scribe(line string) {
	b.t.Helper()
	b.expect("echo "+line+" >/run/line; cat /run/written", "0")
}

func TestAVolumeOutlivesItsSandbox(t *testing.T) {
	n, ctx := shared(t), t.Context()
	v := n.volume(t, api.VolumeRequest{SizeBytes: 64 << 20})
	first := n.own(t, api.Sandbox{ID: strings.TrimSpace(n.cli(t, "create", busybox, "--volume", v+":/v"))})
	equal(t, "the start", first.get().StartedFrom, "snapshot")
	first.expect("ls -A /v", "")
	first.startScribe("/v/log")
	first.scribe("one")
	first.cycle()
	first.scribe("two")

	wantError(t, failure(n.CreateSandbox(ctx, mounting(v))), api.CodeVolumeInUse, first.ID)
	wantError(t, failure(n.CreateSandbox(ctx, reading(v))), api.CodeVolumeInUse, first.ID)
	wantError(t, n.DeleteVolume(ctx, v), api.CodeVolumeInUse, first.ID)
	equal(t, "the writer", must(n.GetVolume(ctx, v))(t).Writer, first.ID)
	first.delete() // with the file open, and nothing synced

	readers := []box{n.create(t, reading(v)), n.create(t, reading(v))}
	for _, reader := range readers {
		reader.expect("cat /v/log; touch /v/new 2>&1 | grep -c Read-only", "one\ntwo\n1")
	}
	wantError(t, failure(n.CreateSandbox(ctx, mounting(v))), api.CodeVolumeInUse, "and 1 more")
}

func TestASharedVolumeHasManyWriters(t *testing.T) {
	n := shared(t)
	v := n.volume(t, api.VolumeRequest{Shared: true})
	request := mounting(v)
	request.Template = "sharing"
	n.bakeSmall(t, request.Template, api.Maximum{})
	one, other := n.create(t, request), n.create(t, request)
	one.sh("mkdir /v/d; echo one >/v/d/file")
	other.expect("cat /v/d/file; echo other >>/v/d/file", "one")
	one.expect("cat /v/d/file", "one\nother")
	one.startScribe("/v/log")
	one.scribe("before")
	one.cycle()
	one.scribe("after")
	one.expect("sync; cat /v/log", "before\nafter")
	equal(t, "the file, through the API", n.volumeFile(t, v, "/log"), "before\nafter")
	wantError(t, n.DeleteVolume(t.Context(), v), api.CodeVolumeInUse)
}

func TestVolumes(t *testing.T) {
	testenv.Slow(t)
	n := startPublishing(t, roomy)
	for name, test := range map[string]func(*testing.T, *testNode){
		"snapshots": volumesAgreeWithSnapshots, "forks": aForkOfAVolumeIsItsOwn, "files": filesGoInAndOutWithNoSandbox,
		"refusals": badVolumeRequestsSayWhy, "accounts": volumesAreAccountedFor, "a crash": aVolumeKeepsWhatWasSynced,
		"timed saves": aSharedVolumeIsSavedOnlyIfItChanges,
	} {
		t.Run(name, func(t *testing.T) { test(t, n) })
	}
	if !t.Failed() {
		n.wantNoStrays(t)
	}
}

func volumesAgreeWithSnapshots(t *testing.T, n *testNode) {
	own, common, fixed := n.volume(t, api.VolumeRequest{}), n.volume(t, api.VolumeRequest{Shared: true}), n.volume(t, api.VolumeRequest{})
	must(n.WriteVolumeFile(t.Context(), fixed, "/data", strings.NewReader("fixed\n"), api.NewEntry{}))(t)
	b := n.create(t, api.CreateRequest{Volumes: []api.Mount{
		{Volume: fixed, Path: "/v/fixed", ReadOnly: true}, {Volume: own, Path: "/v"}, {Volume: common, Path: "/common"},
	}})
	b.startScribe("/v/log")
	b.scribe("early")
	early := b.checkpoint(api.CheckpointRequest{})
	b.scribe("late")

	child := b.fork(1)[0]
	forked := own + "-" + child.ID
	equal(t, "the child's volumes", fmt.Sprint(child.Volumes), fmt.Sprint([]api.Mount{{Volume: forked, Path: "/v"}, b.Volumes[1], b.Volumes[2]}))
	child.scribe("child")
	child.expect("cat /v/log /v/fixed/data; echo child >/common/file", "early\nlate\nchild\nfixed")
	b.expect("cat /v/log /common/file", "early\nlate\nchild")

	n.cli(t, "rollback", b.ID, early.ID)
	b.scribe("again")
	b.expect("cat /v/log /common/file /v/fixed/data", "early\nagain\nchild\nfixed")

	booted := n.create(t, api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: b.ID, Checkpoint: early.ID}, Boot: true})
	booted.expect("cat /v/log /common/file /v/fixed/data", "early\nchild\nfixed")
	b.pause(api.PauseRequest{})
	for volume, want := range map[string]string{own: "early\nagain", forked: "early\nlate\nchild", booted.Volumes[0].Volume: "early"} {
		n.own(t, api.Sandbox{ID: must(n.GetVolume(t.Context(), volume))(t).Writer}).delete()
		equal(t, "what is left in "+volume, n.volumeFile(t, volume, "/log"), want)
		check(t, n.DeleteVolume(t.Context(), volume))
	}
}

func aForkOfAVolumeIsItsOwn(t *testing.T, n *testNode) {
	v := n.volume(t, api.VolumeRequest{})
	b := n.create(t, mounting(v))
	b.sh("echo first >/v/file")
	fork := n.ownVolume(t, strings.TrimSpace(n.cli(t, "volume", "fork", v, "while-written")))
	b.sh("echo second >/v/file")
	b.delete()
	n.ownVolume(t, strings.TrimSpace(n.cli(t, "volume", "fork", v, "at-rest")))
	n.cli(t, "volume", "rm", v)
	n.create(t, mounting(fork)).expect("cat /v/file; echo third >/v/file", "first")
	n.create(t, reading("at-rest")).expect("cat /v/file", "second")
	wantText(t, n.cli(t, "volume", "ls"), "at-rest", fork)
	wantText(t, n.cli(t, "volume", "inspect", fork), `"parent": "`+v)
}

func filesGoInAndOutWithNoSandbox(t *testing.T, n *testNode) {
	v, back := n.volume(t, api.VolumeRequest{SizeBytes: 32 << 20}), t.TempDir()
	n.cli(t, "volume", "cp", project(t, map[string]string{"a b": "spaced", "deep/é": "accent"})+"/.", v+":/")
	b := n.create(t, mounting(v))
	b.expect(`cat "/v/a b" /v/deep/é; echo made >/v/deep/made`, "spacedaccent")
	wantError(t, failure(n.ReadVolumeFile(t.Context(), v, "/a b")), api.CodeVolumeInUse, b.ID)
	b.delete()
	n.cli(t, "volume", "cp", v+":/deep", back)
	equal(t, "the file that came back", string(must(os.ReadFile(filepath.Join(back, "deep/made")))(t)), "made\n")

	_, err := n.WriteVolumeFile(t.Context(), v, "/a b", io.LimitReader(rand.Reader, 40<<20), api.NewEntry{Force: true})
	wantError(t, err, api.CodeSandboxExhausted)
	equal(t, "the file that a failed write was to replace", n.volumeFile(t, v, "/a b"), "spaced")
	wantError(t, failure(n.StatVolumeFile(t.Context(), v, "/absent")), api.CodeFileNotFound)
	equal(t, "the sandboxes in the listing", len(must(n.ListSandboxes(t.Context(), api.ListOptions{}))(t).Sandboxes), 0)
}

func badVolumeRequestsSayWhy(t *testing.T, n *testNode) {
	v, ctx := n.volume(t, api.VolumeRequest{}), t.Context()
	wantError(t, failure(n.CreateVolume(ctx, api.VolumeRequest{Name: v})), api.CodeAlreadyExists)
	wantError(t, failure(n.CreateVolume(ctx, api.VolumeRequest{Name: "../up"})), api.CodeInvalidRequest, "letters, digits")
	wantError(t, failure(n.CreateVolume(ctx, api.VolumeRequest{Name: "tiny", SizeBytes: 1})), api.CodeInvalidRequest, "16MiB")
	wantError(t, failure(n.CreateSandbox(ctx, mounting("absent"))), api.CodeVolumeNotFound, "absent", "kiln volume ls")
	for path, why := range map[string]string{"v": "absolute", "/": "needs for itself", "/proc/v": "needs for itself", "/a/../b": `"/b"`} {
		request := api.CreateRequest{Template: busybox, Volumes: []api.Mount{{Volume: v, Path: path}}}
		wantError(t, failure(n.CreateSandbox(ctx, request)), api.CodeInvalidRequest, why)
	}
	onAFile := api.CreateRequest{Template: busybox, Volumes: []api.Mount{{Volume: v, Path: "/bin/busybox"}}}
	wantError(t, failure(n.CreateSandbox(ctx, onAFile)), api.CodeGuestError, "/bin/busybox: not a directory")
	_, stderr, _ := n.kiln(t, "", "create", busybox, "--volume", "./local:/v")
	wantText(t, stderr, "kiln volume cp")
	n.create(t, mounting(v)) // no refusal has kept it
}

func aSharedVolumeIsSavedOnlyIfItChanges(t *testing.T, n *testNode) {
	v := n.volume(t, api.VolumeRequest{Shared: true})
	savedAt := func() time.Time { return must(n.GetVolume(t.Context(), v))(t).SavedAt }
	b, before := n.create(t, mounting(v)), time.Now()
	b.sh("echo once >/v/file")
	eventually(t, func() error { return unless(savedAt().After(before), "the write is not saved") })
	// A save's own freeze writes to the disk, and must not call for the next.
	eventually(t, func() error { return unless(time.Since(savedAt()) > 12*time.Second, "the saves go on") })
}

func volumesAreAccountedFor(t *testing.T, n *testNode) {
	c, ctx := n.customer(t, "keeper", api.Quota{Volumes: 1}), t.Context()
	n.volume(t, api.VolumeRequest{})
	cursor := must(c.ListSandboxes(ctx, api.ListOptions{}))(t).Cursor
	c.cli(t, "volume", "create", "only", "--size", "100M")
	equal(t, "the tenant's volumes", len(must(c.ListVolumes(ctx))(t)), 1)
	wantError(t, failure(c.CreateVolume(ctx, api.VolumeRequest{Name: "more"})), api.CodeQuotaExceeded, "volumes")
	b := c.create(t, mounting("only"))
	wantError(t, failure(c.Fork(ctx, b.ID, api.ForkRequest{})), api.CodeQuotaExceeded, "volumes")
	b.sh("dd if=/dev/urandom of=/v/file bs=1M count=8")
	b.delete()
	eventually(t, func() error { return unless(c.used(t).StoredBytes > 8<<20, "the volume does not count as stored") })
	wantText(t, c.cli(t, "usage", "--by-sandbox"), "only")
	c.cli(t, "volume", "rm", "only")

	var events, calls []string
	for e, err := range c.Events(ctx, cursor, false) {
		if check(t, err); e.Volume != "" {
			events = append(events, e.Type)
		}
	}
	equal(t, "the events", fmt.Sprint(events), "[volume.created volume.saved volume.deleted]")
	for _, entry := range n.audited(t, api.AuditOptions{Key: c.keyID}) {
		if entry.Volume == "only" {
			calls = append(calls, entry.Operation)
		}
	}
	equal(t, "the audited calls", fmt.Sprint(calls), "[create-volume delete-volume]")
	eventually(t, func() error { return unless(c.used(t).StoredBytes == 0, "a deleted volume still counts") })
}

func aVolumeKeepsWhatWasSynced(t *testing.T, n *testNode) {
	own, common := n.volume(t, api.VolumeRequest{}), n.volume(t, api.VolumeRequest{Shared: true})
	b := n.create(t, api.CreateRequest{Volumes: []api.Mount{{Volume: own, Path: "/v"}, {Volume: common, Path: "/common"}}})
	b.sh("echo restart >/common/file")
	n.stop(syscall.SIGKILL)
	n.start(t)
	b.expect("cat /common/file; echo power >>/common/file; echo synced >/v/file; sync", "restart")

	n.stop(syscall.SIGKILL)
	n.killVMs()
	n.start(t)
	b.await(api.StateFailed)
	b.delete()
	n.create(t, reading(own)).expect("cat /v/file", "synced")
	n.create(t, reading(common)).expect("cat /v/file", "restart\npower")
}

func TestVolumesFollowANodeToAnotherStore(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "store = ''\n")
	resting, written := n.volume(t, api.VolumeRequest{}), n.volume(t, api.VolumeRequest{})
	first, second := n.create(t, mounting(resting)), n.create(t, mounting(written))
	first.sh("echo resting >/v/file")
	second.sh("echo written >/v/file")
	first.delete()
	equal(t, "the durability in the data folder", must(n.GetVolume(t.Context(), resting))(t).Durability, api.DurabilityLocal)

	n.restartWith(t, fmt.Sprintf("store = 'file://%s/moved'\n", n.dir))
	eventually(t, func() error {
		v, err := n.GetVolume(t.Context(), resting)
		other, otherErr := n.GetVolume(t.Context(), written)
		return cmp.Or(err, otherErr, unless(err == nil && otherErr == nil && v.Durability == api.DurabilityStored && other.Writer == second.ID, "they are not yet in the store"))
	})
	second.delete()
	n.create(t, reading(resting)).expect("cat /v/file", "resting")
	n.create(t, reading(written)).expect("cat /v/file", "written")
}
