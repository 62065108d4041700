package e2e

import (
	"math/rand/v2"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/test/testenv"
)

func TestACrashAtEveryNamedStep(t *testing.T) {
	testenv.Slow(t)
	v := newVictim(t, startNode(t, ""))
	v.quiet()
	for _, point := range crashpoint.All {
		operation, _, _ := strings.Cut(string(point), ".")
		t.Log(point)
		a := v.prepare(operation)
		v.node.stop(syscall.SIGTERM)
		// The node may reach the point by itself, finishing what the last one began.
		err := v.node.tryStart(t, crashpoint.Variable+"="+string(point))
		if err == nil {
			err = a.do(t.Context())
		}
		select {
		case <-v.node.exited:
		case <-time.After(patience):
			t.Fatalf("the node never reached %s (the call gave %v)", point, err)
		}
		equal(t, "the node's end", v.node.process.ProcessState.String(), "signal: killed")
		v.recover(a, err == nil)
		if t.Failed() {
			t.FailNow()
		}
	}
	v.end()
}

func TestCrashesAtRandomMoments(t *testing.T) {
	testenv.Slow(t)
	v, random := newVictim(t, startNode(t, "")), rand.New(rand.NewPCG(7, 11))
	// How long each operation takes here, learnt from a first run of it, so that the kills
	// fall inside it on a machine of any speed.
	takes := map[string]time.Duration{}
	interrupted, total := 0, rounds(3, 200)
	for round := range total {
		operation, fraction := operations[random.IntN(len(operations))], random.Float64()
		if takes[operation] == 0 {
			a := v.prepare(operation)
			start := time.Now()
			check(t, a.do(t.Context()))
			takes[operation] = time.Since(start)
			v.node.stop(syscall.SIGKILL)
			v.recover(a, true)
		}
		a := v.prepare(operation)
		delay := time.Duration(1.1 * fraction * float64(takes[operation]))
		result := make(chan error, 1)
		go func() { result <- a.do(t.Context()) }()
		time.Sleep(delay)
		v.node.stop(syscall.SIGKILL)
		err := <-result
		if api.CodeOf(err) != "" {
			t.Fatalf("round %d: %s was refused: %v", round, operation, err)
		} else if err != nil {
			interrupted++
		}
		v.recover(a, err == nil)
		if t.Failed() {
			t.Fatalf("round %d: %s, killed after %v", round, operation, delay)
		}
	}
	t.Logf("%d of %d operations were cut short", interrupted, total)
	v.end()
}
