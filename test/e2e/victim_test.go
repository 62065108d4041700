package e2e

import (
	"context"
	"fmt"
	"strings"
	"testing"

	"github.com/kilnvm/kiln/api"
)

// A victim is a sandbox whose node keeps being killed, with what has been
// acknowledged of it.
type victim struct {
	box
	word        string            // in its keeper's memory and in a file
	checkpoints map[string]string // the word of each, by name
	sums        map[string]string // of the random file that went with each word
	serial      int
}

func newVictim(t *testing.T, n *testNode) *victim {
	v := &victim{box: n.create(t, api.CreateRequest{}), checkpoints: map[string]string{}, sums: map[string]string{}}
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
	v.sums[v.word] = v.sh(tellKeeper(v.word) + " >/dev/null; echo " + v.word + " >/word; head -c 262144 /dev/urandom >/random; sha256sum /random")
}

// verify wants the victim running, with all that was acknowledged.
func (v *victim) verify() {
	v.resume()
	v.expect(readWord+"; sha256sum /random", v.word+"\n"+v.word+"\n"+v.sums[v.word])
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
	label := map[string]string{"attempt": fmt.Sprint(v.ID, v.serial)}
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
			if len(must(n.ListSandboxes(t.Context(), api.ListOptions{}))(t).Sandboxes) == 1 { // others may need theirs
				n.dropLocalCopies(t)
			}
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
	v.verify()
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
