package sim

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync/atomic"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store/storetest"
)

// A fetch follows a sandbox that starts lazily on the second host.
type fetch struct {
	guest
	from, to *host
	tenant   string
	sums     string // what sumOfAll prints
}

// A start touches neither of the two large files. sumOfAll reads all that a guest has.
const (
	onDisk, inMemory = "/big", "/dev/shm/big"
	sumOfAll         = "fsck; md5sum " + onDisk + " " + inMemory
)

// newFetch leaves a sandbox running on the first host, with both files.
func newFetch(w *world, tenant string) *fetch {
	f := &fetch{guest: guest{world: w, Client: w.hosts[0].api().AsTenant(tenant)}, from: w.hosts[0], to: w.hosts[1], tenant: tenant}
	s, err := f.CreateSandbox(w.ctx(), api.CreateRequest{Placement: api.Placement{Node: api.ThisNode}})
	w.must(err)
	f.id = s.ID
	f.sums = f.shell(fmt.Sprintf("head -c%d /dev/urandom >%s; head -c%[1]d /dev/urandom >%[3]s; %s", bulk, onDisk, inMemory, sumOfAll))
	return f
}

// resumed returns a sandbox that has moved to the second host, which lacks much of it.
func resumed(w *world) *fetch { return newFetch(w, api.DefaultTenant).move() }

func (f *fetch) move() *fetch {
	f.t.Helper()
	f.must(errorOf(f.Pause(f.ctx(), f.id, api.PauseRequest{Wait: api.DurabilityStored})))
	f.Client = f.to.api().AsTenant(f.tenant)
	f.must(errorOf(f.OnNode(f.to.id).Resume(f.ctx(), f.id, api.ResumeRequest{})))
	f.wantPartial()
	f.losePeersCopy()
	return f
}

// losePeersCopy leaves the store as the only source of a pause or a checkpoint.
func (f *fetch) losePeersCopy() {
	for _, id := range f.to.partials() {
		if id != f.view().BakeID {
			f.must(os.RemoveAll(filepath.Join(f.from.disk.dir, "snapshots", id)))
		}
	}
}

// created returns a sandbox on the second host, which lacks much of its template.
func created(w *world) *fetch {
	f := &fetch{guest: guest{world: w, Client: w.hosts[1].api()}, from: w.hosts[0], to: w.hosts[1], tenant: api.DefaultTenant}
	f.id = w.create(f.to, api.CreateRequest{})
	f.wantPartial()
	return f
}

func (f *fetch) view() *api.Sandbox {
	f.t.Helper()
	s, err := f.GetSandbox(f.ctx(), f.id)
	f.must(err)
	return s
}

func (f *fetch) wantPartial() {
	f.t.Helper()
	if s := f.view(); s.Fetching == nil || s.Fetching.RemainingBytes < bulk/4 {
		f.fatalf("the sandbox is %s, and its fetch is %+v", s.State, f.view().Fetching)
	}
}

// wantWhole has the guest read all that it has.
func (f *fetch) wantWhole() {
	f.t.Helper()
	if f.sums == "" {
		f.want("fsck", "")
	} else {
		f.want(sumOfAll, f.sums)
	}
}

func (f *fetch) awaitFetched() {
	f.t.Helper()
	f.eventually("the fetch to end", time.Minute, func() error {
		if s := f.view(); s.Fetching != nil {
			return fmt.Errorf("it is %+v", *s.Fetching)
		}
		return nil
	})
}

// awaitProblem waits until the sandbox runs and says why its blocks do not come.
func (f *fetch) awaitProblem(words string) {
	f.t.Helper()
	f.eventually("the sandbox to name its problem", 2*time.Minute, func() error {
		if s := f.view(); s.State != api.StateRunning || s.Fetching == nil || !strings.Contains(s.Fetching.Problem, words) {
			return fmt.Errorf("it is %s, and its fetch is %+v", s.State, s.Fetching)
		}
		return nil
	})
}

// begin starts a script that may wait for long. result returns what it has printed.
func (f *fetch) begin(script string) (ended *atomic.Bool, result func() (string, error)) {
	var output string
	var err error
	ended, done := new(atomic.Bool), make(chan struct{})
	go func() {
		defer close(done)
		defer ended.Store(true)
		var r *api.ExecResult
		if r, err = f.Exec(f.within(time.Hour), f.id, api.ExecRequest{Shell: script}); err == nil {
			if output = r.Stdout; r.Code != 0 {
				err = errors.New(output)
			}
		}
	}()
	return ended, func() (string, error) {
		<-done
		return output, err
	}
}

func readsPack(call storetest.Call) bool {
	return call.Method == "GetRange" && strings.Contains(call.Key, "/data/")
}

// withhold keeps a fetch under way, and leaves the host all other use of the store.
func withhold(call storetest.Call, fate *storetest.Fate) {
	if readsPack(call) {
		fate.Outcome = storetest.Refused
	}
}

func (w *world) collect() {
	w.t.Helper()
	w.must(errorOf(chunkstore.New(w.store, nil).Collect(w.ctx())))
}

// deleteAll also checks that nothing is left, of a fetch or in the store.
func (f *fetch) deleteAll() {
	f.t.Helper()
	for s, err := range f.Sandboxes(f.ctx(), api.ListOptions{}) {
		f.must(err)
		f.must(f.DeleteSandbox(f.ctx(), s.ID))
	}
	f.eventually("nothing to be left", 15*time.Minute, func() error {
		for _, h := range f.hosts {
			if err := h.fetchesNothing(); err != nil {
				return err
			}
			if machines, snapshots := h.disk.names("machines"), h.disk.names("snapshots"); len(machines) > 0 || len(snapshots) > 1 {
				return fmt.Errorf("%s has the machines %v and the snapshots %v", h, machines, snapshots)
			}
		}
		return f.storeIsClean("/owners/", "receipts/", "holdings/", "sandboxes/", "/collectors/")
	})
}

// fetchesNothing fails while the host has a pin, a partial folder, or disks that are not settled.
func (h *host) fetchesNothing() error {
	if left := slices.Concat(h.pins(), h.partials(), h.files("pins/*"), h.files("machines/*/.*.map-*"), h.files(unsettled)); len(left) > 0 {
		return fmt.Errorf("%s still has %v", h, left)
	}
	return nil
}

// unsettled matches a file of each VM's disks that still depend on their snapshot.
const unsettled = "machines/*/.origin-*"

func (h *host) files(pattern string) []string {
	found, _ := filepath.Glob(filepath.Join(h.disk.dir, pattern))
	return found
}

// partials lists the snapshots that the host has a part of.
func (h *host) partials() []string {
	return slices.DeleteFunc(h.disk.names("snapshots"), func(id string) bool {
		names := h.disk.names("snapshots/" + id)
		return !slices.Contains(names, snapshot.PartialManifestFile) || slices.Contains(names, snapshot.ManifestFile)
	})
}

// pins lists the store's records of the host's, but for those that only wait for the collector.
func (h *host) pins() []string {
	return slices.DeleteFunc(h.world.keys("tenants/"), func(key string) bool {
		if !strings.Contains(key, "/pin-"+h.id) {
			return true
		}
		record, _, _ := h.world.store.Get(context.Background(), key)
		return strings.Contains(string(record), `"state":"deleted"`)
	})
}
