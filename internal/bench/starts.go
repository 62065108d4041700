package bench

import (
	"cmp"
	"context"
	"fmt"
	"math/rand/v2"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/retry"
)

const (
	manyForks    = 20
	largestBurst = 50
)

// rounds is the count for what is large.
func (s *session) rounds() int { return max(s.Samples/10, 1) }

// takeTurns runs each step once a round on a settled node, in an order that changes, so
// that neither a drift of the machine nor what one leaves behind favours any.
func (s *session) takeTurns(ctx context.Context, rounds int, steps ...func() error) error {
	order, last := rand.New(rand.NewPCG(1, 1)), time.Duration(0)
	for range rounds {
		for _, turn := range order.Perm(len(steps)) {
			// The kernel takes a VM and its namespace apart after their delete has returned.
			if err := cmp.Or(retry.Sleep(ctx, min(last/2, 5*time.Second)), s.settle(ctx)); err != nil {
				return err
			}
			start := time.Now()
			if err := steps[turn](); err != nil {
				return err
			}
			last = time.Since(start)
		}
	}
	return nil
}

func (s *session) creates(ctx context.Context) error {
	misses := 0
	steps := []func() error{
		func() error { return s.timeCreate(ctx, false, new(0)) },
		func() error {
			if misses >= 3 && s.count("create-pool") == 0 {
				return nil
			}
			return s.timeCreate(ctx, true, &misses)
		},
	}
	for _, b := range s.Baselines {
		steps = append(steps, func() error {
			run, end, err := b.Prepare(ctx)
			if err != nil {
				return err
			}
			defer end()
			return s.time("first-command-"+b.Name, func() error { return run(ctx) })
		})
	}
	err := s.takeTurns(ctx, s.Samples, steps...)
	if s.count("create-pool") == 0 {
		s.skip("create-pool: no create came from a pool; make one with `kiln pool set %s`", s.Template)
	}
	return err
}

// timeCreate drops a sample that was meant for the pool and missed it.
func (s *session) timeCreate(ctx context.Context, pool bool, misses *int) error {
	start := time.Now()
	sandbox, err := s.create(ctx, pool)
	if err != nil {
		return err
	}
	created := time.Since(start)
	if err := s.exec(ctx, sandbox.ID); err != nil {
		return err
	}
	finished, suffix := time.Since(start), ""
	if pool {
		suffix = "-pool"
	}
	if pool != (sandbox.StartedFrom == api.StartedFromPool) {
		*misses++
	} else {
		s.addPhased("create"+suffix, created, sandbox)
		s.add("first-command"+suffix, finished)
	}
	return s.client.DeleteSandbox(ctx, sandbox.ID)
}

func (s *session) addPhased(name string, took time.Duration, answer *api.Sandbox) {
	s.add(name, took)
	for _, p := range phase.Parse(answer.Phases) {
		s.add(name+"/"+p.Name, p.Duration)
	}
}

func (s *session) bursts(ctx context.Context) error {
	for _, size := range []int{1, 10, largestBurst} {
		name := fmt.Sprint("burst-", size)
		steps := []func() error{func() error {
			runs := make([]func(context.Context) error, size)
			for i := range runs {
				runs[i] = func(ctx context.Context) error {
					_, err := s.ready(ctx)
					return err
				}
			}
			s.burst(ctx, name, runs)
			return s.clear(ctx)
		}}
		for _, b := range s.Baselines {
			if b.Bursts {
				steps = append(steps, func() error { return s.baselineBurst(ctx, name+"-"+b.Name, b, size) })
			}
		}
		if err := s.takeTurns(ctx, s.rounds(), steps...); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) baselineBurst(ctx context.Context, name string, b Baseline, size int) error {
	var runs []func(context.Context) error
	for range size {
		run, end, err := b.Prepare(ctx)
		if err != nil {
			return err
		}
		defer end()
		runs = append(runs, run)
	}
	s.burst(ctx, name, runs)
	return ctx.Err()
}

// burst starts all runs at one instant. Each is a sample, and all together one of the rate.
func (s *session) burst(ctx context.Context, name string, runs []func(context.Context) error) {
	before, start := s.count(name), time.Now()
	var running sync.WaitGroup
	for _, run := range runs {
		running.Go(func() {
			if err := run(ctx); err != nil {
				s.fail(name, err)
			} else {
				s.add(name, time.Since(start))
			}
		})
	}
	running.Wait()
	s.addRate(name, "sandboxes/s", float64(s.count(name)-before)/time.Since(start).Seconds())
}

func (s *session) forks(ctx context.Context) error {
	parent, err := s.ready(ctx)
	if err != nil {
		return err
	}
	fork := func(count int) func() error {
		return func() error {
			err := s.time(fmt.Sprint("fork-", count), func() error {
				_, err := s.client.Fork(ctx, parent.ID, api.ForkRequest{Count: count})
				return err
			})
			return cmp.Or(err, s.clear(ctx, parent.ID), s.exec(ctx, parent.ID))
		}
	}
	if err := s.takeTurns(ctx, s.Samples, fork(1)); err != nil {
		return err
	}
	return s.takeTurns(ctx, s.rounds(), fork(manyForks))
}
