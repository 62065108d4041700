package bench

import (
	"context"
	"errors"
	"fmt"
	"strings"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
)

// At each turn an agent changes a quarter of what it holds, works for agentWork, and waits for agentWait.
const (
	agents               = 8
	agentWork, agentWait = 2 * time.Second, 18 * time.Second
)

// Density is how many agents fit in the host's memory, if they wait for nine tenths of the time.
type Density struct {
	Agents      int     `json:"agents"`
	PerGiB      float64 `json:"per_gib"`
	PerGiBAwake float64 `json:"per_gib_awake"` // with no sleep
}

// An Agent is a program in a guest that holds some memory, and answers each line that it is sent.
type Agent struct {
	client           *api.Client
	sandbox, process string
	offset           int64
}

// StartAgent returns once the agent holds so many bytes.
func StartAgent(ctx context.Context, client *api.Client, sandbox string, bytes int64) (*Agent, error) {
	script := fmt.Sprintf(`head -c %d /dev/urandom >/dev/shm/agent || exit
		while read -r change; do [ -z "$change" ] || head -c "$change" /dev/urandom 1<>/dev/shm/agent; echo; done`, bytes)
	process, err := client.StartProcess(ctx, sandbox, api.ExecRequest{Shell: script, Stdin: true})
	if err != nil {
		return nil, err
	}
	a := &Agent{client: client, sandbox: sandbox, process: process.ID}
	return a, a.Ask(ctx)
}

// Ask sends a line, and waits for the answer.
func (a *Agent) Ask(ctx context.Context) error { return a.send(ctx, "\n") }

// change has the agent write over some of its memory.
func (a *Agent) change(ctx context.Context, bytes int64) error {
	return a.send(ctx, fmt.Sprintln(bytes))
}

func (a *Agent) send(ctx context.Context, line string) error {
	if err := a.client.Input(ctx, a.sandbox, a.process, strings.NewReader(line), false); err != nil {
		return err
	}
	for event, err := range a.client.Output(ctx, a.sandbox, a.process, a.offset, true) {
		if err != nil || event.Type == api.EventStdout {
			a.offset++
			return err
		} else if event.Type == api.EventStderr {
			return fmt.Errorf("the agent printed %.200q", event.Data)
		}
	}
	return errors.New("the agent has ended")
}

// Work keeps the agent from being quiet for some time.
func (a *Agent) Work(ctx context.Context, length time.Duration) error {
	for end := time.Now().Add(length); time.Now().Before(end); {
		if err := errors.Join(a.Ask(ctx), retry.Sleep(ctx, length/8)); err != nil {
			return err
		}
	}
	return nil
}

func (s *session) density(ctx context.Context) (err error) {
	if !s.operator {
		s.skip("density: only an operator's key shows the host's memory")
		return nil
	}
	d := Density{Agents: agents}
	if d.PerGiBAwake, err = s.agentsPerGiB(ctx, api.NeverSleep, "turn-awake"); err == nil {
		d.PerGiB, err = s.agentsPerGiB(ctx, 1, "turn-asleep")
	}
	if why, ok := errors.AsType[unmeasurable](err); ok {
		s.skip("density: %s", why)
		return nil
	}
	s.report.Density = &d
	return err
}

// An unmeasurable is why a run that has worked gives no figure.
type unmeasurable string

func (e unmeasurable) Error() string { return string(e) }

// agentsPerGiB goes by the mean of the host's memory in use, over whole turns. The agents' turns are evenly
// spread, and the first answer of each is a sample of the named measure.
func (s *session) agentsPerGiB(ctx context.Context, sleepAfter int64, measure string) (float64, error) {
	const turn = agentWork + agentWait
	before, err := s.meanMemory(ctx, time.Second)
	all := make([]*Agent, agents)
	for i := 0; i < agents && err == nil; i++ {
		all[i], err = s.newAgent(ctx, sleepAfter)
	}
	if err != nil {
		return 0, err
	}
	turns := s.rounds()
	group, running := errgroup.WithContext(ctx)
	for i, agent := range all {
		group.Go(func() error {
			err := retry.Sleep(running, turn*time.Duration(i)/agents)
			for left, wait := turns+1, time.Duration(0); left > 0 && err == nil; left, wait = left-1, agentWait {
				err = errors.Join(retry.Sleep(running, wait), s.time(measure, func() error { return agent.Ask(running) }),
					agent.change(running, s.agentBytes()/4), agent.Work(running, agentWork))
			}
			return err
		})
	}
	var during float64
	group.Go(func() (err error) {
		// In the first turn they still have the memory that they began with.
		if err = retry.Sleep(running, turn); err == nil {
			during, err = s.meanMemory(running, time.Duration(turns)*turn)
		}
		return err
	})
	if err := group.Wait(); err != nil {
		return 0, err
	}
	one, err := s.client.GetSandbox(ctx, all[0].sandbox)
	switch err := errors.Join(err, s.clear(ctx), retry.Sleep(ctx, agentWork), s.settle(ctx)); {
	case err != nil:
		return 0, err
	case one.SleepProblem != "":
		return 0, unmeasurable("of an agent the node says: " + one.SleepProblem)
	case during <= before:
		return 0, unmeasurable("the host's use of memory fell meanwhile; measure a node that has no other work")
	}
	return agents * (1 << 30) / (during - before), nil
}

func (s *session) agentBytes() int64 { return min(32<<20, s.size.MemoryBytes/16) }

func (s *session) newAgent(ctx context.Context, sleepAfter int64) (*Agent, error) {
	request := s.request(false)
	request.SleepAfterSeconds = sleepAfter
	sandbox, err := s.client.CreateSandbox(ctx, request)
	if err != nil {
		return nil, err
	}
	return StartAgent(ctx, s.client, sandbox.ID, s.agentBytes())
}

func (s *session) meanMemory(ctx context.Context, over time.Duration) (float64, error) {
	var sum, samples float64
	for end := time.Now().Add(over); time.Now().Before(end); samples++ {
		node, err := s.client.Node(ctx)
		if err = errors.Join(err, retry.Sleep(ctx, 250*time.Millisecond)); err != nil {
			return 0, err
		}
		sum += float64(node.Capacity.Memory.Used)
	}
	return sum / samples, nil
}
