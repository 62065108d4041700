package e2e

import (
	"fmt"
	"io/fs"
	"math/rand/v2"
	"net/http"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"sync"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
)

// TestEndurance works in shifts, each with sandboxes of its own. VMMs are killed
// throughout. The node is killed only in the first half, since a new process would
// hide what the last one leaked.
func TestEndurance(t *testing.T) {
	if os.Getenv("KILN_TEST_ENDURE") == "" {
		t.Skip("takes an hour: run `make soak`")
	}
	half := must(time.ParseDuration(os.Getenv("KILN_TEST_ENDURE")))(t) / 2
	o := &ordeal{node: startNode(t, ""), random: rand.New(rand.NewPCG(3, 5)), longest: time.Second, counts: map[string]int{}}
	for end := time.Now().Add(half); time.Now().Before(end); {
		o.shift(t, noFault, killNode, killVMM)
	}
	readings := map[string][]int{}
	for end := time.Now().Add(half); time.Now().Before(end) || len(readings["goroutines"]) < 4; {
		o.shift(t, noFault, noFault, killVMM)
		for name, value := range o.node.gauges(t) {
			readings[name] = append(readings[name], value)
		}
	}
	t.Logf("done: %v", o.counts)

	// The least of several readings leaves out work that had not yet ended.
	for name, slack := range map[string]int{"goroutines": 3, "descriptors": 3, "heap MiB": 16, "disk MiB": 16} {
		all := readings[name]
		t.Logf("%s after each shift: %v", name, all)
		part := max(len(all)/4, 2)
		if early, late := slices.Min(all[:part]), slices.Min(all[len(all)-part:]); late > early+slack {
			t.Errorf("%s grew from %d to %d", name, early, late)
		}
	}
	o.node.wantEmptyStore(t)
}

const noFault, killNode, killVMM = "calm rounds", "node kills", "VMM kills"

type ordeal struct {
	node    *testNode
	random  *rand.Rand
	longest time.Duration // of the last calm round, so that faults fall inside the work
	counts  map[string]int
}

func (o *ordeal) shift(t *testing.T, faults ...string) {
	victims := []*victim{newVictim(t, o.node), newVictim(t, o.node), newVictim(t, o.node)}
	for range 6 {
		o.round(t, victims, faults[o.random.IntN(len(faults))])
	}
	o.node.wantNothingLeft(t)
}

// round starts a random operation on each victim at once, and brings the fault on them.
func (o *ordeal) round(t *testing.T, victims []*victim, fault string) {
	var chosen []string
	var attempts []attempt
	for i, v := range victims {
		if fault == killVMM {
			v.checkpoint(api.CheckpointRequest{Name: v.refuge()})
		}
		chosen = append(chosen, operations[o.random.IntN(len(operations))])
		attempts = append(attempts, v.prepare(chosen[i]))
		o.counts[chosen[i]]++
	}
	o.counts[fault]++
	results := make([]error, len(attempts))
	defer func() {
		if t.Failed() {
			t.Fatalf("in one of the %s, %v gave %v", fault, chosen, results)
		}
	}()

	var work sync.WaitGroup
	start := time.Now()
	for i, a := range attempts {
		work.Go(func() { results[i] = a.do(t.Context()) })
	}
	if fault != noFault {
		time.Sleep(time.Duration(o.random.Float64() * float64(o.longest)))
	}
	switch fault {
	case killNode:
		o.node.stop(syscall.SIGKILL)
		work.Wait()
		o.node.start(t)
	case killVMM:
		o.node.killOneVM(o.random)
		work.Wait()
		o.salvage(t, victims)
	default:
		work.Wait()
		o.longest = time.Since(start)
	}
	for i, v := range victims {
		if err := results[i]; fault == noFault && err != nil || fault == killNode && api.CodeOf(err) != "" {
			t.Fatal(err)
		}
		if fault != killVMM || chosen[i] == "rollback" {
			attempts[i].settle(fault != killVMM && results[i] == nil)
		}
		v.verify()
		v.advance()
	}
	o.node.wantNoStrays(t)
}

// refuge names the checkpoint from just before a VMM is killed.
func (v *victim) refuge() string { return "before-" + v.word }

// salvage rolls back the victim whose VMM died, and deletes what the round made.
func (o *ordeal) salvage(t *testing.T, victims []*victim) {
	o.node.wantNoStrays(t) // so the node has noticed
	for _, s := range must(o.node.ListSandboxes(t.Context(), api.ListOptions{}))(t).Sandboxes {
		if !slices.ContainsFunc(victims, func(v *victim) bool { return v.ID == s.ID }) {
			check(t, o.node.DeleteSandbox(t.Context(), s.ID))
		}
	}
	failed := 0
	for _, v := range victims {
		if v.get().State == api.StateFailed {
			failed++
			must(o.node.Rollback(t.Context(), v.ID, api.RollbackRequest{Checkpoint: v.refuge()}))(t)
		}
		check(t, o.node.DeleteCheckpoint(t.Context(), v.ID, v.refuge()))
	}
	if o.counts["failed sandboxes rolled back"] += failed; failed > 1 {
		t.Errorf("one VMM was killed, and %d sandboxes failed", failed)
	}
}

func (n *testNode) killOneVM(random *rand.Rand) {
	if pids := n.vmPIDs(); len(pids) > 0 {
		pid := pids[random.IntN(len(pids))]
		_ = syscall.Kill(pid, syscall.SIGKILL)
		for slices.Contains(n.vmPIDs(), pid) {
			time.Sleep(10 * time.Millisecond)
		}
	}
}

// gauges reads what the node holds. Its heap is given by the collector's goal, which is
// twice what was live at the last collection.
func (n *testNode) gauges(t testing.TB) map[string]int {
	n.CloseIdleConnections()
	text := n.ask(t, n.key, http.MethodGet, "/metrics", "").body
	metric := func(name string) int {
		found := regexp.MustCompile(fmt.Sprintf(`(?m)^%s (.*)$`, name)).FindStringSubmatch(text)
		if found == nil {
			t.Fatalf("/metrics has no %s", name)
		}
		return int(must(strconv.ParseFloat(found[1], 64))(t))
	}
	var blocks int64
	_ = filepath.Walk(n.dataDir, func(_ string, info fs.FileInfo, err error) error {
		if err == nil {
			blocks += info.Sys().(*syscall.Stat_t).Blocks
		}
		return nil
	})
	return map[string]int{
		"goroutines": metric("go_goroutines"), "descriptors": metric("process_open_fds"),
		"heap MiB": metric("go_memstats_next_gc_bytes") >> 21, "disk MiB": int(blocks >> 11),
	}
}
