package hostbench

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/test/testenv"
)

// No emulated guest is quick enough to have starts, teardowns and the reuse of slots race each other.
func TestChurnLeavesNothing(t *testing.T) {
	testenv.Slow(t)
	s := newHost(t).subject(t)
	s.settle(t, 0)
	count := func(pattern string) int { return len(must(filepath.Glob(pattern))(t)) }
	descriptors := fmt.Sprintf("/proc/%d/fd/*", s.pid)
	before := count(descriptors)
	defer s.dropSYNs(t)()

	var all errgroup.Group
	const workers, rounds = 8, 40
	for range workers {
		all.Go(func() error {
			for range rounds {
				if err := s.live(); err != nil {
					return err
				}
			}
			return nil
		})
	}
	check(t, all.Wait())

	s.CloseIdleConnections()
	for deadline := time.Now().Add(time.Minute); ; time.Sleep(100 * time.Millisecond) {
		s.settle(t, 0)
		spares, pooled := must(s.Node(background))(t).Spares.Ready, must(s.ListPools(background))(t)[0].Ready
		// The pool has grown, by up to eight descriptors for each guest.
		left := fmt.Sprint(count(s.dataDir+"/slots/*")-spares-pooled, count(s.dataDir+"/machines/*")-pooled, count(s.dataDir+"/snapshots/*")-1,
			max(count(descriptors)-before-8*pooled, 0))
		if left == "0 0 0 0" {
			break
		} else if time.Now().After(deadline) {
			t.Fatalf("the slots, disks, snapshots and descriptors that are left: %s", left)
		}
	}
}

// live takes a sandbox through all its states.
func (s *subject) live() error {
	sandbox, err := s.CreateSandbox(background, api.CreateRequest{})
	if err != nil {
		return err
	}
	var forks []api.Sandbox
	for _, step := range []func() error{
		func() error { return errorOf(s.Pause(background, sandbox.ID, api.PauseRequest{})) },
		func() error { return errorOf(s.Resume(background, sandbox.ID, api.ResumeRequest{})) },
		func() (err error) { forks, err = s.Fork(background, sandbox.ID, api.ForkRequest{}); return err },
		func() error { return errorOf(s.Exec(background, forks[0].ID, api.ExecRequest{Shell: "echo ready"})) },
		func() error { return errorOf(s.Pause(background, sandbox.ID, api.PauseRequest{})) },
		func() error { return s.DeleteSandbox(background, sandbox.ID) },
		func() error { return s.DeleteSandbox(background, forks[0].ID) },
	} {
		if err := step(); err != nil {
			return err
		}
	}
	return nil
}

func errorOf[T any](_ T, err error) error { return err }
