package e2e

import (
	"context"
	"fmt"
	"math/rand/v2"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/crashpoint"
	"github.com/kilnvm/kiln/internal/testenv"
)

// A victim is a sandbox whose node keeps being killed, with what has been
// acknowledged of it.
type victim struct {
	box
	word        string            // in its keeper's memory and in a file
	checkpoints map[string]string // the word of each, by name
	serial      int
}

func newVictim(t *testing.T) *victim {
	v := &victim{box: startNode(t, "").create(t, api.CreateRequest{}), checkpoints: map[string]string{}}
	v.startKeeper("")
	v.advance()
	v.checkpoint(api.CheckpointRequest{Name: "first"})
	v.checkpoints["first"] = v.word
	v.advance()
	return v
}

const readWord = askKeeper + "; cat /word"

func (v *victim) advance() {
	v.serial++
	v.word = fmt.Sprint("word", v.serial)
	v.sh(tellKeeper(v.word) + "; echo " + v.word + " >/word")
}

// An attempt is an operation that the node may die in.
type attempt struct {
	// do returns nil if the operation was acknowledged.
	do func(context.Context) error
	// settle checks, after the restart, that it happened whole or, unless it was
	// acknowledged, not at all.
	settle func(acknowledged bool)
}

var operations = []string{"create", "pause", "resume", "fork", "checkpoint", "rollback", "upload", "delete"}

// prepare gets the victim ready for an operation, and returns it.
func (v *victim) prepare(operation string) attempt {
	n, t := v.node, v.t
	label := map[string]string{"attempt": fmt.Sprint(v.serial)}
	made := func(count int, word string) func(bool) {
		return func(acknowledged bool) {
			found := must(n.ListSandboxes(t.Context(), api.ListOptions{Labels: label}))(t).Sandboxes
			if len(found) != count && (acknowledged || len(found) != 0) {
				t.Fatalf("%d of %d sandboxes exist (acknowledged: %v)", len(found), count, acknowledged)
			}
			for _, s := range found {
				b := box{s, n, t}
				b.expect(readWord+" 2>/dev/null; hostname", strings.TrimSpace(word+"\n"+word+"\n"+s.ID))
				b.delete()
			}
		}
	}
	inState := func(want api.State) func(bool) {
		return func(acknowledged bool) {
			if acknowledged {
				equal(t, "the acknowledged state", v.get().State, want)
			}
		}
	}
	switch operation {
	case "create":
		return attempt{func(ctx context.Context) error {
			return failure(n.CreateSandbox(ctx, api.CreateRequest{Template: busybox, Labels: label}))
		}, made(1, "")}
	case "fork":
		return attempt{func(ctx context.Context) error {
			return failure(n.Fork(ctx, v.ID, api.ForkRequest{Count: 2, Labels: label}))
		}, made(2, v.word)}
	case "pause":
		return attempt{func(ctx context.Context) error { return failure(n.Pause(ctx, v.ID, api.PauseRequest{})) }, inState(api.StatePaused)}
	case "upload":
		return attempt{func(ctx context.Context) error {
			return failure(n.Pause(ctx, v.ID, api.PauseRequest{Wait: api.DurabilityStored}))
		}, func(acknowledged bool) {
			if s := v.get(); acknowledged {
				equal(t, "the acknowledged durability", s.Durability, api.DurabilityStored)
			}
			// Whatever the crash left in the store, the upload ends whole.
			v.pause(api.PauseRequest{Wait: api.DurabilityStored})
			n.dropLocalCopies(t)
		}}
	case "resume":
		v.pause(api.PauseRequest{Wait: api.DurabilityStored})
		return attempt{func(ctx context.Context) error { return failure(n.Resume(ctx, v.ID, api.ResumeRequest{})) }, inState(api.StateRunning)}
	case "checkpoint":
		name := fmt.Sprint("c", v.serial)
		return attempt{func(ctx context.Context) error {
			return failure(n.CreateCheckpoint(ctx, v.ID, api.CheckpointRequest{Name: name}))
		}, func(acknowledged bool) {
			s, err := n.CreateSandbox(t.Context(), api.CreateRequest{Checkpoint: &api.CheckpointRef{Sandbox: v.ID, Checkpoint: name}, Labels: label})
			if acknowledged || api.CodeOf(err) != api.CodeCheckpointNotFound {
				must(s, err)(t)
				made(1, v.word)(true)
				check(t, n.DeleteCheckpoint(t.Context(), v.ID, name))
			}
		}}
	case "rollback":
		return attempt{func(ctx context.Context) error {
			return failure(n.Rollback(ctx, v.ID, api.RollbackRequest{Checkpoint: "first"}))
		}, func(acknowledged bool) {
			if acknowledged || v.sh(askKeeper) != v.word {
				v.word = v.checkpoints["first"]
			}
		}}
	default:
		doomed := box{must(n.Fork(t.Context(), v.ID, api.ForkRequest{}))(t)[0], n, t}
		doomed.checkpoint(api.CheckpointRequest{Wait: api.DurabilityStored})
		return attempt{func(ctx context.Context) error { return n.DeleteSandbox(ctx, doomed.ID) }, func(acknowledged bool) {
			if _, err := n.GetSandbox(t.Context(), doomed.ID); acknowledged || err != nil {
				wantError(t, err, api.CodeSandboxNotFound)
				return
			}
			doomed.expect(readWord, v.word+"\n"+v.word)
			doomed.delete()
		}}
	}
}

// recover restarts the dead node, and checks that nothing is lost or leaked.
func (v *victim) recover(a attempt, acknowledged bool) {
	v.node.start(v.t)
	a.settle(acknowledged)
	v.resume()
	v.expect(readWord, v.word+"\n"+v.word)
	v.node.wantNoStrays(v.t)
	v.advance()
}

// quiet waits until the victim has nothing more to upload, so that the next upload
// is the one under test.
func (v *victim) quiet() {
	eventually(v.t, func() error {
		for _, c := range must(v.node.ListCheckpoints(v.t.Context(), v.ID))(v.t) {
			if c.Durability != api.DurabilityStored {
				return fmt.Errorf("the checkpoint %s is not stored", c.ID)
			}
		}
		return nil
	})
}

func (v *victim) end() {
	v.delete()
	v.node.wantEmptyStore(v.t)
}

func TestACrashAtEveryNamedStep(t *testing.T) {
	testenv.Slow(t)
	v := newVictim(t)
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
	v, random := newVictim(t), rand.New(rand.NewPCG(7, 11))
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
