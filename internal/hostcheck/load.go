package hostcheck

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/bench"
	"github.com/kilnvm/kiln/internal/phase"
	"github.com/kilnvm/kiln/internal/size"
)

const (
	defaultCreates = 10_000
	// resentAfter is just short of when TCP sends a lost first packet again.
	resentAfter = 900 * time.Millisecond

	mib                        = 1 << 20
	leastMemory, defaultMemory = 256 * mib, 64 << 30
)

// with gives use a sandbox, and deletes it. One that is left behind goes by itself.
func (r *run) with(ctx context.Context, size api.Size, use func(*api.Sandbox) error) error {
	s, err := r.Client.CreateSandbox(ctx, api.CreateRequest{
		Template: r.Template, Size: size, NoPool: true, Labels: map[string]string{"kiln-check": ""}, Lifecycle: api.Lifecycle{TimeoutSeconds: 3600, RetentionSeconds: 3600},
		Placement: r.here(),
	})
	if err != nil {
		return err
	}
	return errors.Join(use(s), r.Client.DeleteSandbox(context.WithoutCancel(ctx), s.ID))
}

// here keeps a fleet from placing a sandbox on another host.
func (r *run) here() api.Placement {
	if r.node.State == "" {
		return api.Placement{}
	}
	return api.Placement{Node: r.node.ID}
}

// sh returns how long a script took, which must succeed.
func (r *run) sh(ctx context.Context, id, script string) (time.Duration, error) {
	began := time.Now()
	result, err := r.Client.Exec(ctx, id, api.ExecRequest{Command: []string{"/bin/sh", "-ec", script}})
	if err == nil && result.Code != 0 {
		err = fmt.Errorf("%q ended with status %d: %.300q", script, result.Code, result.Stderr)
	}
	return time.Since(began), err
}

// burst creates and deletes on all CPUs at once, which is when the kernel's locks show.
func (r *run) burst(ctx context.Context) (result api.Check, _ error) {
	var (
		mu    sync.Mutex
		times []time.Duration
		late  int
	)
	group, going := errgroup.WithContext(ctx)
	group.SetLimit(int(max(r.node.Capacity.CPU.Total, 2)))
	began := time.Now()
	for i := 0; i < cmp.Or(r.Creates, defaultCreates) && going.Err() == nil; i++ {
		group.Go(func() error {
			start := time.Now()
			return r.with(ctx, api.Size{}, func(s *api.Sandbox) error {
				_, err := r.sh(ctx, s.ID, "true")
				mu.Lock()
				defer mu.Unlock()
				if slices.ContainsFunc(phase.Parse(s.Phases), func(p phase.Phase) bool { return p.Name == "connect" && p.Duration > resentAfter }) {
					late++
				}
				times = append(times, time.Since(start))
				return err
			})
		})
	}
	if err := group.Wait(); err != nil {
		return result, fmt.Errorf("after %d creates: %w", len(times), err)
	}
	result.Summary = fmt.Sprintf("%d creates and deletes, %.1f a second; p50 %v, p99 %v; %d waited a second to connect", len(times), float64(len(times))/time.Since(began).Seconds(),
		brief(bench.Percentile(times, 50)), brief(bench.Percentile(times, 99)), late)
	if late > 0 && r.onMetal() {
		result.Verdict = api.VerdictWarn
	}
	return result, nil
}

func brief(d time.Duration) time.Duration { return d.Round(100 * time.Microsecond) }

// largeGuest has a guest touch nearly all of its memory, which its cgroup must allow for.
func (r *run) largeGuest(ctx context.Context) (result api.Check, _ error) {
	room := r.node.Capacity.Memory
	memory := cmp.Or(r.MemoryBytes, max(min(defaultMemory, room.Admissible, (room.Total-room.Used)/2)/leastMemory, 1)*leastMemory)
	// The guest's kernel and agent keep some for themselves.
	held := min(1<<30, memory/4)
	rest := memory - max(memory/8, leastMemory/2) - held
	err := r.with(ctx, api.Size{MemoryBytes: memory}, func(s *api.Sandbox) error {
		touch, err := r.sh(ctx, s.ID, fmt.Sprintf("dd if=/dev/zero of=/dev/shm/held bs=1M count=%d", held/mib))
		if err != nil {
			return err
		}
		began := time.Now()
		if _, err := r.Client.Pause(ctx, s.ID, api.PauseRequest{}); err != nil {
			return err
		}
		pause := time.Since(began)
		if _, err := r.Client.Resume(ctx, s.ID, api.ResumeRequest{}); err != nil {
			return err
		}
		all, err := r.sh(ctx, s.ID, fmt.Sprintf("dd if=/dev/zero of=/dev/null bs=%dM count=1 iflag=fullblock; test -s /dev/shm/held", rest/mib))
		result.Summary = fmt.Sprintf("a guest of %s touched %s in %v, paused in %v, and touched %s more in %v",
			size.Format(memory), size.Format(held), brief(touch), brief(pause), size.Format(rest), brief(all))
		return err
	})
	return result, err
}
