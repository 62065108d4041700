// Package template bakes templates: it turns an image into disks, boots them on
// a Machine, waits until the workload is ready, and has the machine captured. It
// also makes the image of the default template.
package template

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/imagebuild/internal/transcript"
	"github.com/kilnvm/kiln/internal/retry"
)

// DefaultReadyTimeout is how long a workload may take to get ready.
const DefaultReadyTimeout = 5 * time.Minute

// ErrNotReady marks a bake that failed because of the recipe's commands.
var ErrNotReady = errors.New("the template did not get ready")

// A Recipe says what to do between boot and capture. Each command is a script
// for /bin/sh or, as in a Dockerfile, a JSON array of a program and its arguments.
type Recipe struct {
	// Start is left running. It may also exit with status 0, as a daemon's parent does.
	Start string
	// Ready is repeated until it succeeds.
	Ready string
	// ReadyTimeout is DefaultReadyTimeout if zero.
	ReadyTimeout time.Duration
}

// A Machine is a VM that has not been booted yet.
type Machine interface {
	// Boot returns once the guest can run commands.
	Boot(ctx context.Context) error
	// Run starts a command, copies its output, and returns its exit status. When
	// ctx ends, Run returns and the command goes on. An empty id for its process means any.
	Run(ctx context.Context, id string, argv []string, output io.Writer) (status int, err error)
	// Capture takes the template's snapshot.
	Capture(ctx context.Context) error
}

// Bake boots m, follows the recipe, and captures m. It reports its steps, and the
// start command's output, as lines to log, one call at a time.
func Bake(ctx context.Context, m Machine, recipe Recipe, log func(line string)) error {
	if err := recipe.Check(); err != nil {
		return err
	}
	var logging sync.Mutex
	b := &bake{m: m, recipe: recipe, log: func(line string) {
		logging.Lock()
		defer logging.Unlock()
		log(line)
	}}
	b.log("Booting")
	if err := m.Boot(ctx); err != nil {
		return fmt.Errorf("boot: %w", err)
	}
	if err := b.getReady(ctx); err != nil {
		return err
	}
	// Sandboxes inherit the page cache, so their first command finds the shell in
	// memory. An image may have none.
	warming, cancel := context.WithTimeout(ctx, time.Minute)
	defer cancel()
	_, _ = m.Run(warming, "", Argv(":"), io.Discard)

	b.log("Capturing the snapshot")
	if err := m.Capture(ctx); err != nil {
		return fmt.Errorf("capture: %w", err)
	}
	return nil
}

type bake struct {
	m      Machine
	recipe Recipe
	log    func(string)
}

const (
	// startGrace is how long a start command with no ready command is watched.
	startGrace = 2 * time.Second
	readyPause = 200 * time.Millisecond
	// loggedLines is how much of the start command's output is logged.
	loggedLines = 1000
)

func (b *bake) getReady(ctx context.Context) error {
	var watching sync.WaitGroup
	defer watching.Wait()
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)

	lines := 0
	output := &transcript.Transcript{Log: func(line string) {
		if lines++; lines <= loggedLines {
			b.log("  " + line)
		}
	}}
	if b.recipe.Start != "" {
		b.log("Starting: " + b.recipe.Start)
		watching.Go(func() {
			status, err := b.m.Run(ctx, api.StartProcessID, Argv(b.recipe.Start), output)
			output.Flush()
			if err != nil {
				stop(fmt.Errorf("%w: the start command: %w", ErrNotReady, err))
			} else if status != 0 {
				stop(fmt.Errorf("%w: the start command exited with status %d%s", ErrNotReady, status, output))
			}
		})
	}
	switch {
	case b.recipe.Ready != "":
		b.log("Waiting for: " + b.recipe.Ready)
		err := b.poll(ctx)
		if err == nil || ctx.Err() != nil {
			return err
		}
		stop(nil)
		if watching.Wait(); output.String() != "" {
			return fmt.Errorf("%w\nThe start command had not failed%s", err, output)
		}
		return err
	case b.recipe.Start != "":
		_ = retry.Sleep(ctx, startGrace)
	}
	return context.Cause(ctx)
}

func (b *bake) poll(ctx context.Context) error {
	limit := cmp.Or(b.recipe.ReadyTimeout, DefaultReadyTimeout)
	limited, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	last := "it never ended"
	for limited.Err() == nil {
		output := &transcript.Transcript{}
		status, err := b.m.Run(limited, "", Argv(b.recipe.Ready), output)
		switch {
		case err == nil && status == 0:
			return context.Cause(ctx)
		case err == nil:
			last = fmt.Sprintf("its last status was %d%s", status, output)
		case limited.Err() == nil:
			return fmt.Errorf("%w: the ready command: %w", ErrNotReady, err)
		}
		_ = retry.Sleep(limited, readyPause)
	}
	return cmp.Or(context.Cause(ctx), fmt.Errorf("%w: the ready command did not succeed within %v; %s", ErrNotReady, limit, last))
}
