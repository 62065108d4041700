package api

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"iter"
	"net/http"
	"time"
)

// errDone unwinds a stream whose reader wants no more.
var errDone = errors.New("done")

// sequence makes an iterator of what run emits, followed by run's error if it has
// one. run must return any error that emit gives it.
func sequence[T any](run func(emit func(T) error) error) iter.Seq2[T, error] {
	return func(yield func(T, error) bool) {
		err := run(func(value T) error {
			if !yield(value, nil) {
				return errDone
			}
			return nil
		})
		if err != nil && !errors.Is(err, errDone) {
			var zero T
			yield(zero, err)
		}
	}
}

// stream hands each line of a response to handle, until one of them fails or the
// response ends between two lines.
func stream[T any](ctx context.Context, c *Client, r request, handle func(T) error) error {
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	body, err := c.send(ctx, r)
	if err != nil {
		return err
	}
	defer body.Close()
	for lines := json.NewDecoder(body); ; {
		var line json.RawMessage
		err := lines.Decode(&line)
		if errors.Is(err, io.EOF) {
			return nil
		}
		if _, syntax := errors.AsType[*json.SyntaxError](err); syntax {
			return c.garbled(err)
		}
		if err != nil {
			return c.broken(ctx, err)
		}
		var value T
		if err := json.Unmarshal(line, &value); err != nil {
			return c.garbled(err)
		}
		if err := handle(value); err != nil {
			return err
		}
	}
}

// entries yields the lines of a log, up to one that reports a failure.
func entries[T any](ctx context.Context, c *Client, r request, failure func(T) *Error) iter.Seq2[T, error] {
	return sequence(func(emit func(T) error) error {
		return stream(ctx, c, r, func(entry T) error {
			if err := failure(entry); err != nil {
				return err
			}
			return emit(entry)
		})
	})
}

const (
	firstDelay = 20 * time.Millisecond
	lastDelay  = time.Second
	// steadyAfter is how long a silent stream must last to count as having worked.
	steadyAfter = 45 * time.Second
)

// persist repeats attach while it fails in a way that a restart of the node
// explains. It gives up when no attempt has worked for c.patience; an attempt says
// that it has by calling advanced. A node that was never reached is not waited for.
func (c *Client) persist(ctx context.Context, reached bool, attach func(advanced func()) error) error {
	var deadline time.Time
	delay := firstDelay
	for {
		began, worked := time.Now(), false
		err := attach(func() { worked = true })
		if !transient(err, reached) {
			return err
		}
		link, _ := errors.AsType[*linkError](err)
		steady := time.Since(began) > steadyAfter && (link == nil || link.connected)
		if worked || steady || deadline.IsZero() {
			deadline, delay = time.Now().Add(c.patience), firstDelay
		}
		if !time.Now().Before(deadline) {
			return fmt.Errorf("no stream for %s: %w", c.patience, err)
		}
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(delay):
		}
		reached, delay = true, min(2*delay, lastDelay)
	}
}

func transient(err error, reached bool) bool {
	if link, ok := errors.AsType[*linkError](err); ok {
		return reached || link.connected
	}
	problem, ok := errors.AsType[*Error](err)
	if !ok {
		return false
	}
	if problem.Code == "" { // a proxy, with no node behind it
		return reached && problem.Status >= http.StatusBadGateway && problem.Status <= http.StatusGatewayTimeout
	}
	return problem.Code == CodeInterrupted || reached && problem.Code == CodeNodeUnreachable
}
