package snapshots

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"testing/synctest"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/chunkstore"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/store/storetest"
	"github.com/kilnvm/kiln/internal/vmm"
	"github.com/kilnvm/kiln/node/internal/admission"
)

const each, reserve = 64 << 10, 10

// A fixture's disk has room for four snapshots, and its store takes a second for each range.
// Any other call for the tenant "noisy" takes a minute.
type fixture struct {
	*Cache
	t      *testing.T
	ranges atomic.Int64
}

func (f *fixture) measure() admission.Host {
	return admission.Host{Disk: admission.Usage{Total: 4*each + 3*reserve, Used: int64(f.folders()) * each}}
}

func (f *fixture) reserve(bytes int64) (release func()) {
	f.t.Helper()
	release, err := f.Reserve(f.t.TempDir(), bytes)
	f.check(err)
	return release
}

func (f *fixture) folders() int {
	manifests, _ := filepath.Glob(filepath.Join(f.Dir, "*", snapshot.ManifestFile))
	return len(manifests)
}

// The chunk store's compressors must be made outside synctest, where a channel may be used by
// one test only.
func startCompressors(t *testing.T) {
	chunks, dir := chunkstore.New(&storetest.Memory{}, nil), t.TempDir()
	_, err := chunks.Upload(t.Context(), "acme", "any", dir)
	if err := errors.Join(err, chunks.Download(t.Context(), "acme", "any", dir)); err != nil {
		t.Fatal(err)
	}
}

func withFixture(t *testing.T, test func(*fixture)) {
	startCompressors(t)
	synctest.Test(t, func(t *testing.T) {
		f := &fixture{t: t}
		slow := storetest.Faulty{Store: &storetest.Memory{}, Decide: func(call storetest.Call) (fate storetest.Fate) {
			if call.Method == "GetRange" {
				fate.Back = time.Second
				f.ranges.Add(1)
			} else if strings.Contains(call.Key, "/noisy/") {
				fate.Back = time.Minute
			}
			return fate
		}}
		var err error
		f.Cache, err = New(Config{Dir: t.TempDir(), Node: "abcdef", Chunks: chunkstore.New(slow, nil), Log: slog.New(slog.DiscardHandler)})
		f.check(err)
		f.Disk = admission.New(admission.Policy{DiskReserve: reserve}, f.measure).Disk
		defer f.Close()
		test(f)
	})
}

func (f *fixture) check(err error) {
	f.t.Helper()
	if err != nil {
		f.t.Fatal(err)
	}
}

// uploaded makes a snapshot that the store has too, and that is the latest to be used.
func (f *fixture) uploaded() Want {
	id, err := f.Add()
	f.check(err)
	for _, name := range vmm.SharedFiles {
		f.check(os.WriteFile(filepath.Join(f.Path(id), name), nil, 0o600))
	}
	f.check(os.WriteFile(filepath.Join(f.Path(id), vmm.DiskFile), bytes.Repeat([]byte{1}, each-4096), 0o600))
	_, err = snapshot.Seal(f.Path(id), snapshot.Manifest{})
	f.check(err)
	_, err = f.Upload(f.t.Context(), "acme", id)
	f.check(err)
	time.Sleep(time.Second)
	f.Touch(id)
	return Want{Tenant: "acme", ID: id, Uploaded: true}
}

func (f *fixture) wantHere(when, want string, snapshots ...Want) {
	f.t.Helper()
	var here []bool
	for _, s := range snapshots {
		_, ok := f.LastUsed(s.ID)
		here = append(here, ok)
	}
	if fmt.Sprint(here) != want {
		f.t.Errorf("%s, the copies are %v, want %s", when, here, want)
	}
}

func TestTenantsTakeTurnsAtTransfers(t *testing.T) {
	withFixture(t, func(f *fixture) {
		want := f.uploaded()
		// Uploads of one snapshot wait for each other too, so each tenant has its own.
		own := map[string]string{"acme": want.ID, "noisy": f.uploaded().ID}
		for name, transfer := range map[string]func(tenant, id string) error{
			"upload": func(tenant, _ string) error {
				_, err := f.Upload(f.t.Context(), tenant, own[tenant])
				return err
			},
			"fetch": func(tenant, id string) error {
				f.Remove(id)
				_, release, err := f.Open(f.t.Context(), Want{Tenant: tenant, ID: id, Uploaded: true})
				if err == nil {
					release()
				}
				return err
			},
		} {
			var backlog sync.WaitGroup
			var ended atomic.Int64
			for i := range 10 * TransfersAtOnce() {
				backlog.Go(func() {
					_ = transfer("noisy", fmt.Sprint("absent", i))
					ended.Add(1)
				})
			}
			synctest.Wait()
			f.check(transfer("acme", want.ID))
			synctest.Wait() // a transfer gives up its turn before it is counted
			if n := int(ended.Load()); n == 0 || n > 2*TransfersAtOnce() {
				t.Errorf("one %s ended after %d of another tenant's, want it in the second round", name, n)
			}
			backlog.Wait()
		}
	})
}

func TestRoomIsMadeFromTheOldestCopiesThatAreStoredAndIdle(t *testing.T) {
	withFixture(t, func(f *fixture) {
		all := []Want{f.uploaded(), f.uploaded(), f.uploaded(), f.uploaded()}
		for _, s := range all[1:] {
			f.MarkStored(s.Tenant, s.ID)
		}
		letGo := f.Hold(all[1].ID)
		release := f.reserve(each)
		f.wantHere("after one reservation", "[true true false true]", all...)
		letGo()
		f.reserve(each)()
		f.wantHere("after another beside it", "[true false false true]", all...)
		release()
		f.reserve(2 * each)()
		f.wantHere("once both are released", "[true false false true]", all...)
		f.PrivateStore = true
		if _, err := f.Reserve(t.TempDir(), 3*each); api.CodeOf(err) != api.CodeDiskPressure {
			t.Errorf("a write that does not fit: %v", err)
		}
		f.wantHere("with a private store", "[true false false true]", all...)
	})
}

func TestAPauseHasTheRoomThatIsKeptForItAndWaitsForItsTurn(t *testing.T) {
	withFixture(t, func(f *fixture) {
		f.Disk.Owe(4 * each)
		if _, err := f.Reserve(t.TempDir(), 100); api.CodeOf(err) != api.CodeDiskPressure {
			t.Errorf("a write into the room for pauses: %v", err)
		}
		release, err := f.ReserveForPause(f.t.Context(), t.TempDir(), 3*each)
		f.check(err)
		began := time.Now()
		time.AfterFunc(time.Minute, release)
		release, err = f.ReserveForPause(f.t.Context(), t.TempDir(), 3*each)
		if f.check(err); time.Since(began) < time.Minute {
			t.Error("two pauses have the same room")
		}
		release()
		if _, err := f.ReserveForPause(f.t.Context(), t.TempDir(), 5*each); api.CodeOf(err) != api.CodeDiskPressure {
			t.Errorf("a pause that would fill the disk: %v", err)
		}
	})
}

func TestAFetchMakesRoomForItself(t *testing.T) {
	withFixture(t, func(f *fixture) {
		absent := f.uploaded()
		f.Remove(absent.ID)
		all := []Want{absent, f.uploaded(), f.uploaded(), f.uploaded(), f.uploaded()}
		for _, s := range all {
			f.MarkStored(s.Tenant, s.ID)
		}
		_, release, err := f.Open(f.t.Context(), absent)
		f.check(err)
		release()
		f.wantHere("after the fetch", "[true false true true true]", all...)
	})
}

func TestImpatientCallersShareOneFetch(t *testing.T) {
	withFixture(t, func(f *fixture) {
		s := f.uploaded()
		fetch := func(patience time.Duration) (tries int, ranges int64) {
			f.Remove(s.ID)
			for f.ranges.Store(0); tries < 100; tries++ {
				ctx, cancel := context.WithTimeout(f.t.Context(), patience)
				_, release, err := f.Open(ctx, s)
				if cancel(); err == nil {
					release()
					break
				}
			}
			return tries, f.ranges.Load()
		}
		_, needed := fetch(time.Hour)
		if tries, ranges := fetch(300 * time.Millisecond); tries == 0 || ranges != needed {
			f.t.Errorf("%d callers who left have cost %d reads, and one who waits %d", tries, ranges, needed)
		}
	})
}

func TestABorrowedCopyGoesUnlessARecordComesToNameIt(t *testing.T) {
	withFixture(t, func(f *fixture) {
		f.PrivateStore = true // so that no fetch evicts another to make room
		f.Start(func() error { return nil })
		used, kept, left, removed := f.uploaded(), f.uploaded(), f.uploaded(), f.uploaded()
		gone, cancel := context.WithCancel(f.t.Context())
		cancel()
		for s, ctx := range map[*Want]context.Context{&used: f.t.Context(), &kept: f.t.Context(), &left: gone, &removed: gone} {
			f.Remove(s.ID)
			borrowed := *s
			borrowed.Borrow = true
			_, release, err := f.Open(ctx, borrowed)
			switch s {
			case &kept:
				f.MarkStored(s.Tenant, s.ID)
			case &removed:
				f.Remove(s.ID)
			}
			if err == nil {
				release()
			}
		}
		time.Sleep(time.Minute)
		f.wantHere("soon after", "[false true true false]", used, kept, left, removed)
		time.Sleep(keepBorrowed)
		f.wantHere("later", "[false true false false]", used, kept, left, removed)
		if entries, _ := os.ReadDir(f.Dir); len(entries) != 1 {
			f.t.Errorf("the cache has %v", entries)
		}
	})
}
