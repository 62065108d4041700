package e2e

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

func TestLazyStartsFailSafely(t *testing.T) {
	f, _ := newBallastFleet(t)
	onEmptyNode := func(name string, run func(*testing.T, lazyFleet, *member)) {
		t.Run(name, func(t *testing.T) {
			m := f.join(t)
			f.throttle(t, slowly)
			run(t, f, m)
			m.wantNothingLeft(t)
			f.awaitObjects(t, m.pinPrefix(), 0)
			m.leave()
		})
	}
	onEmptyNode("a guest waits for the store", aGuestWaitsForTheStore)
	onEmptyNode("the pager's death loses nothing synced", thePagersDeathLosesNothingSynced)
	onEmptyNode("with no pager a start waits for whole files", withNoPagerAStartIsWhole)
	onEmptyNode("a damaged pack reaches no guest", aDamagedPackReachesNoGuest)
}

// awaitProblem waits until a running sandbox says why its fetch cannot go on.
func (b box) awaitProblem() (problem string) {
	b.t.Helper()
	eventually(b.t, func() error {
		problem = b.wantFetching().get().Fetching.Problem
		return unless(problem != "", b.ID+" names no problem")
	})
	return problem
}

func aGuestWaitsForTheStore(t *testing.T, f lazyFleet, m *member) {
	b, doomed := m.createHere(t, ofBallast), m.createHere(t, ofBallast)
	wantRight := b.startVerifying("true")
	f.proxy.Down()
	wantText(t, b.awaitProblem(), "store")
	pager := m.onlyPager(t)
	for _, field := range []string{"Uid", "Gid", "Groups"} {
		if ids := statusOf(t, pager, field); slices.Contains(strings.Fields(ids), "0") {
			t.Errorf("the pager's %s is %s", field, ids)
		}
	}
	equal(t, "the pager's capabilities", statusOf(t, pager, "CapPrm"), "0000000000000000")

	wantError(t, failure(m.CreateCheckpoint(t.Context(), doomed.ID, api.CheckpointRequest{Wait: api.DurabilityLocal})), api.CodeStoreUnavailable)
	doomed.wantFetching()

	m.stop(syscall.SIGKILL)
	m.start(t)
	equal(t, "whether the pager has outlived its node", isPager(pager), true)
	wantText(t, b.awaitProblem(), "store")
	doomed.delete()
	doomed.awaitGone()
	eventually(t, func() error { return unless(len(m.vmPIDs()) == 1, "the deleted sandbox's VM is still there") })
	ctx, cancel := context.WithTimeout(t.Context(), 2*time.Second)
	defer cancel()
	if result, err := m.Exec(ctx, b.ID, api.ExecRequest{Shell: "cat /bulk/* /kept /dev/shm/kept >/dev/null"}); ctx.Err() == nil {
		t.Errorf("a command that needs the store has not waited: %+v, %v", result, err)
	}

	f.lift()
	wantRight()
	b.awaitFetched()
	f.awaitObjects(t, m.pinPrefix(), 0)
	f.proxy.Down()
	b.verify()
	m.createHere(t, ofBallast).expect("md5sum -c /dev/shm/churned.md5", "/dev/shm/churned: OK")
	f.proxy.Up()
	m.wantNothingLeft(t)
	eventually(t, func() error { return unless(!isPager(pager), "the pager has outlived its node and its last VM") })
}

func (n *testNode) onlyPager(t testing.TB) (pid int) {
	t.Helper()
	pids := n.pagers()
	if len(pids) != 1 {
		t.Fatalf("the node's pagers are %v, want one", pids)
	}
	return pids[0]
}

func thePagersDeathLosesNothingSynced(t *testing.T, f lazyFleet, m *member) {
	b := m.createHere(t, ofBallast)
	b.sh("echo synced >/note; dd if=/dev/urandom of=/churned bs=1M count=4 conv=notrunc && md5sum /churned >/churned.md5 && sync")
	b.wantFetching()
	check(t, syscall.Kill(m.onlyPager(t), syscall.SIGKILL))
	wantText(t, b.await(api.StateFailed).Failure.Reason, "pager")

	f.lift()
	must(m.Resume(t.Context(), b.ID, api.ResumeRequest{Boot: true}))(t)
	b.expect("until [ -e /run/filled ]; do sleep 0.2; done; cat /note", "synced")
	b.verify()
	m.createHere(t, ofBallast).verify()
}

func withNoPagerAStartIsWhole(t *testing.T, f lazyFleet, m *member) {
	f.lift()
	// The next pager cannot be given its pipe.
	pager, pipe := m.onlyPager(t), filepath.Join(m.dataDir, "pager", "faults-v1")
	check(t, errors.Join(os.Remove(pipe), os.Mkdir(pipe, 0o700), syscall.Kill(pager, syscall.SIGKILL)))
	eventually(t, func() error { return unless(syscall.Kill(pager, 0) != nil, "the pager is still there") })

	b := m.createHere(t, ofBallast)
	equal(t, "the fetch", b.get().Fetching, nil)
	b.expect("md5sum -c /dev/shm/churned.md5", "/dev/shm/churned: OK")
	wantText(t, fmt.Sprint(must(m.Node(t.Context()))(t).Warnings), "the pager")
}

// packOfBallast finds a full pack of nothing but random bytes, which no start needs.
func (f lazyFleet) packOfBallast(t testing.TB) (key string) {
	for _, object := range must(f.objects.List(t.Context(), "tenants/default/data/"))(t) {
		chunks, _ := strconv.Atoi(object.Key[strings.LastIndex(object.Key, "-")+1:])
		if chunks >= 2000 && object.Size >= int64(chunks)*4096 {
			return object.Key
		}
	}
	t.Fatal("the store has no pack that did not compress")
	return ""
}

func aDamagedPackReachesNoGuest(t *testing.T, f lazyFleet, m *member) {
	f.lift()
	ctx := t.Context()
	key := f.packOfBallast(t)
	pack, _, err := f.objects.Get(ctx, key)
	check(t, err)
	flip := func() {
		pack[len(pack)/2] ^= 1
		check(t, f.objects.Put(ctx, key, pack))
	}
	flip()

	b, ended := m.createHere(t, ofBallast), make(chan *api.ExecResult, 1)
	go func() {
		result, _ := b.exec(api.ExecRequest{Shell: "verify"})
		ended <- result
	}()
	wantText(t, b.await(api.StateFailed).Failure.Reason, path.Base(key))
	if result := <-ended; result != nil {
		t.Errorf("the guest has gone on past the damage, and printed %q", result.Stdout)
	}
	b.delete()
	flip()
	m.createHere(t, ofBallast).verify()
}
