package e2e

import (
	"encoding/json"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/snapshot"
	"github.com/kilnvm/kiln/internal/vmm/vmmtest"
	"github.com/kilnvm/kiln/test/testenv"
)

// awaitSpares waits until the node has nothing left to prepare.
func (n *testNode) awaitSpares(t testing.TB) {
	t.Helper()
	eventually(t, func() error {
		if spares := must(n.Node(t.Context()))(t).Spares; spares.Ready < spares.Target {
			return fmt.Errorf("the spare slots are %+v", spares)
		}
		for _, pool := range must(n.ListPools(t.Context()))(t) {
			if pool.Ready != pool.Target {
				return fmt.Errorf("a pool is %+v", pool)
			}
		}
		return nil
	})
}

// keepPool gives busybox a pool, and waits for it to fill.
func (n *testNode) keepPool(t testing.TB, least, most int) {
	t.Helper()
	n.show(t, "pool", "set", busybox, "--min", fmt.Sprint(least), "--max", fmt.Sprint(most))
	n.awaitSpares(t)
}

func (n *testNode) pool(t testing.TB) api.Pool { return must(n.ListPools(t.Context()))(t)[0] }

func TestAPooledGuestBecomesTheCallersOwn(t *testing.T) {
	testenv.Slow(t)
	w := newWorld(t)
	serveWitness(w.listen(t, "203.0.113.10:80"), "A")
	w.resolve("a.test", "203.0.113.10")
	n := w.newNode(t, "")
	n.start(t)
	n.publishBusybox(t)
	n.keepPool(t, 2, 2)
	equal(t, "the memory promised to a pool", must(n.Node(t.Context()))(t).Capacity.Memory.Reserved, 0)

	// Three creates race for the two guests.
	acme, boxes := n.customer(t, "acme", api.Quota{}), make([]box, 3)
	var creating sync.WaitGroup
	for i := range boxes {
		request := allowing("a.test")
		request.Env = map[string]string{"N": fmt.Sprint(i)}
		creating.Go(func() { boxes[i] = acme.create(t, request) })
	}
	creating.Wait()
	var starts, unique []string
	for i, b := range boxes {
		starts = append(starts, b.StartedFrom)
		equal(t, "the processes of a new sandbox", len(must(acme.ListProcesses(t.Context(), b.ID))(t)), 0)
		b.expect("echo $N $(hostname) $(cat /etc/hostname); ! test -e /mine && touch /mine", fmt.Sprint(i, " ", b.ID, " ", b.ID))
		unique = append(unique, strings.Fields(b.sh("cat /proc/sys/kernel/random/boot_id /proc/sys/kernel/random/uuid"))...)
		b.expect("wget -qO- http://a.test/", "A serves a.test")
		wantText(t, b.sh(askSite("203.0.113.10", "b.test")), "does not allow")
	}
	slices.Sort(starts)
	equal(t, "how they started", fmt.Sprint(starts), "[pool pool snapshot]")
	equal(t, "the distinct boot ids and random numbers", len(slices.Compact(slices.Sorted(slices.Values(unique)))), 6)
	equal(t, "the hits and misses", fmt.Sprint(n.pool(t).Hits, n.pool(t).Misses), "2 1")

	const authority = "md5sum </run/kiln-ca/ca.crt"
	pooled := boxes[slices.IndexFunc(boxes, func(b box) bool { return b.StartedFrom == api.StartedFromPool })]
	restored := boxes[slices.IndexFunc(boxes, func(b box) bool { return b.StartedFrom != api.StartedFromPool })]
	pooled.expect(authority, restored.sh(authority))
	n.awaitSpares(t)
	operators := n.create(t, api.CreateRequest{Access: api.Access{Egress: &api.EgressPolicy{Mode: api.EgressClosed}}})
	if operators.StartedFrom != api.StartedFromPool || operators.sh(authority) == pooled.sh(authority) {
		t.Errorf("another tenant's sandbox started from %s, or has the same CA", operators.StartedFrom)
	}
	wantText(t, operators.sh(askSite("203.0.113.10", "a.test")), "kiln:")
	equal(t, "a start that declines the pool", n.create(t, api.CreateRequest{NoPool: true}).StartedFrom, api.StartedFromSnapshot)

	// It is a sandbox like any other, and the guests still in the pool are not.
	pooled.startKeeper("kept")
	n.awaitSpares(t)
	n.stop(syscall.SIGKILL)
	n.start(t)
	pooled.cycle()
	pooled.expect(askKeeper, "kept")
	n.awaitSpares(t)
	equal(t, "the pool after a crash", n.pool(t).Ready, 2)
}

func TestAPoolFollowsItsTemplateAndDemand(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, "")
	wantError(t, n.SetPool(t.Context(), api.PoolRequest{Template: busybox, Min: 2, Max: 1}), api.CodeInvalidRequest, "above its max")
	wantError(t, n.SetPool(t.Context(), api.PoolRequest{Template: busybox, Max: 1, Size: api.Size{MemoryBytes: 512}}), api.CodeInvalidRequest, "of memory")
	n.keepPool(t, 0, 2)
	equal(t, "the VMs with no demand", len(n.vmPIDs()), 0)
	for range 3 {
		n.create(t, api.CreateRequest{}).delete()
	}
	n.awaitSpares(t)
	equal(t, "the pool under demand", n.pool(t).Ready, 2)

	// A dead guest, or one of an earlier build, is never handed out.
	n.keepPool(t, 1, 1)
	n.killVMs()
	n.create(t, api.CreateRequest{}).expect("echo alive", "alive")
	n.awaitSpares(t)
	must(n.bake(t, api.BuildRequest{Name: busybox, Start: "touch /rebuilt"}, vmmtest.Busybox(t)))(t)
	eventually(t, func() error {
		b := n.create(t, api.CreateRequest{})
		defer b.delete()
		if b.sh("ls /rebuilt"); b.StartedFrom != api.StartedFromPool {
			n.awaitSpares(t)
			return fmt.Errorf("the sandbox started from %s", b.StartedFrom)
		}
		return nil
	})

	larger := api.Size{MemoryBytes: 130 << 20}
	n.show(t, "pool", "set", busybox, "--memory", "130MiB")
	n.awaitSpares(t)
	sized := n.create(t, api.CreateRequest{Size: larger})
	equal(t, "a create of another size", fmt.Sprint(sized.StartedFrom, sized.MemoryBytes), fmt.Sprint(api.StartedFromPool, larger.MemoryBytes))
	n.show(t, "pool", "rm", busybox, "--memory", "130MiB")

	check(t, n.DeleteTemplate(t.Context(), busybox))
	eventually(t, func() error {
		if pool := n.pool(t); pool.Ready > 0 || !strings.Contains(pool.Problem, "no template") {
			return fmt.Errorf("the pool of a deleted template is %+v", pool)
		}
		return nil
	})
	n.show(t, "pool", "rm", busybox)
	n.restartWith(t, n.config)
	equal(t, "the pools that are left", len(must(n.ListPools(t.Context()))(t)), 0)
}

func TestPoolsGoFirstUnderPressure(t *testing.T) {
	testenv.Slow(t)
	testenv.Guests(t)
	dir := testenv.XFS(t, 2<<30)
	n := newNode(t, smallSandboxes+"[admission]\ndisk_reserve = '200MiB'\n")
	n.dataDir = filepath.Join(dir, "data")
	n.start(t)
	n.bakeBusybox(t)
	b := n.create(t, api.CreateRequest{})
	n.keepPool(t, 1, 1)
	filler := filepath.Join(dir, "filler")
	fill(t, filler, 500<<20) // with the room to pause b taken off, under two reserves of headroom
	eventually(t, func() error {
		if pool := n.pool(t); pool.Ready > 0 || !strings.Contains(pool.Problem, "reserve") {
			return fmt.Errorf("the pool is %+v", pool)
		}
		return nil
	})
	b.expect("echo alive", "alive")
	equal(t, "a create above the reserve", n.create(t, api.CreateRequest{}).StartedFrom, api.StartedFromSnapshot)
	check(t, os.Remove(filler))
	n.awaitSpares(t)
}

func TestACreateReportsItsPhases(t *testing.T) {
	n := shared(t)
	request := api.CreateRequest{IdempotencyKey: t.Name()}
	var names []string
	for _, p := range phase.Parse(n.create(t, request).Phases) {
		names = append(names, p.Name)
	}
	equal(t, "the phases", strings.Join(names, " "), "origin admit disks queue prefetch slot vmm connect wake commit")
	equal(t, "the phases of a repeat", n.create(t, request).Phases, "")

	wantText(t, n.ask(t, n.key, http.MethodGet, "/metrics", "").body, `kiln_create_phase_seconds_bucket{phase="wake",started_from="snapshot"`)
	equal(t, "the metrics with no key", n.ask(t, "", http.MethodGet, "/metrics", "").status, http.StatusUnauthorized)
	tenant := n.customer(t, "curious", api.Quota{})
	equal(t, "the metrics for a tenant", n.ask(t, tenant.key, http.MethodGet, "/metrics", "").status, http.StatusForbidden)
}

func TestTheWorkingSetIsRecordedAndPassedOn(t *testing.T) {
	n := startNode(t, "")
	b := n.create(t, api.CreateRequest{})
	n.restartWith(t, n.config)
	b.cycle()
	b.pause(api.PauseRequest{})
	var sizes []int
	all := map[uint32]bool{}
	for _, dir := range must(filepath.Glob(filepath.Join(n.dataDir, "snapshots", "*")))(t) {
		blocks := 0
		for _, run := range must(snapshot.Open(dir))(t).WorkingSet {
			for block := range run[1] {
				all[run[0]+block] = true
			}
			blocks += int(run[1])
		}
		if mebibytes := blocks / 16; mebibytes < 2 || mebibytes > 64 {
			t.Errorf("a working set has %d MiB of the guest's 128", mebibytes)
		}
		sizes = append(sizes, blocks)
	}
	equal(t, "the snapshots", len(sizes), 2)
	// The pause's has gained what the guest has touched, and lost only what it has freed.
	if shared := sizes[0] + sizes[1] - len(all); shared < slices.Min(sizes)*3/4 {
		t.Errorf("working sets of %v blocks share %d", sizes, shared)
	}
}

// One huge page for a thread's stack would be half of what an idle sandbox takes.
func TestAVMMHasNoHugePages(t *testing.T) {
	needFirecracker(t, "QEMU asks for them itself")
	n := startNode(t, "")
	n.create(t, api.CreateRequest{})
	equal(t, "the VMM's THP_enabled", statusOf(t, n.vmPIDs()[0], "THP_enabled"), "0")
}

func TestKilnBench(t *testing.T) {
	testenv.Slow(t)
	n := startNode(t, smallSandboxes+"[admission]\ncpus = 1\ndisk_reserve = '256MiB'\n")
	n.keepPool(t, 1, 1)
	stdout, stderr, status := n.kiln(t, "", "bench", busybox, "-n", "1", "--only", "create,exec,pause,burst,transfer,guest", "--max-p50", "1us", "--json")
	equal(t, "the status past the limit", status, 1)
	wantText(t, stderr, "more than the limit of 1µs")
	var report bench.Report
	check(t, json.Unmarshal([]byte(stdout), &report))
	for _, name := range strings.Fields("create create/wake first-command create-pool first-command-pool exec reconnect resume-at-once resume-warm resume-cold upload download " +
		"first-command-resume-at-once guest-first-touch guest-memory guest-disk-write guest-disk-read guest-disk-flush") {
		if m := report.Find(name); m.Samples != 1 || m.P50 <= 0 {
			t.Errorf("the measure %s is %+v", name, m)
		}
	}
	equal(t, "the VMM", report.Platform.VMM, n.vmm(t))
	wantText(t, fmt.Sprint(report.Skipped), "burst: it needs room for 50 sandboxes, and the node admits 16", "guest-compile-c: the template has no cc")
	wantText(t, n.show(t, "bench", busybox, "-n", "1", "--only", "create", "--max-p50", "1h"), "P99", "first-command-pool", "acceleration")
	equal(t, "the sandboxes left", len(must(n.ListSandboxes(t.Context(), api.ListOptions{}))(t).Sandboxes), 0)
}
