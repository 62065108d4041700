package api

import (
	"context"
	"io"
	"iter"
	"maps"
	"net/http"
	"net/url"
	"slices"
	"strconv"
	"strings"
)

func sandboxPath(id string, below ...string) []string {
	return append([]string{"sandboxes", id}, below...)
}

// CreateSandbox returns once a command can run in the new sandbox.
func (c *Client) CreateSandbox(ctx context.Context, r CreateRequest) (*Sandbox, error) {
	return c.timed(ctx, request{method: http.MethodPost, path: []string{"sandboxes"}, query: waitQuery(r.WaitForRoomSeconds), value: r, key: r.IdempotencyKey})
}

// waitQuery is the query of a request that may wait for room.
func waitQuery(seconds int64) url.Values {
	if seconds == 0 {
		return nil
	}
	return url.Values{"wait_for_room_seconds": {strconv.FormatInt(seconds, 10)}}
}

// timed makes a call whose answer has phases.
func (c *Client) timed(ctx context.Context, r request) (*Sandbox, error) {
	var phases string
	r.answered = func(header http.Header) { phases = header.Get("Server-Timing") }
	sandbox, err := call[Sandbox](ctx, c, r)
	if err == nil {
		sandbox.Phases = phases
	}
	return sandbox, err
}

// ListSandboxes returns one page of sandboxes.
func (c *Client) ListSandboxes(ctx context.Context, o ListOptions) (*SandboxList, error) {
	query := queryOf(map[string]string{"id_prefix": o.IDPrefix, "state": string(o.State), "template": o.Template, "page": o.Page}, nil)
	for _, key := range slices.Sorted(maps.Keys(o.Labels)) {
		query.Add("label", key+"="+o.Labels[key])
	}
	if o.Limit != 0 {
		query.Set("limit", strconv.Itoa(o.Limit))
	}
	return call[SandboxList](ctx, c, request{method: http.MethodGet, path: []string{"sandboxes"}, query: query})
}

// Sandboxes yields every sandbox that o selects, fetching pages of o.Limit. If nodes
// of a fleet did not answer, it yields all the rest and then CodeNodeUnreachable.
func (c *Client) Sandboxes(ctx context.Context, o ListOptions) iter.Seq2[Sandbox, error] {
	return sequence(func(emit func(Sandbox) error) error {
		var unanswered []string
		for next := o; ; {
			page, err := c.ListSandboxes(ctx, next)
			if err != nil {
				return err
			}
			for _, sandbox := range page.Sandboxes {
				if err := emit(sandbox); err != nil {
					return err
				}
			}
			unanswered = slices.Compact(slices.Sorted(slices.Values(append(unanswered, page.Unanswered...))))
			if next.Page = page.NextPage; next.Page != "" {
				continue
			}
			if unanswered != nil {
				return Errorf(CodeNodeUnreachable, "the listing may lack sandboxes of the nodes that did not answer: %s; `kiln cluster ls` shows their state", strings.Join(unanswered, ", "))
			}
			return nil
		}
	})
}

// GetSandbox describes a sandbox.
func (c *Client) GetSandbox(ctx context.Context, id string) (*Sandbox, error) {
	return call[Sandbox](ctx, c, request{method: http.MethodGet, path: sandboxPath(id)})
}

// UpdateSandbox changes a sandbox's labels or life cycle.
func (c *Client) UpdateSandbox(ctx context.Context, id string, r UpdateRequest) (*Sandbox, error) {
	return call[Sandbox](ctx, c, request{method: http.MethodPatch, path: sandboxPath(id), value: r})
}

// DeleteSandbox deletes a sandbox, in any state, with its checkpoints.
func (c *Client) DeleteSandbox(ctx context.Context, id string) error {
	return c.do(ctx, request{method: http.MethodDelete, path: sandboxPath(id)})
}

// Console returns the end of a sandbox's serial console. The guest wrote it.
func (c *Client) Console(ctx context.Context, id string) (string, error) {
	text, err := c.read(ctx, request{method: http.MethodGet, path: sandboxPath(id, "console")})
	return string(text), err
}

// Pause saves a sandbox and stops its VM.
func (c *Client) Pause(ctx context.Context, id string, r PauseRequest) (*Sandbox, error) {
	return c.timed(ctx, request{method: http.MethodPost, path: sandboxPath(id, "pause"), value: r})
}

// Resume starts a paused sandbox again.
func (c *Client) Resume(ctx context.Context, id string, r ResumeRequest) (*Sandbox, error) {
	return c.timed(ctx, request{method: http.MethodPost, path: sandboxPath(id, "resume"), query: waitQuery(r.WaitForRoomSeconds), value: r})
}

// DropCache takes a paused sandbox's files out of the host's memory, for measuring a
// cold resume. It needs an operator's key.
func (c *Client) DropCache(ctx context.Context, id string) error {
	return c.do(ctx, request{method: http.MethodDelete, path: sandboxPath(id, "cache")})
}

// Rollback replaces a sandbox by one of its checkpoints.
func (c *Client) Rollback(ctx context.Context, id string, r RollbackRequest) (*Sandbox, error) {
	return call[Sandbox](ctx, c, request{method: http.MethodPost, path: sandboxPath(id, "rollback"), query: waitQuery(r.WaitForRoomSeconds), value: r})
}

// Fork copies a sandbox and returns the copies.
func (c *Client) Fork(ctx context.Context, id string, r ForkRequest) ([]Sandbox, error) {
	result, err := callValue[ForkResult](ctx, c, request{method: http.MethodPost, path: sandboxPath(id, "fork"), query: waitQuery(r.WaitForRoomSeconds), value: r, key: r.IdempotencyKey})
	return result.Sandboxes, err
}

// CreateCheckpoint takes a snapshot of a sandbox, which goes on.
func (c *Client) CreateCheckpoint(ctx context.Context, id string, r CheckpointRequest) (*Checkpoint, error) {
	return call[Checkpoint](ctx, c, request{method: http.MethodPost, path: sandboxPath(id, "checkpoints"), value: r})
}

// ListCheckpoints returns a sandbox's checkpoints, oldest first.
func (c *Client) ListCheckpoints(ctx context.Context, id string) ([]Checkpoint, error) {
	list, err := callValue[CheckpointList](ctx, c, request{method: http.MethodGet, path: sandboxPath(id, "checkpoints")})
	return list.Checkpoints, err
}

// DeleteCheckpoint deletes the checkpoint that has the given id or name.
func (c *Client) DeleteCheckpoint(ctx context.Context, id, checkpoint string) error {
	return c.do(ctx, request{method: http.MethodDelete, path: sandboxPath(id, "checkpoints", checkpoint)})
}

// History returns what has happened to a sandbox, which may have been deleted.
func (c *Client) History(ctx context.Context, id string) (*History, error) {
	return call[History](ctx, c, request{method: http.MethodGet, path: sandboxPath(id, "events")})
}

// Events yields the events after cursor, or from now on if cursor is empty. With
// follow it goes on until ctx ends, and reattaches when its connection breaks.
func (c *Client) Events(ctx context.Context, cursor string, follow bool) iter.Seq2[Event, error] {
	return sequence(func(emit func(Event) error) error {
		at, reached := cursor, false
		if follow && at == "" {
			// A stream that broke before its first event would have no place to go on from.
			page, err := c.ListSandboxes(ctx, ListOptions{Limit: 1})
			if err != nil {
				return err
			}
			at, reached = page.Cursor, true
		}
		attach := func(advanced func()) error {
			query := url.Values{"follow": {strconv.FormatBool(follow)}}
			if at != "" {
				query.Set("cursor", at)
			}
			err := stream(ctx, c, request{method: http.MethodGet, path: []string{"events"}, query: query}, func(e Event) error {
				if e.Error != nil {
					return e.Error
				}
				at = e.Cursor
				advanced()
				return emit(e)
			})
			if err == nil && follow {
				return c.broken(ctx, io.ErrUnexpectedEOF)
			}
			return err
		}
		if !follow {
			return attach(func() {})
		}
		return c.persist(ctx, reached, attach)
	})
}
