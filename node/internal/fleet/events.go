package fleet

import (
	"context"
	"maps"
	"slices"
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/kilnvm/kiln/api"
	"github.com/kilnvm/kiln/internal/retry"
)

// A position is a place in every node's log. As a cursor it reads SINCE.CURSOR.CURSOR…
type position struct {
	// nodes has the nodes' own cursors, each of which starts with its node's id.
	nodes map[string]string
	// since stands in for any other node: one that did not answer then, or joined later.
	since time.Time
}

// clockSlack is how far behind this node's clock that of such a node may be.
const clockSlack = time.Minute

func (p position) String() string {
	return strings.Join(append([]string{strconv.FormatInt(p.since.Unix(), 10)}, slices.Sorted(maps.Values(p.nodes))...), ".")
}

func parsePosition(cursor string) (position, error) {
	parts := strings.Split(cursor, ".")
	seconds, err := strconv.ParseInt(parts[0], 10, 40)
	if err != nil && len(parts) == 1 && strings.Contains(cursor, "-") {
		return position{}, api.Errorf(api.CodeCursorExpired, "the cursor %.80q is one node's; send the header %s with it, or list the sandboxes again and follow the listing's cursor", cursor, api.NodeHeader)
	}
	p := position{since: time.Unix(seconds, 0), nodes: map[string]string{}}
	for _, part := range parts[1:] {
		node, _, _ := strings.Cut(part, "-")
		p.nodes[node] = part
	}
	if err != nil || seconds < 0 || len(p.nodes) != len(parts)-1 || slices.ContainsFunc(parts[1:], func(part string) bool { return !strings.Contains(part, "-") }) {
		return p, api.Errorf(api.CodeInvalidRequest, "%.80q is not a cursor; take one from an event or from a listing of sandboxes", cursor)
	}
	return p, nil
}

// A poll asks a node for a stretch of its log: after a cursor, or else since a time, or
// else from now.
type poll struct {
	Tenant string    `json:"tenant"`
	After  string    `json:"after,omitempty"`
	Since  time.Time `json:"since,omitzero"`
	// Wait has the node answer only once it has an event, or after longPoll.
	Wait bool `json:"wait,omitempty"`
}

type stretch struct {
	Events []api.Event `json:"events,omitempty"`
	// Start is the cursor before the events, and End the one to go on from.
	Start string `json:"start"`
	End   string `json:"end"`
	More  bool   `json:"more,omitempty"`
}

const longPoll = 20 * time.Second

var eventsCall = call[poll, stretch]{"events", func(f *Fleet, ctx context.Context, p poll) (s stretch, err error) {
	if p.After == "" && !p.Since.IsZero() {
		if p.After, err = f.DB.CursorAt(p.Since.Add(-clockSlack)); err != nil {
			return s, err
		}
	}
	for timeout := time.After(longPoll); ; {
		page, err := f.DB.Events(p.Tenant, p.After)
		if p.After == "" {
			p.After = page.Cursor
		}
		s = stretch{Events: page.Events, Start: p.After, End: page.Cursor, More: page.Changed == nil}
		if err != nil || !p.Wait || s.Events != nil || s.More {
			return s, err
		}
		select {
		case <-page.Changed:
			p.After = page.Cursor
		case <-timeout:
			return s, nil
		case <-f.stopping.Done():
			return s, api.Errorf(api.CodeNodeUnreachable, "node %s is stopping", f.self)
		case <-ctx.Done():
			return s, ctx.Err()
		}
	}
}}

func (f *Fleet) poll(ctx context.Context, node string, p poll) (stretch, error) {
	limit := patience
	if p.Wait {
		limit += longPoll
	}
	ctx, cancel := context.WithTimeout(ctx, limit)
	defer cancel()
	return eventsCall.on(ctx, f, node, p)
}

// spoilsCursor tells the errors that end a stream from those of a node that is away.
func spoilsCursor(err error) bool {
	return api.CodeOf(err) == api.CodeCursorExpired || api.CodeOf(err) == api.CodeInvalidRequest
}

// A Stream is a tenant's events from all nodes. Each node's are in order.
type Stream struct {
	fleet  *Fleet
	tenant string
	at     position
	first  []answer[stretch]
	away   map[string]bool
}

// Events opens the stream after a cursor, or from now if that is empty.
func (f *Fleet) Events(ctx context.Context, tenant, cursor string) (_ *Stream, err error) {
	var from position
	s := &Stream{fleet: f, tenant: tenant, at: position{since: time.Now(), nodes: map[string]string{}}, away: map[string]bool{}}
	if cursor != "" {
		if from, err = parsePosition(cursor); err != nil {
			return nil, err
		}
		s.at.since = from.since
	}
	s.first = gather(f.members(nil), func(node string) (stretch, error) {
		return f.poll(ctx, node, poll{Tenant: tenant, After: from.nodes[node], Since: from.since})
	})
	for _, a := range s.first {
		switch {
		case spoilsCursor(a.err):
			return nil, a.err
		case a.err == nil:
			s.at.nodes[a.node] = a.value.Start
		case from.nodes[a.node] != "":
			s.at.nodes[a.node] = from.nodes[a.node]
		}
	}
	return s, nil
}

// Send gives send what has happened, and with follow all that happens until ctx ends or
// send reports false.
func (s *Stream) Send(ctx context.Context, follow bool, send func(api.Event) bool) error {
	var readers sync.WaitGroup
	defer readers.Wait()
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	answers, reading := make(chan answer[stretch]), map[string]bool{}
	read := func(node string, wait bool, delay time.Duration) {
		p := poll{Tenant: s.tenant, After: s.at.nodes[node], Since: s.at.since, Wait: wait}
		reading[node] = true
		readers.Go(func() {
			if retry.Sleep(ctx, delay) != nil {
				return
			}
			value, err := s.fleet.poll(ctx, node, p)
			select {
			case answers <- answer[stretch]{node, value, err}:
			case <-ctx.Done():
			}
		})
	}
	// take reports false once the stream is over.
	take := func(a answer[stretch]) bool {
		delete(reading, a.node)
		if _, member := s.fleet.Cluster.Member(a.node); !member && a.err != nil {
			delete(s.at.nodes, a.node)
			return true
		}
		if !s.pass(a, send) {
			return false
		}
		if a.err != nil && follow {
			read(a.node, false, time.Second)
		} else if a.value.More || follow {
			read(a.node, follow, 0)
		}
		return true
	}

	for _, a := range s.first {
		if !take(a) {
			return nil
		}
	}
	s.first = nil
	var changed <-chan struct{}
	watch := func() {
		changed = s.fleet.Cluster.Changes()
		for _, node := range s.fleet.members(nil) {
			if !reading[node] {
				read(node, false, 0)
			}
		}
	}
	if follow {
		watch()
	}
	for follow || len(reading) > 0 {
		select {
		case <-changed:
			watch()
		case a := <-answers:
			if ctx.Err() != nil {
				return ctx.Err()
			}
			if spoilsCursor(a.err) {
				return a.err
			}
			if !take(a) {
				return nil
			}
		case <-ctx.Done():
			return ctx.Err()
		}
	}
	return nil
}

// pass sends one node's answer on, each event with the position just after it.
func (s *Stream) pass(a answer[stretch], send func(api.Event) bool) bool {
	if away := a.err != nil; away != s.away[a.node] {
		s.away[a.node] = away
		e := api.Event{Cursor: s.at.String(), Time: time.Now().UTC(), Type: api.EventNodeReachable, Node: a.node}
		if away {
			e.Type = api.EventNodeUnreachable
		}
		if !send(e) {
			return false
		}
	}
	if a.err != nil {
		return true
	}
	for _, e := range a.value.Events {
		s.at.nodes[a.node] = e.Cursor
		if e.Node, e.Cursor = a.node, s.at.String(); !send(e) {
			return false
		}
	}
	s.at.nodes[a.node] = a.value.End
	return true
}
