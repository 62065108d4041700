package e2e

import (
	"context"
	"errors"
	"fmt"
	"math/rand/v2"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/anishathalye/porcupine"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

// modelled is all that the API shows of a sandbox in this test.
type modelled struct {
	state      string // running, paused or gone
	word       string // in a file in its memory
	checkpoint string // the word at its latest checkpoint
}

type modelCall struct {
	sandbox int
	verb    string
	word    string // to write
}

type modelReply struct {
	code api.Code
	text string // the state, or the word that was read
}

// step returns the states that a call with this reply may lead to: none, if the state
// machine does not allow the reply.
func step(s modelled, call modelCall, reply modelReply) []any {
	allow := func(want modelReply, next ...any) []any {
		if reply != want {
			return nil
		}
		return next
	}
	next := s
	switch {
	case call.verb == "write" && reply.code != "":
		// A write that was cut off may have happened, just before what cut it off. A
		// separate read in the history stands for the refusal.
		if next.word = call.word; s.state == "running" {
			return []any{s, next}
		}
		return []any{s}
	case reply.code == api.CodeInterrupted && call.verb == "read":
		return []any{s}
	case s.state == "gone":
		return allow(modelReply{code: api.CodeSandboxNotFound}, s)
	}
	switch call.verb {
	case "get":
	case "pause":
		next.state = "paused"
	case "resume":
		next.state = "running"
	case "rollback":
		next.state, next.word = "running", s.checkpoint
	case "checkpoint":
		next.checkpoint = s.word
		return allow(modelReply{}, next)
	case "delete":
		return allow(modelReply{}, modelled{state: "gone"})
	case "fork":
		return allow(modelReply{text: s.word}, s)
	default:
		if s.state == "paused" {
			return allow(modelReply{code: api.CodeSandboxPaused}, s)
		}
		if call.verb == "write" {
			next.word = call.word
		}
		return allow(modelReply{text: next.word}, next)
	}
	return allow(modelReply{text: next.state}, next)
}

func perform(ctx context.Context, n *testNode, id string, call modelCall) (text string, err error) {
	state := func(s *api.Sandbox, err error) (string, error) {
		if err != nil {
			return "", err
		}
		return string(s.State), nil
	}
	run := func(id, script string) (string, error) {
		result, err := n.Exec(ctx, id, api.ExecRequest{Shell: script})
		if err != nil {
			return "", err
		}
		return strings.TrimSpace(result.Stdout + result.Stderr), nil
	}
	switch call.verb {
	case "get":
		return state(n.GetSandbox(ctx, id))
	case "pause":
		return state(n.Pause(ctx, id, api.PauseRequest{}))
	case "resume":
		return state(n.Resume(ctx, id, api.ResumeRequest{}))
	case "rollback":
		return state(n.Rollback(ctx, id, api.RollbackRequest{Checkpoint: api.LatestCheckpoint}))
	case "checkpoint":
		return "", failure(n.CreateCheckpoint(ctx, id, api.CheckpointRequest{}))
	case "delete":
		return "", n.DeleteSandbox(ctx, id)
	case "read":
		return run(id, "cat /run/word")
	case "write":
		return run(id, fmt.Sprintf("echo %s >/run/%[1]s && mv /run/%[1]s /run/word && echo %[1]s", call.word))
	}
	children, err := n.Fork(ctx, id, api.ForkRequest{})
	if err != nil {
		return "", err
	}
	text, err = run(children[0].ID, "cat /run/word")
	return text, errors.Join(err, n.DeleteSandbox(ctx, children[0].ID))
}

// TestRandomConcurrentOperations checks that each sandbox's history is linearizable:
// that some order of the calls, true to their timing, explains every answer.
func TestRandomConcurrentOperations(t *testing.T) {
	testenv.Slow(t)
	const sandboxes, clients = 2, 4
	calls := rounds(12, 100)
	n, _ := startInProcess(t)
	var ids []string
	for range sandboxes {
		b := n.create(t, api.CreateRequest{})
		b.sh("echo first >/run/word")
		b.checkpoint(api.CheckpointRequest{})
		ids = append(ids, b.ID)
	}

	verbs := []string{"get", "pause", "resume", "resume", "rollback", "checkpoint", "fork", "read", "read", "write", "write"}
	histories := make([][]porcupine.Operation, sandboxes)
	var mu sync.Mutex
	var all sync.WaitGroup
	// A snapshot taken in mid-write holds a writer that goes on in each copy, which is
	// right but beyond the model. So a write has its sandbox's snapshots to itself.
	writing := make([]sync.RWMutex, sandboxes)
	start := time.Now()
	for client := range clients {
		all.Go(func() {
			random := rand.New(rand.NewPCG(1, uint64(client)))
			for i := range calls {
				call := modelCall{random.IntN(sandboxes), verbs[random.IntN(len(verbs))], fmt.Sprintf("w%d-%d", client, i)}
				if client < sandboxes && i == calls-2 {
					call.sandbox, call.verb = client, "delete"
				}
				unlock := func() {}
				switch lock := &writing[call.sandbox]; call.verb {
				case "write":
					lock.Lock()
					unlock = lock.Unlock
				case "pause", "checkpoint", "fork":
					lock.RLock()
					unlock = lock.RUnlock
				}
				called := time.Since(start)
				text, err := perform(t.Context(), n, ids[call.sandbox], call)
				returned, reply := time.Since(start), modelReply{api.CodeOf(err), text}
				unlock()
				if err != nil && reply.code == "" {
					t.Errorf("%+v: %v", call, err)
				}
				operation := porcupine.Operation{ClientId: client, Input: call, Output: reply, Call: int64(called), Return: int64(returned)}
				mu.Lock()
				histories[call.sandbox] = append(histories[call.sandbox], operation)
				if call.verb == "write" && err != nil {
					operation.Input = modelCall{verb: "read"}
					histories[call.sandbox] = append(histories[call.sandbox], operation)
				}
				mu.Unlock()
			}
		})
	}
	all.Wait()

	model := porcupine.NondeterministicModel{
		Init: func() []any { return []any{modelled{"running", "first", "first"}} },
		Step: func(s, call, reply any) []any { return step(s.(modelled), call.(modelCall), reply.(modelReply)) },
	}
	for _, history := range histories {
		if !porcupine.CheckOperations(model.ToModel(), history) {
			t.Error("no order of these calls explains their answers:")
			for _, o := range history {
				t.Logf("%v to %v: %+v gave %+v", time.Duration(o.Call), time.Duration(o.Return), o.Input, o.Output)
			}
		}
		// The check can fail: nothing ever wrote this word.
		wrong := append(history, porcupine.Operation{Input: modelCall{verb: "read"}, Output: modelReply{text: "invented"}, Return: int64(time.Since(start))})
		equal(t, "whether a wrong answer passes", porcupine.CheckOperations(model.ToModel(), wrong), false)
	}
}
