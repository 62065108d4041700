// Package bench measures a node from a client's side, through its API.
package bench

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
)

// Command is the first command of every sample. It must print Output.
var Command = []string{"/bin/sh", "-c", "echo ready"}

// Output is what Command prints.
const Output = "ready\n"

// DefaultSamples is enough for a p90 to mean something.
const DefaultSamples = 30

// Options says what to measure.
type Options struct {
	// Template needs /bin/sh. Empty means the default one.
	Template string
	// Samples is the count for single operations. Bursts, forks of many, transfers, late resumes
	// and the guest's own work get a tenth as many rounds. Zero means DefaultSamples.
	Samples int
	// Only names the groups to run. Empty means all of Groups.
	Only []string
	// Placement keeps a fleet to some nodes.
	Placement api.Placement
	// Baselines take turns with the node's creates.
	Baselines []Baseline
	Progress  func(string)
}

// A Baseline is another way to start the same guest and finish Command in it.
type Baseline struct {
	Name string
	// Bursts has it take part in those too.
	Bursts bool
	// Prepare does what is not to be timed. It is followed by run, and then by end.
	Prepare func(context.Context) (run func(context.Context) error, end func(), err error)
}

type group struct {
	name string
	// sandboxes is how many it has at once.
	sandboxes int
	measure   func(*session, context.Context) error
}

var groups = []group{
	{"create", 1, (*session).creates},
	{"exec", 1, (*session).commands},
	{"pause", 1, (*session).pauses},
	{"fork", 1 + manyForks, (*session).forks},
	{"burst", largestBurst, (*session).bursts},
	{"transfer", 1, (*session).transfers},
	{"guest", 1, (*session).guestSpeed},
	{"memory", idleSandboxes, (*session).idleMemory},
	{"density", agents, (*session).density},
}

// Groups lists the groups of measures, in the order in which they run.
func Groups() (names []string) {
	for _, g := range groups {
		names = append(names, g.name)
	}
	return names
}

// A session is one run.
type session struct {
	Options
	client   *api.Client
	labels   map[string]string
	operator bool
	size     api.Size

	mu     sync.Mutex
	report Report
	series []*series
}

// Run measures the node, and deletes all that it has made there. An operation that
// fails ends the run, unless it is one of a burst.
func Run(ctx context.Context, client *api.Client, options Options) (_ *Report, err error) {
	for _, name := range options.Only {
		if !slices.Contains(Groups(), name) {
			return nil, fmt.Errorf("there is no group of measures %q; choose from %s", name, strings.Join(Groups(), ", "))
		}
	}
	options.Template, options.Samples = cmp.Or(options.Template, api.DefaultTemplate), cmp.Or(options.Samples, DefaultSamples)
	s := &session{Options: options, client: client, labels: map[string]string{"kiln-bench": strings.ToLower(rand.Text()[:8])}}
	defer func() { err = cmp.Or(err, s.clear(context.WithoutCancel(ctx))) }()
	if err := s.describe(ctx); err != nil {
		return nil, err
	}
	for _, g := range groups {
		if len(s.Only) > 0 && !slices.Contains(s.Only, g.name) {
			continue
		}
		if s.Progress != nil {
			s.Progress("Measuring " + g.name)
		}
		if room, err := s.room(ctx); err != nil {
			return nil, err
		} else if room < g.sandboxes {
			s.skip("%s: it needs room for %d sandboxes, and the node admits %d; raise its overcommit, or use a smaller template", g.name, g.sandboxes, room)
			continue
		}
		if err := cmp.Or(g.measure(s, ctx), s.clear(ctx)); err != nil {
			return nil, fmt.Errorf("measure %s: %w", g.name, err)
		}
	}
	return s.summarise(), nil
}

// describe also makes a first sandbox, so that no sample pays for a bake or a cold cache.
func (s *session) describe(ctx context.Context) error {
	node, err := s.client.Node(ctx)
	if err != nil {
		return err
	}
	first, err := s.ready(ctx)
	if err != nil {
		return err
	}
	s.operator, s.size = node.Scope == api.ScopeOperator, first.Size
	s.report = Report{
		Taken: time.Now().UTC(), Version: node.Version, Platform: node.Platform, Acceleration: node.Acceleration,
		HostCPUs: node.Capacity.CPU.Total, HostMemoryBytes: node.Capacity.Memory.Total, Template: s.Template, Size: s.size,
	}
	return s.clear(ctx)
}

// room is how many more sandboxes the node admits. A tenant cannot know, and must try.
func (s *session) room(ctx context.Context) (int, error) {
	node, err := s.client.Node(ctx)
	if err != nil || !s.operator {
		return largestBurst, err
	}
	c := node.Capacity
	return int(min(c.CPU.Admissible/int64(s.size.CPUs), c.Memory.Admissible/s.size.MemoryBytes, c.Disk.Admissible/s.size.DiskBytes)), nil
}

func (s *session) skip(format string, args ...any) {
	s.report.Skipped = append(s.report.Skipped, fmt.Sprintf(format, args...))
}

// request is for a sandbox that goes by itself should the run be killed, and that does not sleep.
func (s *session) request(pool bool) api.CreateRequest {
	return api.CreateRequest{
		Template: s.Template, NoPool: !pool, Labels: s.labels, Placement: s.Placement, Lifecycle: api.Lifecycle{TimeoutSeconds: 3600, SleepAfterSeconds: api.NeverSleep},
	}
}

func (s *session) create(ctx context.Context, pool bool) (*api.Sandbox, error) {
	return s.client.CreateSandbox(ctx, s.request(pool))
}

func (s *session) exec(ctx context.Context, id string) error {
	result, err := s.client.Exec(ctx, id, api.ExecRequest{Command: Command})
	if err == nil && result.Stdout != Output {
		err = fmt.Errorf("%q printed %.100q and %.100q, with status %d", Command, result.Stdout, result.Stderr, result.Code)
	}
	return err
}

// ready restores a sandbox and runs its first command.
func (s *session) ready(ctx context.Context) (*api.Sandbox, error) {
	sandbox, err := s.create(ctx, false)
	if err != nil {
		return nil, err
	}
	return sandbox, s.exec(ctx, sandbox.ID)
}

// clear deletes the run's sandboxes, except those named.
func (s *session) clear(ctx context.Context, except ...string) error {
	var deleting errgroup.Group
	deleting.SetLimit(8)
	for sandbox, err := range s.client.Sandboxes(ctx, api.ListOptions{Labels: s.labels}) {
		if err != nil {
			return errors.Join(err, deleting.Wait())
		}
		if !slices.Contains(except, sandbox.ID) {
			deleting.Go(func() error { return s.client.DeleteSandbox(ctx, sandbox.ID) })
		}
	}
	return deleting.Wait()
}

const (
	settlePause, settleLimit = 100 * time.Millisecond, time.Minute
	// blindPause is all that a tenant can do, since it sees neither slots nor pools.
	blindPause = time.Second
)

// settle waits until the node has made up what the last sample took, so that no
// sample runs beside that work or goes without its result.
func (s *session) settle(ctx context.Context) error {
	if !s.operator {
		return retry.Sleep(ctx, blindPause)
	}
	for deadline := time.Now().Add(settleLimit); time.Now().Before(deadline); {
		if err := retry.Sleep(ctx, settlePause); err != nil {
			return err
		}
		node, err := s.client.Node(ctx)
		if err != nil {
			return err
		}
		if node.Spares.Ready < node.Spares.Target {
			continue
		}
		pools, err := s.client.ListPools(ctx)
		if err != nil || !slices.ContainsFunc(pools, func(p api.Pool) bool { return p.Ready < p.Target && p.Problem == "" }) {
			return err
		}
	}
	return nil // a node with other work is measured as it is
}
