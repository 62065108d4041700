package sim

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node"
	"github.com/kilnvm/kiln/test/testimage"
)

// A builder is a tenant that builds on the first host.
type builder struct {
	*world
	*api.Client
	key string
}

func (w *world) builder(name string) builder {
	w.t.Helper()
	h := w.hosts[0]
	_, err := h.api().CreateTenant(w.ctx(), api.CreateTenantRequest{Name: name})
	w.must(err)
	made, err := h.api().AsTenant(name).CreateKey(w.ctx(), api.CreateKeyRequest{})
	w.must(err)
	as := host{world: w, address: h.address, key: made.Secret}
	return builder{w, as.api(), made.Secret}
}

// admitCPUs restarts the first node with room for so many of its 64 CPUs.
func (w *world) admitCPUs(count int) {
	h := w.hosts[0]
	h.stop()
	h.adjust = func(c *node.Config) {
		c.Admission.CPUOvercommit = float64(count) / 64
		c.Builds.Memory, c.Builds.Disk = c.Sandbox.Memory, c.Sandbox.Disk
	}
	h.start()
	w.awaitReady()
}

// copying is a build that needs no RUN. Its start command makes the bake take two seconds.
func copying(name string) api.BuildRequest {
	return api.BuildRequest{Name: name, Start: "echo started >/started", Dockerfile: &api.Dockerfile{Text: "FROM scratch\nCOPY note /\n"}}
}

// An ended build is what its caller has seen.
type endedBuild struct {
	*api.Template
	log string
	err error
}

func (b builder) build(ctx context.Context, request api.BuildRequest, note string) (e endedBuild) {
	files := testimage.Layer{testimage.File("note", note)}.Tar(b.t)
	e.Template, e.err = b.BuildTemplate(ctx, request, bytes.NewReader(files), func(line string) { e.log += line + "\n" })
	return e
}

func atOnce[T any](count int, do func(i int) T) []T {
	results := make([]T, count)
	var all sync.WaitGroup
	for i := range results {
		all.Go(func() { results[i] = do(i) })
	}
	all.Wait()
	return results
}

// bakes counts the snapshots on the first host that share no memory file.
func (w *world) bakes() int {
	paths, err := filepath.Glob(filepath.Join(w.hosts[0].disk.dir, "snapshots/*/memory"))
	w.must(err)
	files := map[uint64]bool{}
	for _, path := range paths {
		info, err := os.Stat(path)
		w.must(err)
		files[inode(info)] = true
	}
	return len(files)
}

func (w *world) wantNothingOfBuilds() {
	w.t.Helper()
	h := w.hosts[0]
	left, err := os.ReadDir(filepath.Join(h.disk.dir, "builds"))
	w.must(err)
	n, err := h.api().Node(w.ctx())
	w.must(err)
	if len(left) > 0 || n.Capacity.CPU.Reserved != int64(n.Sandboxes[api.StateRunning]) {
		w.failf("builds have left %v, and %d CPUs are reserved", left, n.Capacity.CPU.Reserved)
	}
}

func TestFiftyEqualBuildsAreOne(t *testing.T) {
	for _, s := range []shape{lonePrivate, pair} {
		simulate(t, s, 1, func(w *world) {
			w.admitCPUs(1)
			b, before := w.builder("acme"), w.bakes()
			fifty := func(wantInLog string) map[string]bool {
				ids := map[string]bool{}
				for i, e := range atOnce(50, func(i int) endedBuild { return b.build(w.ctx(), copying(fmt.Sprint("web", i%5, ":v", i)), "same") }) {
					w.must(e.err)
					found, err := b.GetTemplate(w.ctx(), fmt.Sprint("web", i%5, ":v", i))
					if w.must(err); found.BuildID != e.BuildID || !strings.Contains(e.log, wantInLog) {
						w.failf("caller %d got %+v, its tag gives %s, and its log is:\n%s", i, e.Template, found.BuildID, e.log)
					}
					ids[e.BuildID] = true
				}
				if len(ids) != 5 || w.bakes() != before+1 {
					w.failf("five names have %d builds, of %d bakes", len(ids), w.bakes()-before)
				}
				w.wantNothingOfBuilds()
				return ids
			}
			first := fifty("Capturing the snapshot")

			// Now the node has no CPU left, and the tenant none of its quota.
			sandbox, err := b.CreateSandbox(w.ctx(), api.CreateRequest{Template: "web3:v8", Placement: api.Placement{Node: api.ThisNode}})
			w.must(err)
			_, err = w.hosts[0].api().UpdateTenant(w.ctx(), "acme", api.UpdateTenantRequest{Quota: &api.Quota{Holdings: api.Holdings{CPUs: 1, StoredBytes: 1}}})
			w.must(err)
			if again := fifty("Nothing has changed"); fmt.Sprint(again) != fmt.Sprint(first) {
				w.failf("the builds were %v, and are %v", first, again)
			}
			result, err := b.Exec(w.ctx(), sandbox.ID, api.ExecRequest{Shell: "cat /started"})
			if w.must(err); result.Stdout != "started\n" {
				w.failf("the sandbox has %q", result.Stdout)
			}
		})
	}
}

func TestAnImageThatIsBuiltNeedsNoRoomUnlessItHasCommands(t *testing.T) {
	image, err := os.ReadFile(strings.TrimPrefix(testimage.New(testimage.Layer{testimage.File("g", "")}).Archive(t), "oci-archive:"))
	if err != nil {
		t.Fatal(err)
	}
	simulate(t, lonePrivate, 1, func(w *world) {
		w.admitCPUs(1)
		h := w.hosts[0]
		build := func(request api.BuildRequest) error {
			_, err := h.api().BuildTemplate(w.ctx(), request, bytes.NewReader(image), nil)
			return err
		}
		w.must(errors.Join(build(api.BuildRequest{Name: "plain"}), build(api.BuildRequest{Name: "started", Start: ":"})))
		w.create(h, api.CreateRequest{})
		w.must(errors.Join(atOnce(50, func(i int) error { return build(api.BuildRequest{Name: fmt.Sprint("plain", i%2)}) })...))
		for _, request := range []api.BuildRequest{{Name: "plain", NoCache: true}, {Name: "started", Start: ":"}} {
			if refusal, _ := errors.AsType[*api.Error](build(request)); refusal == nil || refusal.Code != api.CodeNoCapacity || refusal.RequestID == "" {
				w.failf("%+v got %+v, and not a refusal as the answer itself", request, refusal)
			}
		}
		w.wantNothingOfBuilds()
	})
}

func TestBuildsThatDifferDoNotJoin(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		own, other := w.builder("acme"), w.builder("other")
		for what, change := range map[string]func(*api.BuildRequest, *builder, *string){
			"tenant":        func(_ *api.BuildRequest, b *builder, _ *string) { *b = other },
			"files":         func(_ *api.BuildRequest, _ *builder, note *string) { *note += " changed" },
			"start command": func(r *api.BuildRequest, _ *builder, _ *string) { r.Start = ":" },
			"size":          func(r *api.BuildRequest, _ *builder, _ *string) { r.CPUs = 2 },
			"egress policy": func(r *api.BuildRequest, _ *builder, _ *string) { r.Egress = &api.EgressPolicy{Mode: api.EgressClosed} },
			"build secret": func(r *api.BuildRequest, _ *builder, _ *string) {
				r.Dockerfile.Secrets = map[string][]byte{"token": []byte("x")}
			},
			"login": func(r *api.BuildRequest, _ *builder, _ *string) {
				r.Logins = map[string]*api.Credentials{"registry.example": {Password: "x"}}
			},
		} {
			before := w.bakes()
			for _, e := range atOnce(2, func(i int) endedBuild {
				request, b, note := copying(fmt.Sprint("web", i)), own, what
				request.Tags = []string{strings.ReplaceAll(what, " ", "-")}
				if i == 1 {
					change(&request, &b, &note)
				}
				return b.build(w.ctx(), request, note)
			}) {
				w.must(e.err)
			}
			if w.bakes() != before+2 {
				w.failf("builds that differ in their %s had %d bakes", what, w.bakes()-before)
			}
		}
	})
}

func TestABuildOnAParentThatHasMovedDoesNotJoin(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		b := w.builder("acme")
		w.must(errors.Join(b.build(w.ctx(), copying("parent"), "old").err, b.build(w.ctx(), copying("parent:next"), "new").err))
		both := atOnce(2, func(i int) endedBuild {
			if i == 1 {
				time.Sleep(time.Second)
				_, err := b.TagTemplate(w.ctx(), "parent:next", api.DefaultTag)
				w.must(err)
			}
			return b.build(w.ctx(), api.BuildRequest{Name: "child", Start: ":", Dockerfile: &api.Dockerfile{Text: "FROM parent"}}, "")
		})
		if w.must(errors.Join(both[0].err, both[1].err)); both[0].ImageDigest == both[1].ImageDigest {
			w.failf("the later build is of the old parent:\n%s", both[1].log)
		}
	})
}

func TestAJoinedBuildEndsOnlyWithItsLastCaller(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		b, before := w.builder("acme"), w.bakes()
		pair := func(note string, second time.Duration) []endedBuild {
			return atOnce(2, func(i int) endedBuild {
				time.Sleep(time.Duration(i) * 500 * time.Millisecond)
				return b.build(w.within([]time.Duration{time.Second, second}[i]), copying(fmt.Sprint(note, i)), note)
			})
		}
		if ended := pair("stays", patience); ended[0].err == nil || ended[1].err != nil || !strings.Contains(ended[1].log, "Joining") {
			w.failf("the first caller got %v, and the second %v:\n%s", ended[0].err, ended[1].err, ended[1].log)
		}
		pair("leaves", time.Second)
		time.Sleep(100 * time.Millisecond)
		w.wantNothingOfBuilds()
		time.Sleep(10 * time.Second)
		if all, err := b.ListTemplates(w.ctx()); err != nil || len(all) != 1 || all[0].Name != "stays1" || w.bakes() != before+1 {
			w.failf("the templates are %+v, of %d bakes: %v", all, w.bakes()-before, err)
		}
	})
}

func TestEachCallerOfABuildWaitsForRoomAsLongAsItSays(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		w.admitCPUs(1)
		h, b := w.hosts[0], w.builder("acme")
		id, began := w.create(h, api.CreateRequest{}), time.Now()
		time.AfterFunc(time.Minute, func() { _ = h.api().DeleteSandbox(context.Background(), id) })
		waits := []int64{10, 0, 30, 600}
		atOnce(len(waits), func(i int) error {
			time.Sleep(time.Duration(i) * time.Millisecond)
			request := copying(fmt.Sprint("web", i))
			request.WaitForRoomSeconds = waits[i]
			e := b.build(w.ctx(), request, "same")
			took, want := int64(time.Since(began).Seconds()), api.CodeNoCapacity
			if waits[i] > 60 {
				want, took = "", took-2 // for its bake
			}
			if api.CodeOf(e.err) != want || took != min(waits[i], 60) || strings.Contains(e.log, "Waiting for room") != (waits[i] > 0) {
				w.failf("a caller who would wait %d s got %v after %d s:\n%s", waits[i], e.err, took, e.log)
			}
			return nil
		})
		w.wantNothingOfBuilds()
	})
}

func TestAFloodOfBuildsLeavesRoomForAnotherTenant(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		w.admitCPUs(8)
		noisy, quiet := w.builder("noisy"), w.builder("quiet")
		w.must(errors.Join(atOnce(31, func(i int) error {
			if i > 0 {
				request := copying(fmt.Sprint("flood", i))
				request.WaitForRoomSeconds = 600
				return noisy.build(w.ctx(), request, request.Name).err
			}
			time.Sleep(time.Second)
			if err := quiet.build(w.ctx(), copying("web"), "").err; err != nil {
				return err
			}
			_, err := quiet.CreateSandbox(w.ctx(), api.CreateRequest{Template: "web"})
			return err
		})...))
		w.wantNothingOfBuilds()
	})
}

func TestATenantsBuildsTakeTurnsAndHoldUpNoOthers(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		const cpus = 64
		w.admitCPUs(2 * cpus)
		noisy, quiet := w.builder("noisy"), w.builder("quiet")
		w.must(errors.Join(atOnce(cpus+3, func(i int) error {
			if i > 0 {
				request := copying(fmt.Sprint("flood", i))
				return noisy.build(w.ctx(), request, request.Name).err
			}
			time.Sleep(time.Second)
			if vms := len(w.hosts[0].vms.VMs()); vms != cpus {
				return fmt.Errorf("the flood has %d VMs", vms)
			}
			e := quiet.build(w.ctx(), copying("web"), "")
			if strings.Contains(e.log, "Waiting") {
				return fmt.Errorf("the other tenant's log is %q", e.log)
			}
			return e.err
		})...))
	})
}

func TestABakeWaitsForRoomAsLongAsItsCreates(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		w.admitCPUs(1)
		h := w.hosts[0]
		id := w.create(h, api.CreateRequest{})
		time.AfterFunc(time.Minute, func() { _ = h.api().DeleteSandbox(context.Background(), id) })
		requests := []api.CreateRequest{{}, {NoWait: true}, {WaitForRoomSeconds: 10}, {}, {WaitForRoomSeconds: 80}}
		for i, err := range atOnce(len(requests), func(i int) error {
			time.Sleep(time.Duration(i) * time.Second)
			requests[i].MemoryBytes = 256 << 20
			_, err := h.api().CreateSandbox(w.ctx(), requests[i])
			return err
		}) {
			if patient := i == len(requests)-1; patient != (err == nil) || !patient && api.CodeOf(err) != api.CodeNoCapacity {
				w.failf("%+v got %v", requests[i], err)
			}
		}
	})
}

func TestABuildStopsWhenTheDiskRunsShort(t *testing.T) {
	simulate(t, lonePrivate, 1, func(w *world) {
		b, disk := w.builder("acme"), w.hosts[0].disk
		resize := func(size int64) {
			disk.mu.Lock()
			defer disk.mu.Unlock()
			disk.size = size
		}
		_, used := disk.usage()
		time.AfterFunc(time.Second, func() { resize(used + 1<<20) })
		began := time.Now()
		if e := b.build(w.ctx(), copying("web"), ""); api.CodeOf(e.err) != api.CodeDiskPressure || time.Since(began) > 1200*time.Millisecond {
			w.failf("the build got %v after %v", e.err, time.Since(began))
		}
		w.wantNothingOfBuilds()
		if e := b.build(w.ctx(), copying("web"), ""); api.CodeOf(e.err) != api.CodeDiskPressure {
			w.failf("an upload to the short disk got %v", e.err)
		}
		time.AfterFunc(10*time.Second, func() { resize(0) })
		patient := copying("web")
		patient.WaitForRoomSeconds = 60
		w.must(b.build(w.ctx(), patient, "").err)
	})
}
