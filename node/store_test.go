package node

import (
	"errors"
	"fmt"
	"io/fs"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/store"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/node/internal/problem"
	"github.com/kilnvm/kiln/node/internal/state"
	"github.com/kilnvm/kiln/node/internal/tenancy"
	"github.com/kilnvm/kiln/test/releases"
)

// A storeRig is the part of a node that opens its store.
type storeRig struct {
	*parts
	t *testing.T
	// disk is a store outside the data folder.
	disk string
}

// newStoreRig starts from what a node of release 1 left, or from nothing if sample is empty.
func newStoreRig(t *testing.T, sample string) *storeRig {
	dir := t.TempDir()
	r := &storeRig{parts: &parts{config: DefaultConfig(), log: slog.New(slog.DiscardHandler)}, t: t, disk: filepath.Join(dir, "store")}
	r.config.DataDir, r.config.Store = filepath.Join(dir, "data"), "file://"+r.disk
	if sample != "" {
		files, err := fs.Sub(releases.Files, "1/"+sample)
		r.ok(err)
		r.ok(os.CopyFS(dir, files))
		r.config.Tenants = map[string]TenantConfig{"acme": {Key: KeyConfig{AgeIdentity: filepath.Join(dir, "tenant.key")}}}
	}
	r.ok(os.MkdirAll(r.config.DataDir, 0o700))
	var err error
	r.db, err = state.Open(filepath.Join(r.config.DataDir, "kiln.db"))
	r.ok(err)
	t.Cleanup(func() { _ = r.db.Close() })
	r.tenants, err = tenancy.Open(r.db)
	r.ok(err)
	return r
}

func (r *storeRig) ok(err error) {
	r.t.Helper()
	if err != nil {
		r.t.Fatal(err)
	}
}

func (r *storeRig) start() error {
	return r.openStore(r.t.Context())
}

func (r *storeRig) unmount() (mount func()) {
	r.ok(errors.Join(os.Rename(r.disk, r.disk+".away"), os.Mkdir(r.disk, 0o700)))
	return func() { r.ok(errors.Join(os.RemoveAll(r.disk), os.Rename(r.disk+".away", r.disk))) }
}

func (r *storeRig) invite() {
	r.ok(os.WriteFile(filepath.Join(r.disk, "adopt-"+r.db.NodeID), nil, 0o600))
}

func (r *storeRig) wantWorking() {
	r.t.Helper()
	r.ok(r.objects.Put(r.t.Context(), "k", nil))
	if warnings := r.storeWarnings(); warnings != nil {
		r.t.Errorf("the node warns %q", warnings)
	}
}

func (r *storeRig) wantAbsent(saying string) {
	r.t.Helper()
	before, _ := os.ReadDir(r.disk)
	_, _, get := r.objects.Get(r.t.Context(), "k")
	for _, err := range []error{get, r.objects.Put(r.t.Context(), "new", nil)} {
		if err == nil || problem.From(err, api.CodeInternal).Code != api.CodeStoreUnavailable {
			r.t.Errorf("got %v, want store_unavailable", err)
		}
	}
	if warnings := fmt.Sprint(r.storeWarnings()); !strings.Contains(warnings, saying) {
		r.t.Errorf("the node warns %s, and not of %q", warnings, saying)
	}
	if after, _ := os.ReadDir(r.disk); len(after) != len(before) {
		r.t.Errorf("the folder had %v, and has %v", before, after)
	}
}

// snapshots returns the ids of the sandboxes' snapshots, and how many the store is said to have.
func (r *storeRig) snapshots() (ids []string, uploaded int) {
	records, err := r.db.Sandboxes()
	r.ok(err)
	for _, record := range records {
		for _, s := range record.Snapshots() {
			if ids = append(ids, s.ID); s.Uploaded || s.Stored || record.Store.Offered {
				uploaded++
			}
		}
	}
	return ids, uploaded
}

func (r *storeRig) evict() (folder string) {
	ids, _ := r.snapshots()
	folder = filepath.Join(r.config.DataDir, "snapshots", ids[0])
	r.ok(os.Rename(folder, folder+".away"))
	return folder
}

func (r *storeRig) wantMoved() {
	r.t.Helper()
	r.wantWorking()
	if _, uploaded := r.snapshots(); uploaded > 0 {
		r.t.Errorf("%d snapshots are said to be in an empty store", uploaded)
	}
	_, _, err := r.objects.Get(r.t.Context(), "tenants/acme/secrets/values")
	r.ok(err)
	if left, _ := filepath.Glob(r.disk + "/adopt-*"); left != nil {
		r.t.Errorf("%v is left", left)
	}
}

func TestAStoreWhoseDiskIsUnmounted(t *testing.T) {
	for _, sample := range []string{"", "single", "fleet"} {
		t.Run("after "+sample, func(t *testing.T) {
			r := newStoreRig(t, sample)
			if sample == "" {
				r.ok(r.start())
			}
			_, before := r.snapshots()
			mount := r.unmount()
			// This is what release 1 writes to a mount point.
			r.ok(os.MkdirAll(r.disk+"/usage/2026-12-29", 0o700))
			r.ok(r.start())
			r.wantAbsent("mount its disk")
			mount()
			r.wantWorking()

			mount = r.unmount()
			r.wantAbsent("adopt-" + r.db.NodeID)
			r.ok(os.Remove(r.disk))
			r.ok(r.start())
			r.wantAbsent("mount its disk")
			mount()
			r.wantWorking()
			if _, after := r.snapshots(); after != before {
				t.Errorf("%d snapshots were stored, and %d are", before, after)
			}
		})
	}
}

func TestAnOutdatedStoreInTheDataFolderIsNotTheFormerOne(t *testing.T) {
	r := newStoreRig(t, "single")
	private := filepath.Join(r.config.DataDir, "store")
	r.ok(errors.Join(os.CopyFS(private, os.DirFS(r.disk)), os.WriteFile(private+"/tenants/acme/secrets/authority", []byte("older"), 0o600)))
	r.unmount()
	r.ok(r.start())
	r.wantAbsent("mount its disk")
}

func TestAStoreAtAnotherAddress(t *testing.T) {
	r := newStoreRig(t, "single")
	r.ok(r.start())
	former := r.disk
	r.disk += "2"
	for _, r.config.Store = range []string{"", "file://" + r.disk} {
		r.ok(r.start())
		r.wantAbsent("correct `store`")
	}
	r.ok(os.CopyFS(r.disk, os.DirFS(former)))
	r.wantWorking()
	if ids, uploaded := r.snapshots(); uploaded != len(ids) {
		t.Errorf("a copy of the store has %d of the snapshots %v", uploaded, ids)
	}
}

func TestMovingToAnEmptyStore(t *testing.T) {
	t.Run("when asked", func(t *testing.T) {
		r := newStoreRig(t, "single")
		r.ok(r.start())
		r.unmount()
		r.invite()
		r.wantAbsent("restart the node")
		evicted := r.evict()
		r.ok(r.start())
		r.wantAbsent("only its former store has")
		r.ok(os.Rename(evicted+".away", evicted))
		r.ok(r.start())
		r.wantMoved()
		r.ok(r.start())
		r.wantWorking()
	})
	for _, upgradedFirst := range []bool{false, true} {
		t.Run(fmt.Sprint("from the data folder ", upgradedFirst), func(t *testing.T) {
			r := newStoreRig(t, "single")
			r.ok(os.Rename(r.disk, filepath.Join(r.config.DataDir, "store")))
			if r.config.Store = ""; upgradedFirst {
				r.ok(r.start())
				r.wantWorking()
			}
			evicted := r.evict()
			r.config.Store = "file://" + r.disk
			r.ok(r.start())
			r.wantMoved()
			for _, path := range []string{evicted + "/snapshot.json", r.disk + "/usage"} {
				_, err := os.Stat(path)
				r.ok(err)
			}
		})
	}
	t.Run("never in a fleet", func(t *testing.T) {
		r := newStoreRig(t, "fleet")
		r.unmount()
		r.invite()
		r.ok(r.start())
		r.wantAbsent("copying its whole store")
	})
}

func TestALoneNodeProbesItsBucket(t *testing.T) {
	url, options := storetest.S3(t)
	proxy := storetest.NewProxy(t, options)
	proxy.Imitate(storetest.Ignore("If-Match", options))
	r := newStoreRig(t, "")
	r.config.Store, r.config.S3 = url, S3Config(proxy.Options)
	if err := r.start(); !strings.Contains(fmt.Sprint(err), "ignores If-Match") {
		t.Errorf("the start gave %v", err)
	}

	proxy.Down()
	r.ok(r.start())
	proxy.Up()
	if err := r.objects.Put(t.Context(), "k", nil); !errors.Is(err, store.ErrUnfit) || r.storeWarnings() == nil {
		t.Errorf("after an outage, a write gave %v and the warnings are %q", err, r.storeWarnings())
	}

	r.config.Appliance = true
	r.ok(r.start())
	proxy.Imitate(storetest.BareETags())
	r.ok(r.start())
	r.wantWorking()
}
