package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/releases"
	"github.com/kilnvm/kiln/test/testenv"
)

// BenchmarkLazyLocal compares this build with release 1 where all is local.
func BenchmarkLazyLocal(b *testing.B) {
	testenv.Guests(b)
	compareWithEarlier(b, filepath.Join(must(releases.Checkout(b.Context(), 1))(b), "bin"))
}

// BenchmarkBefore compares it with any commit, each on its own tuned kernel.
func BenchmarkBefore(b *testing.B) {
	bin := os.Getenv(releases.BeforeVariable)
	if bin == "" {
		b.Skip("needs `make bench-lab BEFORE=commit`")
	}
	compareWithEarlier(b, bin)
}

// compareWithEarlier has two nodes take turns at a sandbox's life. It then takes the proportional set
// size of their idle VMMs and any pager.
func compareWithEarlier(b *testing.B, bin string) {
	names, all := [2]string{"earlier", "now"}, figures{}
	nodes := [2]*testNode{nodeIn(b, b.TempDir(), roomy), nodeIn(b, b.TempDir(), "first_uid = 1910000000\n"+roomy)}
	nodes[0].bin = filepath.Join(bin, "kiln")
	for _, n := range nodes {
		b.Cleanup(n.destroy)
		n.start(b)
		n.bakeBusybox(b)
	}
	ready := func(n *testNode, s *api.Sandbox) box {
		sandbox := box{*s, n, b}
		sandbox.firstCommand()
		return sandbox
	}
	create := func(n *testNode) box {
		return ready(n, must(n.CreateSandbox(b.Context(), api.CreateRequest{Template: busybox}))(b))
	}
	for turn := range 2 + 2*samples(b, 9) {
		n := nodes[turn%2]
		measure := func(step string, do func()) {
			nodes[0].awaitSpares(b)
			nodes[1].awaitSpares(b)
			time.Sleep(time.Second / 2)
			if took := timed(do); turn >= 2 {
				all.add(step+"-"+names[turn%2]+"-ms", took.Seconds()*1000)
			}
		}
		var parent, child box
		measure("create", func() { parent = create(n) })
		measure("exec", parent.firstCommand)
		measure("pause", func() { parent.pause(api.PauseRequest{}) })
		measure("resume", func() { ready(n, parent.resume()) })
		measure("fork", func() { child = ready(n, &must(n.Fork(b.Context(), parent.ID, api.ForkRequest{}))(b)[0]) })
		child.delete()
		parent.delete()
	}
	for _, step := range []string{"create", "exec", "pause", "resume", "fork"} {
		all.ratio(step+"-now/earlier", step+"-now-ms", step+"-earlier-ms")
	}
	for which, n := range nodes {
		const idlers = 8
		for range idlers {
			create(n)
		}
		time.Sleep(10 * time.Second)
		var kib float64
		for _, pid := range append(n.vmPIDs(), n.pagers()...) {
			kib += counter(b, fmt.Sprintf("/proc/%d/smaps_rollup", pid), "Pss")
		}
		all.add("idle-"+names[which]+"-MiB", kib/1024/idlers)
		n.destroy()
	}
	all.ratio("idle-now/earlier", "idle-now-MiB", "idle-earlier-MiB")
	all.report(b)
}
