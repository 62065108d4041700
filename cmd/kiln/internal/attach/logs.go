package attach

import (
	"context"
	"strings"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
)

// Logs writes out what a process's output log holds, and with follow what it gains.
func Logs(ctx context.Context, c *api.Client, sandbox, process string, follow bool, s Streams) error {
	for event, err := range c.Output(ctx, sandbox, process, 0, follow) {
		if err == nil {
			err = show(event, s)
		}
		if err != nil {
			return err
		}
	}
	return nil
}

// Console hands over a sandbox's console, and with follow each addition to it until
// the sandbox no longer runs. The API has only the console's tail, so it polls.
func Console(ctx context.Context, c *api.Client, sandbox string, follow bool, write func(string) error) error {
	for seen := ""; ; {
		if follow {
			s, err := c.GetSandbox(ctx, sandbox)
			if err != nil {
				return err
			}
			follow = s.State == api.StateRunning
		}
		tail, err := c.Console(ctx, sandbox)
		if err != nil {
			return err
		}
		if err := write(added(seen, tail)); err != nil || !follow {
			return err
		}
		seen = tail
		if err := retry.Sleep(ctx, 500*time.Millisecond); err != nil {
			return err
		}
	}
}

// added returns what is new in the later of two tails of one text.
func added(earlier, later string) string {
	for !strings.HasPrefix(later, earlier) {
		earlier = earlier[1:]
	}
	return later[len(earlier):]
}
