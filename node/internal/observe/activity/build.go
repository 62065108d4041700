package activity

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/node/internal/state/ids"
)

// A build keeps the end of its log. An empty line is not free to keep.
const maxLog, lineCost = 256 << 10, 32

// A Build is the log of one build or pull. recent.mu guards its fields.
type Build struct {
	recent *Recent
	tenant string
	view   api.BuildLog

	lines   []string
	dropped int // lines before those
	size    int
	last    api.BuildEvent
	changed chan struct{} // closed and replaced at each change
}

// Begin notes that a template is being built. End must follow.
func (r *Recent) Begin(tenant, template string) *Build {
	b := &Build{recent: r, tenant: tenant, changed: make(chan struct{}), view: api.BuildLog{
		ID: ids.New(r.node), Node: r.node, Template: fmt.Sprintf("%.256s", template), State: api.BuildRunning, StartedAt: time.Now().UTC(),
	}}
	r.mu.Lock()
	defer r.mu.Unlock()
	r.builds = append(r.builds, b)
	return b
}

func (b *Build) change(edit func()) {
	b.recent.mu.Lock()
	defer b.recent.mu.Unlock()
	edit()
	close(b.changed)
	b.changed = make(chan struct{})
}

// Log adds a line.
func (b *Build) Log(line string) {
	b.change(func() {
		b.lines, b.size = append(b.lines, line), b.size+len(line)+lineCost
		for b.size > maxLog {
			b.size -= len(b.lines[0]) + lineCost
			b.lines[0], b.lines, b.dropped = "", b.lines[1:], b.dropped+1
		}
	})
}

// End adds the last event, which has a template or an error.
func (b *Build) End(last api.BuildEvent) {
	b.change(func() {
		b.last, b.view.EndedAt, b.view.State = last, time.Now().UTC(), api.BuildSucceeded
		if last.Error != nil {
			b.view.State = api.BuildFailed
		}
		b.recent.builds = latest(b.recent.builds, func(b *Build) bool { return b.view.State == api.BuildRunning })
	})
}

// Find returns one of a tenant's builds.
func (r *Recent) Find(t Tenant, id string) (*Build, error) {
	r.mu.Lock()
	defer r.mu.Unlock()
	for _, b := range r.builds {
		if b.view.ID == id && t.owns(b.tenant, b.view.StartedAt) {
			return b, nil
		}
	}
	return nil, api.Errorf(api.CodeNotFound, "there is no build log %.80q; a node keeps its latest %d until it restarts, and /v1/activity lists them", id, maxEnded)
}

// Send passes on the log until send returns false. With follow it waits for the build's end.
func (b *Build) Send(ctx context.Context, follow bool, send func(api.BuildEvent) bool) error {
	for sent := 0; ; {
		b.recent.mu.Lock()
		lines, missed := slices.Clone(b.lines[max(sent-b.dropped, 0):]), b.dropped-sent
		last, running, changed := b.last, b.view.State == api.BuildRunning, b.changed
		sent = b.dropped + len(b.lines)
		b.recent.mu.Unlock()
		if missed > 0 {
			lines = slices.Insert(lines, 0, fmt.Sprintf("(%d lines are no longer kept)", missed))
		}
		for _, line := range lines {
			if !send(api.BuildEvent{Log: line}) {
				return nil
			}
		}
		if !running {
			send(last)
		}
		if !running || !follow {
			return nil
		}
		select {
		case <-changed:
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
